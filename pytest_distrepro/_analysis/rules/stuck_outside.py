"""The time is up, and no rank waits for another."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.findings import Finding, Kind, Section
from ..._model.run import Ending, Status
from ..analysis import Analysis
from ..blame import unless_all
from ..sites import positions


@dataclass(frozen=True, kw_only=True)
class StuckOutside(Finding):
    stuck: tuple[int, ...]


def find(analysis: Analysis) -> Iterator[StuckOutside]:
    logs = analysis.run.ranks
    if analysis.run.ending not in (Ending.TIMEOUT, Ending.DEADLINE):
        return
    everyone = range(len(logs))
    starting = tuple(log.rank for log in logs if log.status is Status.STARTING)
    running = tuple(log.rank for log in logs if not log.over)
    stuck = starting or running or tuple(everyone)
    yield StuckOutside(
        kind=Kind.INIT_TIMEOUT if starting else Kind.STALL,
        culprits=unless_all(stuck, logs),
        sections=(Section(positions(analysis.ledger, {}, everyone)),),
        stuck=stuck,
    )
