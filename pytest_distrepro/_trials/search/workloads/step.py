"""The jobs that run or measure a LoRA case.

The ranks import this module, so it is kept apart from the workload, which needs Hypothesis.
"""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from typing import Any

from ...._launch.forkserver.messages import Job
from ...._launch.launcher import Launcher
from ...._launch.results import results_of
from ...._model.errors import InputError
from ...._model.spec import WorldSpec
from ...._rank.bodies import Call
from ....lora import LoraCase, build, train_step
from ....lora._geometry import BUILT_IN
from ....lora._outline import ModelError


def step_job(case: LoraCase) -> Job:
    return Job(Call.of(_one_step, case), _ImportModel(case.model in BUILT_IN))


def _one_step(case: LoraCase) -> None:
    train_step(build(case))


def measured(launcher: Launcher, spec: WorldSpec, function: str, *args: Any) -> Any:
    """Call a function of `lora._survey` on a rank, whose template has imported transformers."""
    job = Job(Call.of(_measure, function, *args), _ImportModel(built_in=False))
    outcome = launcher.run(spec, job, echo=lambda *_: None)
    if outcome.errors:
        raise InputError(f"the model cannot be measured: {outcome.errors[0].headline}")
    (value,) = results_of(outcome).values
    if isinstance(value, ModelError):
        raise InputError(str(value))
    return value


def _measure(function: str, *args: Any) -> Any:
    from ....lora import _survey

    try:
        return getattr(_survey, function)(*args)
    except ModelError as error:
        return error


@dataclass(frozen=True)
class _ImportModel:
    """Imports the model's code in the templates, so that each world need not."""

    built_in: bool

    def __call__(self) -> None:
        import_module("pytest_distrepro.lora._build")
        if self.built_in:
            return
        try:
            import_module("pytest_distrepro.lora._survey")
        except ImportError as error:
            raise InputError(
                f"this model needs transformers and PEFT ({error}): pip install transformers peft"
            ) from None
