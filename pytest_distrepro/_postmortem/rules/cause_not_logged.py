"""A dead job's log shows only the end of its failure, or that it was stopped from outside."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..._analysis.analysis import Analysis
from ..._model.events import Event, Sign
from ..._model.findings import Caveat, Finding, Kind, Remark, Section
from .events import ranks_of, sites_of
from .first_cause import Death


@dataclass(frozen=True, kw_only=True)
class TimeoutElsewhere(Finding):
    """Ranks were told to dump, and the timeout that they were told of is not in the log."""

    kind: Kind = Kind.STALL
    signalled_by: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Stopped(Finding):
    kind: Kind = Kind.RANK_CRASH
    event: Event


@dataclass(frozen=True, kw_only=True)
class OnlyAftermath(Finding):
    kind: Kind = Kind.STALL
    event: Event


def find(analysis: Analysis) -> Iterator[Finding]:
    events = analysis.run.evidence.events
    elsewhere = (Remark(Caveat.CAUSE_NOT_IN_LOG),)
    stops = [e for e in events if e.sign is Sign.STOPPED and "cleanup" not in e.values]
    ended = [e for e in events if e.sign is Sign.EXITED and not e.late]
    if signals := [event for event in events if event.sign is Sign.DUMP_SIGNAL]:
        named = tuple(sorted({rank for event in signals for rank in event.named}))
        yield TimeoutElsewhere(doubts=(Remark(Caveat.LOG_SHOWS_ONE_GROUP),), signalled_by=named)
    elif stops:
        event = _most_telling(stops)
        explained = "reason" in event.values or bool(event.host)
        yield Stopped(doubts=() if explained else elsewhere, event=event)
    elif ended:
        first = [event for event in ended if event.noticed_first] or ended
        sections = (Section(sites_of(first)),)
        yield Death(culprits=ranks_of(first[:1]), sections=sections, doubts=elsewhere, events=first)
    elif events:
        yield OnlyAftermath(doubts=elsewhere, event=events[0])


def _most_telling(stops: Sequence[Event]) -> Event:
    return max(stops, key=lambda event: ("reason" in event.values, bool(event.host)))
