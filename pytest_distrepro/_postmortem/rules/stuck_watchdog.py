"""A rank's watchdog stopped, as it does when a CUDA call blocks or a thread holds the GIL."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..._analysis.analysis import Analysis
from ..._model.events import LogEvent, LogEventKind
from ..._model.findings import Caveat, Finding, Kind, Remark, Section
from ..._model.run import Run, Status
from .events import aftermath, ranks_of, sites_of


@dataclass(frozen=True, kw_only=True)
class StuckWatchdog(Finding):
    kind: Kind = Kind.STALL
    events: Sequence[LogEvent]


def find(analysis: Analysis) -> Iterator[StuckWatchdog]:
    run = analysis.run
    stuck = [event for event in run.evidence.events if event.kind is LogEventKind.WATCHDOG_STUCK]
    awaited = frozenset[int]().union(*{wait.absent for wait in analysis.waits.values()})

    def may_be_cause(event: LogEvent) -> bool:
        if _stuck_only_after_a_timeout(event, run):
            return False
        if event.rank is None:
            return not analysis.waits
        # Some versions say the same of a rank that was told to dump, and has reported on that.
        heard = run.ranks[event.rank].status is not Status.UNHEARD
        if event.rank in analysis.waits or (event.late and heard):
            return False
        return not awaited or event.rank in awaited

    if events := list(filter(may_be_cause, stuck)):
        ranks = ranks_of(events)
        yield StuckWatchdog(
            culprits=ranks if len(ranks) <= len(analysis.waits) else (),
            sections=(Section(sites_of(events)), aftermath(analysis, ranks)),
            doubts=(Remark(Caveat.WATCHDOG_MAY_BE_A_VICTIM),),
            events=events,
        )


def _stuck_only_after_a_timeout(event: LogEvent, run: Run) -> bool:
    """Return whether a watchdog stopped only after some call had already timed out.

    The message is printed minutes after the watchdog stopped, and says how many.
    """
    began = run.evidence.began.values()
    if event.time is None or "seconds" not in event.values or not began:
        return False
    return event.time - int(event.values["seconds"]) >= min(began) + run.evidence.timeout - 1
