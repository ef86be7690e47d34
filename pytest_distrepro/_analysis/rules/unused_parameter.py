"""DDP reduces a bucket once all its gradients are in, so one that never comes stops it."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.findings import Finding, Kind, Section
from ..analysis import Analysis
from ..blame import unless_all
from ..sites import positions

_DDP_GAVE_UP = "Expected to have finished reduction"  # torch raises this in the next forward.


@dataclass(frozen=True, kw_only=True)
class UnusedParameter(Finding):
    kind: Kind = Kind.UNUSED_PARAMETER
    lacking: tuple[int, ...]  # Their logs name the parameters.


def find(analysis: Analysis) -> Iterator[UnusedParameter]:
    """Yield a finding if DDP has raised, or waits while some gradients are missing."""
    logs = analysis.run.ranks
    raised = {log.rank for log in logs if log.failure and _DDP_GAVE_UP in log.failure.message}
    silent = {log.rank for log in logs if log.unused_parameters and not log.failure}
    in_ddp = any(wait.record and wait.record.issuer == "ddp" for wait in analysis.waits.values())
    if raised or (silent and in_ddp):
        lacking = tuple(sorted(raised | silent))
        yield UnusedParameter(
            culprits=unless_all(lacking, logs),
            sections=(Section(positions(analysis.ledger, analysis.waits, range(len(logs)))),),
            explains=frozenset(raised),
            lacking=lacking,
        )
