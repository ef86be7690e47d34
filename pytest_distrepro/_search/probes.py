"""Runs one case on one world, and names the outcome."""

from __future__ import annotations

import re
from dataclasses import replace

from .._analysis.assertions import imbalance
from .._launch.forkserver.messages import Job
from .._launch.launcher import Launcher
from .._launch.outcome import Outcome
from .._model.findings import DEADLOCKS, MISMATCHES, STALLS, Kind
from .._model.spec import WorldSpec
from .._report.wording import verdict_on_trace
from .._reproduce.confirm import Symptom
from .journal import Probe, Result
from .workload import Case

_BLOCK = re.compile(r"\blayers\.[0-9]+$")  # transformers calls it "model.layers.0".
_RESULTS: dict[str, Result] = {
    Kind.UNIT_IMBALANCE: "imbalanced",
    **dict.fromkeys(MISMATCHES, "mismatch"),
    **dict.fromkeys(DEADLOCKS | STALLS, "hang"),
}


def run_case(
    launcher: Launcher, spec: WorldSpec, case: Case, *, job: Job, allow_frozen: bool
) -> tuple[Probe, dict[str, str]]:
    """The result, and what rank 0 had loaded."""
    outcome = launcher.run(replace(spec, end_at_injected_stall=True), job, echo=lambda *_: None)
    first = outcome.run.ranks[0]
    scatters = (record for record in first.records if record.op == "reduce_scatter")
    numel = next((each.numel_in for each in scatters if _BLOCK.search(each.unit or "")), None)
    injected = any(log.injected for log in outcome.run.ranks)
    if symptom := _symptom(outcome, allow_frozen):
        result = _RESULTS.get(symptom.kind, "crash")
        message = symptom.message.encode(errors="replace").decode()
        probe = Probe(repr(case), result, symptom.kind, message, numel, injected, symptom.exception)
        return probe, first.environment
    return Probe(repr(case), "pass", numel=numel, injected=injected), first.environment


def _symptom(outcome: Outcome, allow_frozen: bool) -> Symptom | None:
    if outcome.errors:
        return Symptom.of(outcome)
    # Balance is judged only of a step that ended: one that hangs owes many reduce-scatters.
    for log in outcome.run.ranks:
        if finding := imbalance(log.records, allow_frozen):
            return Symptom(finding.kind.value, verdict_on_trace(finding).message)
    return None
