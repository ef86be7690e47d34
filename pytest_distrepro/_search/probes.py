"""Runs one case on one world, and names the outcome."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import get_args

from .._analysis.assertions import imbalance
from .._launch.devices import choice as devices
from .._launch.forkserver.messages import Job
from .._launch.launcher import Launcher
from .._launch.outcome import Outcome
from .._model.errors import InputError
from .._model.findings import DEADLOCKS, MISMATCHES, STALLS, Kind
from .._model.spec import WorldSpec
from .._rank.bodies import Call
from .._report.wording import verdict_on_trace
from ..lora import LoraCase, build, train_step
from ..lora._geometry import BUILT_IN
from .journal import Probe, Result

SEVERITY: tuple[Result, ...] = get_args(Result)
_BLOCK = re.compile(r"\blayers\.[0-9]+$")  # transformers calls it "model.layers.0".
_RESULTS: dict[Kind, Result] = {
    Kind.UNIT_IMBALANCE: "imbalanced",
    **dict.fromkeys(MISMATCHES, "mismatch"),
    **dict.fromkeys(DEADLOCKS | STALLS, "hang"),
}


def worst(probes: Sequence[Probe]) -> Probe:
    """One hang among passes is a case that hangs."""
    return max(probes, key=lambda probe: SEVERITY.index(probe.outcome))


def spec_for(case: LoraCase, spec: WorldSpec) -> WorldSpec:
    """`spec.share_gpus` allows sharing, which a case gets only if it has too few GPUs."""
    sized = replace(spec, size=case.world_size or spec.size)
    return devices.placed(sized, share_gpus=spec.share_gpus)


def run_case(
    launcher: Launcher, spec: WorldSpec, case: LoraCase, *, allow_frozen: bool
) -> tuple[Probe, dict[str, str]]:
    """The result, and what rank 0 had loaded."""
    job = Job(Call.of(_one_step, case), _ImportModel(case.model in BUILT_IN))
    spec = replace(spec_for(case, spec), end_at_injected_stall=True)
    outcome = launcher.run(spec, job, echo=lambda *_: None)
    return _classified(case, outcome, allow_frozen), outcome.run.ranks[0].environment


def _one_step(case: LoraCase) -> None:
    train_step(build(case))


@dataclass(frozen=True)
class _ImportModel:
    built_in: bool

    def __call__(self) -> None:
        import_module("pytest_distrepro.lora._build")
        try:
            for name in () if self.built_in else ("transformers.models.auto.modeling_auto", "peft"):
                import_module(name)
        except ImportError as error:
            raise InputError(
                f"this model needs transformers and PEFT ({error}): pip install transformers peft"
            ) from None


def _classified(case: LoraCase, outcome: Outcome, allow_frozen: bool) -> Probe:
    logs = outcome.run.ranks
    sizes = (
        record.numel_in
        for record in logs[0].records
        if record.op == "reduce_scatter" and _BLOCK.search(record.unit or "")
    )
    numel, injected = next(sizes, None), any(log.injected for log in logs)
    # Balance is judged only of a step that ended: one that hangs owes many reduce-scatters.
    imbalances = filter(None, (imbalance(log.records, allow_frozen) for log in logs))
    verdicts = outcome.errors or map(verdict_on_trace, imbalances)
    if (finding := next(iter(verdicts), None)) is None:
        return Probe(repr(case), "pass", numel=numel, injected=injected)
    message = finding.message.encode(errors="replace").decode()
    result = _RESULTS.get(finding.kind, "crash")
    return Probe(repr(case), result, finding.kind.value, message, numel, injected)
