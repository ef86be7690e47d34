"""Runs one case on one world, and names the outcome."""

from __future__ import annotations

import re
from dataclasses import replace

from .._launch.launcher import Launcher
from .._model.findings import DEADLOCKS, STALLS, Kind
from .._model.spec import WorldSpec
from .journal import NOT_RUN, Probe, Result
from .workload import CannotRunError, Case, Workload

_BLOCK = re.compile(r"\.[0-9]+$")  # "layers.0", "model.layers.0" or "transformer.h.0".
# Whatever else is found is some disagreement between the ranks.
_RESULTS: dict[str, Result] = {
    Kind.UNIT_IMBALANCE: "imbalanced",
    **dict.fromkeys((Kind.RANK_ERROR, Kind.RANK_CRASH), "crash"),
    **dict.fromkeys(DEADLOCKS | STALLS, "hang"),
}


def run_case(
    launcher: Launcher, spec: WorldSpec, case: Case, *, workload: Workload
) -> tuple[Probe, dict[str, str]]:
    """The result, and what rank 0 had loaded."""
    spec = replace(spec, end_at_injected_stall=True)
    outcome = launcher.run(spec, workload.job(case), echo=lambda *_: None)
    first = outcome.run.ranks[0]
    try:
        symptom = workload.judge(case, outcome, launcher)
    except CannotRunError as error:
        return Probe(repr(case), NOT_RUN, message=_encodable(str(error))), first.environment
    scatters = (record for record in first.records if record.op == "reduce_scatter")
    warnings = (each.kind.value for each in outcome.verdicts if each.severity == "warning")
    probe = Probe(
        repr(case),
        _RESULTS.get(symptom.kind, "mismatch") if symptom else "pass",
        kind=symptom.kind if symptom else "",
        message=_encodable(symptom.message) if symptom else "",
        numel=next((each.numel_in for each in scatters if _BLOCK.search(each.unit or "")), None),
        injected=any(log.injected for log in outcome.run.ranks),
        exception=symptom.exception if symptom else None,
        warnings=tuple(dict.fromkeys(warnings)),
    )
    return probe, first.environment


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
