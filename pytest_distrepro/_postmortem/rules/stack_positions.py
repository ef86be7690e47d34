"""No watchdog named a call, but stacks or timeouts show where the ranks were."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ..._analysis.analysis import Analysis
from ..._analysis.blame import minority
from ..._model.events import LogEvent, LogEventKind
from ..._model.findings import Caveat, Finding, Kind, Remark, Section, Site, State
from ..._model.records import TRANSFERS
from .events import doubts_about_ranks, ranks_of, silent_ranks, sites_of
from .stopped import silence_before_stop

_TRANSFER_CALLS = {*TRANSFERS, "isend", "irecv", "batch_isend_irecv"}


class Shape(Enum):
    """How the ranks' positions relate to each other."""

    SOME_OUTSIDE = auto()  # The others wait for them.
    DIFFERENT_CALLS = auto()
    SOME_SILENT = auto()
    ONE_CALL = auto()
    NONE_WAITS = auto()


@dataclass(frozen=True, kw_only=True)
class StackPositions(Finding):
    shape: Shape
    waiting: Sequence[LogEvent]
    outside: Sequence[LogEvent]


def find(analysis: Analysis) -> Iterator[StackPositions]:
    """Yield a finding from where the ranks were seen, if no rank waits in a recorded call.

    The finding always has a doubt, because a stack or a timeout does not say which calls pair up.
    """
    run = analysis.run
    seen = _latest_of_each_process(run.evidence.events)
    has_timeouts = any(event.kind is LogEventKind.TIMED_OUT for event in seen)
    has_stacks = any(event.kind is LogEventKind.SEEN for event in seen)
    # The tracebacks of an interrupt show a hang only if the job had stood still before it.
    shows_hang = has_timeouts or has_stacks or (len(seen) > 1 and silence_before_stop(run))
    if analysis.waits or not shows_hang:
        return

    waiting = [event for event in seen if _is_waiting(event)]
    outside = [event for event in seen if not _is_waiting(event)]
    silent = silent_ranks(run) if has_timeouts else ()
    calls = {event.call for event in waiting}
    sites = sites_of(seen)

    kind = Kind.STALL
    culprits: tuple[int, ...] = ()
    if not waiting:
        shape = Shape.NONE_WAITS
        culprits = _odd_ones(seen, lambda event: event.stack[-1:])
    elif outside:
        shape = Shape.SOME_OUTSIDE
        culprits = _odd_ones(seen, _is_waiting) or ranks_of(outside)
    elif _disagree(waiting, is_everyone=not silent):
        kind, shape = Kind.COLLECTIVE_MISMATCH, Shape.DIFFERENT_CALLS
        culprits = _odd_ones(waiting, lambda event: event.call) or _odd_ones(waiting, _call_site)
    elif 0 < len(silent) <= len(ranks_of(waiting)):
        kind, shape = Kind.MISSING_RANK, Shape.SOME_SILENT
        culprits = silent
        sites += tuple(Site(rank, State.UNHEARD) for rank in silent)
    else:
        shape = Shape.ONE_CALL
        if len(waiting) > 1 and len(calls) == 1 and calls <= TRANSFERS:
            kind = Kind.P2P_DEADLOCK

    caveat = Caveat.STACKS_SHOW_ONE_MOMENT
    if any(event.timed_out_after for event in seen):
        caveat = Caveat.TIMEOUT_LACKS_CALL
    elif has_timeouts:
        caveat = Caveat.TRACEBACKS_LACK_GROUPS
    yield StackPositions(
        kind=kind,
        culprits=culprits,
        sections=(Section(sites),),
        doubts=(Remark(caveat), *doubts_about_ranks(seen)),
        shape=shape,
        waiting=waiting,
        outside=outside,
    )


def _latest_of_each_process(events: Sequence[LogEvent]) -> list[LogEvent]:
    """Return the last event of each process that shows where it was."""
    latest: dict[Hashable, LogEvent] = {}
    for event in events:
        has_place = bool(event.call or event.stack)
        if event.kind in (LogEventKind.LOST_PEER, LogEventKind.STOPPED):
            if not has_place or event.is_launcher:
                continue
        elif event.kind not in (LogEventKind.SEEN, LogEventKind.TIMED_OUT):
            continue
        key: Hashable = event.rank
        if event.rank is None:
            key = event.process or event  # An event with no name at all counts as a process.
        if key not in latest or has_place:
            latest[key] = event
    return list(latest.values())


def _is_waiting(event: LogEvent) -> bool:
    return bool(event.call) or event.kind in (LogEventKind.TIMED_OUT, LogEventKind.LOST_PEER)


def _call_site(event: LogEvent) -> Hashable:
    return event.call, event.stack[-1:]


def _disagree(waiting: Sequence[LogEvent], *, is_everyone: bool) -> bool:
    """Return whether the ranks wait in calls that do not belong together.

    A send pairs with a receive. One barrier may be called from two lines, so different lines count
    only if no rank is missing, which would explain the wait better.
    """
    known = [event for event in waiting if event.call and event.call != "synchronize"]
    calls = {event.call for event in known}
    if calls <= _TRANSFER_CALLS:
        return False
    call_sites = {_call_site(event) for event in known if event.stack}
    return len(calls) > 1 or (is_everyone and len(call_sites) > 1)


def _odd_ones(events: Sequence[LogEvent], key: Callable[[LogEvent], Hashable]) -> tuple[int, ...]:
    """Return the ranks that are in the minority. Processes without a rank have a vote too."""
    odd = minority(dict(enumerate(map(key, events))))
    return ranks_of(events[index] for index in odd)
