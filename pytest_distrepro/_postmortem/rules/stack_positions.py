"""No watchdog named a call, but stacks or timeouts show which ranks were waiting."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ..._analysis.analysis import Analysis
from ..._analysis.blame import minority
from ..._model.events import Event, Sign
from ..._model.findings import Caveat, Finding, Kind, Remark, Section, Site, State
from ..._model.records import TRANSFERS
from .events import doubts_about_ranks, ranks_of, silent_ranks, sites_of


class Shape(Enum):
    SOME_OUTSIDE = auto()  # The others wait for them.
    DIFFERENT_CALLS = auto()
    SOME_SILENT = auto()
    ONE_CALL = auto()
    NONE_WAITS = auto()


@dataclass(frozen=True, kw_only=True)
class StackPositions(Finding):
    shape: Shape
    waiting: Sequence[Event]
    outside: Sequence[Event]


def find(analysis: Analysis) -> Iterator[StackPositions]:
    seen = _one_each(analysis.run.evidence.events)
    signs = {event.sign for event in seen}
    interrupted = sum(event.sign is Sign.STOPPED for event in seen) > 1
    if analysis.waits or not (signs & {Sign.SEEN, Sign.TIMED_OUT} or interrupted):
        return
    waiting = [event for event in seen if _waits(event)]
    outside = [event for event in seen if not _waits(event)]
    silent = silent_ranks(analysis.run) if Sign.TIMED_OUT in signs else ()
    sites = sites_of(seen)
    kind, shape, culprits = Kind.STALL, Shape.ONE_CALL, tuple[int, ...]()
    if not waiting:
        shape, culprits = Shape.NONE_WAITS, _odd(seen, lambda event: event.stack[-1:])
    elif outside:
        shape, culprits = Shape.SOME_OUTSIDE, _odd(seen, _waits) or ranks_of(outside)
    elif _disagree(waiting, everyone=not silent):
        kind, shape = Kind.COLLECTIVE_MISMATCH, Shape.DIFFERENT_CALLS
        culprits = _odd(waiting, lambda event: event.call) or _odd(waiting, _place)
    elif 0 < len(silent) <= len(ranks_of(waiting)):
        kind, shape, culprits = Kind.MISSING_RANK, Shape.SOME_SILENT, silent
        sites += tuple(Site(rank, State.UNHEARD) for rank in silent)
    elif len(waiting) > 1 and any({event.call for event in waiting} == {op} for op in TRANSFERS):
        kind = Kind.P2P_DEADLOCK
    caveat = Caveat.STACKS_SHOW_ONE_MOMENT
    if any(event.timed_out_after for event in seen):
        caveat = Caveat.TIMEOUT_LACKS_CALL
    elif Sign.TIMED_OUT in signs:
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


def _one_each(events: Sequence[Event]) -> list[Event]:
    """A process's latest stack."""
    latest: dict[Hashable, Event] = {}
    for event in events:
        placed = event.sign in (Sign.LOST_PEER, Sign.STOPPED) and (event.call or event.stack)
        if placed or event.sign in (Sign.SEEN, Sign.TIMED_OUT):
            key = (event.process or event) if event.rank is None else event.rank
            if key not in latest or event.stack or event.call:
                latest[key] = event
    return list(latest.values())


def _waits(event: Event) -> bool:
    return bool(event.call) or event.sign in (Sign.TIMED_OUT, Sign.LOST_PEER)


def _place(event: Event) -> Hashable:
    return event.call, event.stack[-1:]


def _disagree(waiting: Sequence[Event], *, everyone: bool) -> bool:
    """A send pairs with a receive, and one barrier may be called from two lines."""
    known = [event for event in waiting if event.call and event.call != "synchronize"]
    calls = {event.call for event in known}
    if calls <= {*TRANSFERS, "isend", "irecv", "batch_isend_irecv"}:
        return False
    return len(calls) > 1 or (everyone and len({_place(e) for e in known if e.stack}) > 1)


def _odd(events: Sequence[Event], key: Callable[[Event], Hashable]) -> tuple[int, ...]:
    """Processes without a rank have a vote too."""
    odd = minority(dict(enumerate(map(key, events))))
    return ranks_of(events[index] for index in odd)
