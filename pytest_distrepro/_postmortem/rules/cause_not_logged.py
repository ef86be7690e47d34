"""The last rules for a dead job, whose log shows only what followed from its failure."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._analysis.analysis import Analysis
from ..._model.events import LogEvent, LogEventKind
from ..._model.findings import Caveat, Finding, Kind, Remark, Section
from .events import in_time, ranks_of, sites_of
from .first_cause import ASKED_TO_END, Death


@dataclass(frozen=True, kw_only=True)
class TimeoutElsewhere(Finding):
    """Ranks were told to dump, and the timeout that they were told of is not in the log."""

    kind: Kind = Kind.STALL
    signalled_by: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class OnlyAftermath(Finding):
    kind: Kind = Kind.STALL
    event: LogEvent


def find_timeout_elsewhere(analysis: Analysis) -> Iterator[TimeoutElsewhere]:
    if signals := in_time(analysis.run, LogEventKind.DUMP_SIGNAL):
        named: set[int] = set()
        for event in signals:
            named.update(event.named)
        doubts = (Remark(Caveat.LOG_SHOWS_ONE_GROUP),)
        yield TimeoutElsewhere(doubts=doubts, signalled_by=tuple(sorted(named)))


def find(analysis: Analysis) -> Iterator[Finding]:
    doubts = (Remark(Caveat.CAUSE_NOT_IN_LOG),)
    if ends := in_time(analysis.run, LogEventKind.EXITED):
        first = [event for event in ends if event.noticed_first] or ends
        sections = (Section(sites_of(first)),)
        culprits = ranks_of(first[:1])
        if first[0].exit_code in ASKED_TO_END:
            culprits = ()
            doubts = (Remark(Caveat.SENDER_UNKNOWN),)
        yield Death(culprits=culprits, sections=sections, doubts=doubts, events=first)
    elif events := analysis.run.evidence.events:
        yield OnlyAftermath(doubts=doubts, event=events[0])
