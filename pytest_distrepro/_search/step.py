"""The job that runs a LoRA case. It stands alone, since the ranks import it."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module

from .._launch.forkserver.messages import Job
from .._model.errors import InputError
from .._rank.bodies import Call
from ..lora import LoraCase, build, train_step
from ..lora._geometry import BUILT_IN


def step_job(case: LoraCase) -> Job:
    return Job(Call.of(_one_step, case), _ImportModel(case.model in BUILT_IN))


def _one_step(case: LoraCase) -> None:
    train_step(build(case))


@dataclass(frozen=True)
class _ImportModel:
    built_in: bool

    def __call__(self) -> None:
        import_module("pytest_distrepro.lora._build")
        if self.built_in:
            return
        try:
            import_module("transformers.models.auto.modeling_auto")
            import_module("peft")
        except ImportError as error:
            raise InputError(
                f"this model needs transformers and PEFT ({error}): pip install transformers peft"
            ) from None
