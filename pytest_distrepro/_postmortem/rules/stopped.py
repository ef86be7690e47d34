"""The job was stopped from outside: by Ctrl-C, a closed terminal, `scancel` or a time limit.

No rank is to blame, and where the signal found each one is chance. That changes only if the job
had long been silent, because then it had most likely hung.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._analysis.analysis import Analysis
from ..._model.events import PEER_FAILURES, LogEvent, LogEventKind
from ..._model.findings import Caveat, Finding, Kind, Remark, Section
from ..._model.run import Run
from .events import sites_of


@dataclass(frozen=True, kw_only=True)
class Stopped(Finding):
    kind: Kind = Kind.RANK_CRASH
    event: LogEvent  # Of the messages about the stop, this one says the most.
    silence: int  # In seconds. It is 0 unless the job seems to have hung.


def find(analysis: Analysis) -> Iterator[Stopped]:
    stops = []
    for event in analysis.run.evidence.events:
        if event.kind is LogEventKind.STOPPED and "cleanup" not in event.values:
            stops.append(event)
    if not stops:
        return
    event = max(stops, key=lambda stop: ("reason" in stop.values, stop.is_explained_stop))
    silence = silence_before_stop(analysis.run)

    # A rank that waits may lose its connection to a stopped peer before it heeds the signal.
    failures = [each for each in analysis.run.evidence.events if each.kind in PEER_FAILURES]
    located = [each for each in (*stops, *failures) if each.stack]
    sections = (Section(sites_of(located)),)

    kind = Kind.RANK_CRASH
    doubts = []
    if silence:
        kind = Kind.STALL
        doubts.append(Remark(Caveat.SILENCE_MAY_BE_WORK))
    elif not event.is_explained_stop:
        doubts.append(Remark(Caveat.SENDER_UNKNOWN))
    yield Stopped(kind=kind, sections=sections, doubts=tuple(doubts), event=event, silence=silence)


def silence_before_stop(run: Run) -> int:
    """Return for how many seconds the job had been unusually silent when it was stopped."""
    return max((event.silence for event in run.evidence.events), default=0)
