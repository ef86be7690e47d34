"""Finds the exceptions and deaths of a dead job that nothing before them explains.

One rank's end sets off many more: its peers time out or lose their connection, their watchdogs
abort them, and the launcher stops the rest. So an event counts only if it came before all that,
and its rank was not itself waiting. A death by SIGKILL or SIGSEGV needs no more. One by SIGABRT or
with a status is how every failure ends, so it counts only where nothing else does.
"""

import signal
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..._analysis.analysis import Analysis
from ..._analysis.blame import unless_all
from ..._model.events import (
    DEATHS,
    DEVICE_FAULTS,
    OWN_FAULTS,
    PEER_FAILURES,
    LogEvent,
    LogEventKind,
)
from ..._model.findings import Caveat, Finding, Kind, Remark, Section
from ..._model.run import Run, Status
from .events import aftermath, doubts_about_ranks, in_time, ranks_of, sites_of

_MOST_FINDINGS = 3
_CLEARLY_EARLIER = 60  # Hosts' clocks differ by fewer seconds, and a process ends in fewer.
ASKED_TO_END = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)
_BROKEN_CONNECTIONS = (LogEventKind.LOST_PEER, LogEventKind.NETWORK_ERROR)
_REASONS_TO_END = (
    *PEER_FAILURES,
    *OWN_FAULTS,
    LogEventKind.CALLS_DIFFER,
    LogEventKind.SIZES_DIFFER,
    LogEventKind.WATCHDOG_STUCK,
)


@dataclass(frozen=True, kw_only=True)
class OwnFault(Finding):
    """Processes raised an error that no other process caused."""

    events: Sequence[LogEvent]  # They are alike, and in the order of the log.


@dataclass(frozen=True, kw_only=True)
class Death(Finding):
    """Processes ended without a known error."""

    kind: Kind = Kind.RANK_CRASH
    events: Sequence[LogEvent]


def find(analysis: Analysis) -> Iterator[OwnFault | Death]:
    """Yield a finding for each cause, with the root cause first.

    Violent deaths and a rank's own exceptions are tried first, and an ordinary end only if there is
    neither. A weak cause, such as an exception that may have been caught, yields to any sure one.
    """
    run = analysis.run
    faults = [event for event in run.evidence.events if _is_own_fault(run, event)]
    at_fault = set(ranks_of(faults))
    deaths = []
    for death in in_time(run, *DEATHS):
        if death.rank not in at_fault and not death.outlived:
            deaths.append(death)

    # Each cause is a list of alike events.
    causes = _grouped(list(filter(_is_violent, deaths))) + _grouped(faults)
    if not causes:
        causes = _grouped(_unexplained(analysis, deaths))[:1]
    elif sure := [events for events in causes if not all(map(_is_weak, events))]:
        causes = sure
    causes = _earliest_first(run, causes)[:_MOST_FINDINGS]
    reported = {events[0].likeness for events in causes}
    maybe_caught = [fault for fault in faults if fault.maybe_caught]
    unreported = _grouped([fault for fault in maybe_caught if fault.likeness not in reported])

    for position, events in enumerate(causes):
        if events[0].kind is LogEventKind.FATAL and events[0].exit_code is None:
            # These last words name no signal, so add the launcher's line that does.
            aborts = [death for death in deaths if death.exit_code == -signal.SIGABRT]
            own_aborts = [abort for abort in aborts if abort.rank == events[0].rank]
            events = [*events, *own_aborts]
        finding = _finding(analysis, events, is_root_cause=position == 0)
        if position == 0 and unreported:
            remark = Remark(Caveat.OTHER_ERRORS, values=(len(unreported), unreported[0][0].text))
            finding = replace(finding, remarks=(remark,))
        yield finding


def _is_own_fault(run: Run, event: LogEvent) -> bool:
    if event.kind not in OWN_FAULTS:
        return False
    if event.late:
        # Logs are pasted in any order, so a rank that is otherwise silent may still be the cause.
        is_unheard = event.rank is not None and run.ranks[event.rank].status is Status.UNHEARD
        return is_unheard and bool(run.groups) and event.kind is not LogEventKind.BACKEND_ERROR
    # After a fault of its GPU, a rank's calls never end, so its own watchdog may time out too.
    return not event.outlived or event.kind in DEVICE_FAULTS


def _is_violent(death: LogEvent) -> bool:
    """Return whether a death cannot be the ordinary end of a rank that failed or was stopped."""
    if death.exit_code is None:
        return death.kind is LogEventKind.FATAL
    return death.exit_code < 0 and death.exit_code not in (*ASKED_TO_END, -signal.SIGABRT)


def _is_weak(event: LogEvent) -> bool:
    return event.late or event.maybe_caught or event.kind is LogEventKind.BACKEND_ERROR


def _unexplained(analysis: Analysis, deaths: Sequence[LogEvent]) -> list[LogEvent]:
    """Return the ordinary ends of ranks that gave no reason, unless others had given up first."""
    run = analysis.run
    reasons = in_time(run, *_REASONS_TO_END)
    if any(event.rank is None or event.kind not in _BROKEN_CONNECTIONS for event in reasons):
        return []
    if in_time(run, LogEventKind.DUMP_SIGNAL) and not analysis.waits:
        return []

    ends = [death for death in deaths if death.exit_code not in ASKED_TO_END]
    explained = {*ranks_of(reasons), *analysis.waits}
    if explained:
        ends = [end for end in ends if end.rank is not None and end.rank not in explained]
        if not any(end.noticed_first or end.guessed for end in ends):
            return []
    return sorted(ends, key=lambda end: (not end.noticed_first, end.rank is None))


def _grouped(events: Sequence[LogEvent]) -> list[list[LogEvent]]:
    groups: dict[object, list[LogEvent]] = defaultdict(list)
    for event in events:
        groups[event.likeness].append(event)
    return list(groups.values())


def _earliest_first(run: Run, causes: list[list[LogEvent]]) -> list[list[LogEvent]]:
    """Move a cause to the front if it clearly came before the one that is there."""
    end_times = {}  # A traceback has no time, but its rank's end has.
    for event in run.evidence.events:
        if event.kind in DEATHS and event.rank is not None:
            end_times[event.rank] = event.time

    def time_of(events: Sequence[LogEvent]) -> int | None:
        times = []
        for event in events:
            time = event.time
            if not time and event.rank is not None:
                time = end_times.get(event.rank)
            if time:
                times.append(time)
        return min(times, default=None)

    if not causes:
        return causes
    leading = time_of(causes[0])
    if leading is None:
        return causes
    earliest = min(causes, key=lambda events: time_of(events) or leading)
    if (time_of(earliest) or leading) < leading - _CLEARLY_EARLIER:
        return [earliest, *(events for events in causes if events is not earliest)]
    return causes


def _finding(
    analysis: Analysis, events: Sequence[LogEvent], *, is_root_cause: bool
) -> OwnFault | Death:
    first = events[0]
    ranks = ranks_of(events)
    culprits = _culprits(analysis.run, events)
    sections: tuple[Section, ...] = (Section(sites_of(events)),)
    if is_root_cause:
        sections += (aftermath(analysis, ranks),)
    doubts = (*_doubts(analysis, events), *doubts_about_ranks(events))

    if first.kind in DEATHS:
        return Death(culprits=culprits, sections=sections, doubts=doubts, events=events)
    kind = Kind.RANK_ERROR
    if first.kind is LogEventKind.UNUSED_PARAMETERS:
        kind = Kind.UNUSED_PARAMETER
    return OwnFault(kind=kind, culprits=culprits, sections=sections, doubts=doubts, events=events)


def _culprits(run: Run, events: Sequence[LogEvent]) -> tuple[int, ...]:
    ranks = ranks_of(events)
    if events[0].kind is LogEventKind.SHARED_GPU:
        sharing = set(ranks)
        for event in events:
            sharing.update(event.named)
        return tuple(sorted(sharing))
    if len(ranks) < events[0].copies:
        return ()  # Others raised it too, and the launcher stopped them before they could exit.
    if len(ranks) == 1:
        return ranks
    return unless_all(ranks, run.ranks)


def _doubts(analysis: Analysis, events: Sequence[LogEvent]) -> Iterator[Remark]:
    first = events[0]
    if all(event.maybe_caught for event in events):
        yield Remark(Caveat.MAY_HAVE_BEEN_CAUGHT)
    if all(event.late for event in events):
        yield Remark(Caveat.PRINTED_AFTER_TIMEOUTS)
    if first.kind not in DEATHS or _is_violent(first):
        return
    if first.exit_code == -signal.SIGABRT:
        if analysis.waits:
            yield Remark(Caveat.MAY_BE_THE_WATCHDOGS_ABORT)
    elif first.final_output and first.final_output.is_error:
        yield Remark(Caveat.OUTPUT_MAY_BE_UNRELATED)
    else:
        yield Remark(Caveat.LOG_LACKS_ERROR)
