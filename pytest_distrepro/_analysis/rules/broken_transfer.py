"""A transfer cannot end if its other half was cut off, cancelled, or posted on another route."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.findings import Finding, Kind, Section, Site, State
from ..._model.records import TRANSFERS, same_group
from ..analysis import Analysis
from ..ledger import Route, route_of
from ..sites import bystanders, call_site
from ..waits import dropped_half
from .p2p_mismatch import Half, mismatch


@dataclass(frozen=True, kw_only=True)
class GroupDestroyed(Finding):
    """A rank destroyed a group while a transfer with it was still pending."""

    kind: Kind = Kind.P2P_HANG_AFTER_ABORT
    pending: int  # The rank whose transfer the culprit cut off.


@dataclass(frozen=True, kw_only=True)
class HandleDropped(Finding):
    """A rank let a transfer's handle be freed before waiting for it, which cancels it on gloo."""

    kind: Kind = Kind.P2P_DEADLOCK
    waiting: int


def find(analysis: Analysis) -> Iterator[Finding]:
    for wait in analysis.waits.values():
        if wait.absent and wait.is_transfer and wait.index is not None:
            own = wait.rank, wait.index
            yield from _destroyed(analysis, own)
            if half := dropped_half(analysis.ledger, *own):
                sections = _sections(analysis, call_site(analysis.ledger, *half), own)
                yield HandleDropped(culprits=(half[0],), sections=sections, waiting=wait.rank)
            yield from _on_another_route(analysis, own)


def _destroyed(analysis: Analysis, own: Half) -> Iterator[GroupDestroyed]:
    """Yield a finding for each half of a transfer whose peer has destroyed the group."""
    for rank, index in filter(None, [own, analysis.ledger.counterpart(*own)]):
        record = analysis.ledger.record(rank, index)
        if record.peer is None:
            continue
        destroyed = analysis.run.ranks[record.peer].destroyed
        if record.group in destroyed:
            cause = Site(record.peer, State.DESTROYED_GROUP, destroyed[record.group])
            sections = _sections(analysis, cause, own)
            yield GroupDestroyed(culprits=(record.peer,), sections=sections, pending=rank)


def _sections(analysis: Analysis, cause: Site, own: Half) -> tuple[Section, ...]:
    ledger = analysis.ledger
    pair = Section((cause, call_site(ledger, *own)), ledger.record(*own).group)
    return pair, *bystanders(ledger, analysis.waits, {own[0], cause.rank})


def _on_another_route(analysis: Analysis, own: Half) -> Iterator[Finding]:
    """Yield a mismatch if the two ranks have issued both halves, and those can never pair up."""
    record = analysis.ledger.record(*own)
    route = route_of(own[0], record)
    for other in analysis.ledger.unmatched():
        theirs = analysis.ledger.record(*other)
        if {record.op, theirs.op} != TRANSFERS or other[0] not in analysis.waits:
            continue
        their_route = route_of(other[0], theirs)
        if (their_route.sender, their_route.receiver) == (route.sender, route.receiver):
            send, receive = (own, other) if record.op == "send" else (other, own)
            yield mismatch(analysis, send, receive, _difference(route, their_route))


def _difference(one: Route, other: Route) -> str:
    """Return in which way two routes between the same ranks differ."""
    if one.group == other.group:
        if one.tag != other.tag:
            return "tag"
        return "batching"
    if same_group(one.group, other.group):
        return "device"
    return "group"
