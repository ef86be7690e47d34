"""Of a dead job's exceptions and deaths, those that nothing before them explains.

One rank's end sets off many more: its peers time out or lose their connection, their watchdogs
abort them, and the launcher stops the rest. So an event counts only if it came before all that,
and its rank was not itself waiting. A death by SIGKILL or SIGSEGV needs no more. One by SIGABRT or
with a status is how every failure ends, and counts only where nothing else does.
"""

import signal
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from ..._analysis.analysis import Analysis
from ..._analysis.blame import unless_all
from ..._model.events import DEATHS, GAVE_UP, OWN_FAULTS, Event, Sign
from ..._model.findings import Caveat, Finding, Kind, Remark, Section
from ..._model.run import Run, Status
from .events import aftermath, doubts_about_ranks, in_time, ranks_of, sites_of

_MOST_FINDINGS = 3
_CLEARLY_EARLIER = 60  # Seconds: more than hosts' clocks differ, or a process takes to end.
_ASKED_TO_END = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)
_EXPLAIN_AN_END = {*GAVE_UP, *OWN_FAULTS, Sign.CALLS_DIFFER, Sign.SIZES_DIFFER, Sign.WATCHDOG_STUCK}


@dataclass(frozen=True, kw_only=True)
class OwnFault(Finding):
    events: Sequence[Event]  # Alike, the first first.


@dataclass(frozen=True, kw_only=True)
class Death(Finding):
    kind: Kind = Kind.RANK_CRASH
    events: Sequence[Event]


def find(analysis: Analysis) -> Iterator[OwnFault | Death]:
    run = analysis.run
    faults = [event for event in run.evidence.events if _is_own_fault(run, event)]
    at_fault = set(ranks_of(faults))
    deaths = [e for e in in_time(run, *DEATHS) if e.rank not in at_fault and not e.outlived]
    causes = [*_alike([event for event in deaths if _is_violent(event)]), *_alike(faults)]
    if not causes:
        causes = _alike(_unexplained(analysis, deaths))[:1]
    elif sure := [alike for alike in causes if not _is_weak(alike)]:
        causes = sure
    for place, events in enumerate(_earliest_first(run, causes)[:_MOST_FINDINGS]):
        if events[0].sign in DEATHS:
            events = [*events, *(e for e in deaths if _tells_more(e, events))]
        yield _finding(analysis, events, first=place == 0)


def _is_own_fault(run: Run, event: Event) -> bool:
    if event.sign not in OWN_FAULTS:
        return False
    if event.late:
        # Logs are pasted in any order, so a rank that is silent otherwise may still be the cause.
        unheard = event.rank is not None and run.ranks[event.rank].status is Status.UNHEARD
        return unheard and bool(run.groups) and event.sign is not Sign.BACKEND_ERROR
    return not event.outlived or event.sign is Sign.DEVICE_ERROR


def _is_violent(death: Event) -> bool:
    if death.exit_code is None:
        return death.sign is Sign.FATAL
    return death.exit_code < 0 and death.exit_code not in (*_ASKED_TO_END, -signal.SIGABRT)


def _is_weak(alike: Sequence[Event]) -> bool:
    return all(e.late or e.maybe_caught or e.sign is Sign.BACKEND_ERROR for e in alike)


def _unexplained(analysis: Analysis, deaths: Sequence[Event]) -> list[Event]:
    """The ordinary ends of ranks that gave no reason, while no other rank had given up waiting."""
    reasons = [e for e in analysis.run.evidence.events if e.sign in _EXPLAIN_AN_END and not e.late]
    if any(e.rank is None or e.sign not in (Sign.LOST_PEER, Sign.NETWORK_ERROR) for e in reasons):
        return []
    if in_time(analysis.run, Sign.DUMP_SIGNAL) and not analysis.waits:
        return []
    explained: set[int | None] = {*ranks_of(reasons), *analysis.waits}
    if explained:
        explained.add(None)
    ends = [e for e in deaths if e.rank not in explained and e.exit_code not in _ASKED_TO_END]
    if explained and not any(event.noticed_first or event.guessed for event in ends):
        return []
    return sorted(ends, key=lambda event: (not event.noticed_first, event.rank is None))


def _alike(events: Sequence[Event]) -> list[list[Event]]:
    groups: dict[Hashable, list[Event]] = defaultdict(list)
    for event in events:
        if event.sign in DEATHS:
            groups[event.exit_code].append(event)
        elif event.sign is Sign.RAISED:
            groups[event.text.partition(":")[0], event.stack[-1:]].append(event)
        else:
            groups[event.sign].append(event)
    return list(groups.values())


def _tells_more(death: Event, known: Sequence[Event]) -> bool:
    """Last words name no signal, and the launcher's line has no last words."""
    if death in known[:_MOST_FINDINGS] or known[0].exit_code is not None:
        return False
    return death.exit_code == -signal.SIGABRT and death.rank == known[0].rank


def _earliest_first(run: Run, causes: list[list[Event]]) -> list[list[Event]]:
    """A traceback has no time, but its rank's end has."""
    ends = {event.rank: event.time for event in run.evidence.events if event.sign in DEATHS}
    ends.pop(None, None)

    def time(events: Sequence[Event]) -> int | None:
        return min(filter(None, (e.time or ends.get(e.rank, 0) for e in events)), default=None)

    if causes and (leading := time(causes[0])):
        earliest = min(causes, key=lambda events: time(events) or leading)
        if (time(earliest) or leading) < leading - _CLEARLY_EARLIER:
            return [earliest, *(events for events in causes if events is not earliest)]
    return causes


def _finding(analysis: Analysis, events: Sequence[Event], *, first: bool) -> OwnFault | Death:
    sign, ranks = events[0].sign, ranks_of(events)
    culprits = ranks if len(ranks) == 1 else unless_all(ranks, analysis.run.ranks)
    if sign is Sign.SHARED_GPU:
        culprits = tuple(sorted({*ranks, *(rank for event in events for rank in event.named)}))
    sections = [Section(sites_of(events))]
    if first:
        sections.append(aftermath(analysis, ranks))
    doubts = (*_doubts(analysis, events), *doubts_about_ranks(events))
    if sign in DEATHS:
        return Death(culprits=culprits, sections=tuple(sections), doubts=doubts, events=events)
    kind = Kind.UNUSED_PARAMETER if sign is Sign.UNUSED_PARAMETERS else Kind.RANK_ERROR
    return OwnFault(
        kind=kind, culprits=culprits, sections=tuple(sections), doubts=doubts, events=events
    )


def _doubts(analysis: Analysis, events: Sequence[Event]) -> Iterator[Remark]:
    first = events[0]
    if all(event.maybe_caught for event in events):
        yield Remark(Caveat.MAY_HAVE_BEEN_CAUGHT)
    if all(event.late for event in events):
        yield Remark(Caveat.PRINTED_AFTER_TIMEOUTS)
    if first.sign in DEATHS and not _is_violent(first):
        if first.exit_code != -signal.SIGABRT:
            yield Remark(Caveat.LOG_LACKS_ERROR)
        elif analysis.waits:
            yield Remark(Caveat.MAY_BE_THE_WATCHDOGS_ABORT)
