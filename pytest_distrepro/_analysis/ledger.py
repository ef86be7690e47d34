"""Pairs each rank's records with their counterparts on the other ranks, as they arrive.

Collectives pair by their number within a group, counted from 1. Transfers take no number: they
pair in order within a channel, which is a group, a sender, a receiver and a tag. Take two ranks:

    index   0           1          2
    rank 0  all_reduce  send to 1  barrier
    rank 1  all_reduce

Each rank has a *lane* in the default group, which lists its collectives: [0, 2] and [0]. A *slot*
cuts across the lanes: `slot("default", 1)` is {0: 0, 1: 0}, and `slot("default", 2)` is {0: 2}, so
rank 1 is `absent` from the barrier. The channel from 0 to 1 has the sends [1] and no receive, so
that send has no `counterpart` yet. When rank 1 issues a receive, `update` pairs the two.

The ledger only pairs. Whether a pair agrees, and whether an absence matters, is for the rules.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .._model import backends
from .._model.records import TRANSFERS, Collective, Meeting
from .._model.run import RankLog, Run, Status

FORGOTTEN = -1  # This stands for the index of a record that was issued, and is no longer kept.


def _indices() -> array[int]:
    return array("l")


@dataclass(slots=True)
class Lane:
    """One rank's collectives in one group, as indices into its records."""

    first: int = 1
    indices: array[int] = field(default_factory=_indices)

    @property
    def last(self) -> int:
        return self.first + len(self.indices) - 1


class _Spread:
    """Finds a dead job's lanes by number, without a walk over all of them.

    A log shows only one call of each rank, and thousands of ranks may each be at another number.
    """

    _MOST_STEPS = 64

    def __init__(self, lanes: dict[int, Lane]) -> None:
        self._lanes = sorted(lanes.items(), key=lambda item: item[1].first)
        self._firsts = [lane.first for _, lane in self._lanes]
        self._longest = max((len(lane.indices) for lane in lanes.values()), default=0)
        self._lasts = sorted({lane.last for lane in lanes.values()})

    def near(self, number: int) -> list[tuple[int, Lane]]:
        """Return the lanes that may have a record with this number."""
        start = bisect_left(self._firsts, number - self._longest)
        return self._lanes[start : bisect_left(self._firsts, number + 1)]

    def capped(self, number: int) -> int:
        """Return a lower number in place of one that is far ahead of the slowest ranks.

        All such calls then share one set of absent ranks: those furthest behind, which hold up
        everyone.
        """
        if len(self._lasts) <= self._MOST_STEPS:
            return number
        return min(number, self._lasts[self._MOST_STEPS])


class Route(NamedTuple):
    """The transfers on one route pair up in the order in which they were issued."""

    group: str
    sender: int | None  # It is None for a receive from any source.
    receiver: int
    tag: int
    pairwise: bool = False  # A pair's own communicator never meets the group's.


@dataclass(slots=True)
class Channel:
    """The transfers on one route, as indices into the sender's and the receiver's records."""

    sends: array[int] = field(default_factory=_indices)
    receives: array[int] = field(default_factory=_indices)


def route_of(rank: int, record: Collective) -> Route:
    """Return the route of a rank's send or receive.

    The tag counts only on a backend that matches by tag. NCCL ignores it, so there all tags share
    one route.
    """
    tag = record.tag if record.tag and backends.carrying(record).matches_tags else 0
    if record.op == "send":
        receiver = -1 if record.peer is None else record.peer
        return Route(record.group, rank, receiver, tag, record.pairwise)
    return Route(record.group, record.peer, rank, tag, record.pairwise)


@dataclass
class LedgerMemory:
    """What a ledger knows beyond the run's records. It works out everything else from those."""

    # How many of a group's slots or a route's pairs agree, so that rules read each only once.
    agreed: dict[str | Route, int] = field(default_factory=lambda: defaultdict(int))
    # By rank, the index of the record with which it first used each of NCCL's links.
    first_uses: dict[int, dict[backends.Link, int]] = field(default_factory=dict)

    def clear_what_records_show(self) -> None:
        """Keep only the first uses whose records have been forgotten."""
        self.agreed.clear()
        for rank, uses in self.first_uses.items():
            self.first_uses[rank] = {link: at for link, at in uses.items() if at == FORGOTTEN}


class Ledger:
    """The pairing of one run's records. Call `update` whenever the run has grown."""

    def __init__(self, run: Run, memory: LedgerMemory | None = None) -> None:
        """Given the `memory` of an earlier ledger of this run, go on from there."""
        self.run = run
        memory = memory or LedgerMemory()
        self.agreed, self.first_uses = memory.agreed, memory.first_uses
        self.lanes: dict[str, dict[int, Lane]] = defaultdict(dict)
        self.channels: dict[Route, Channel] = defaultdict(Channel)
        self.meetings: dict[str, dict[int, Meeting]] = defaultdict(dict)
        self.creations: dict[str, dict[int, Meeting]] = {}  # The meetings that are `new_group`.
        # The groups and the creations that have grown since a rule last found them in order.
        self.unsettled_groups: dict[str, None] = {}
        self.unsettled_creations: dict[str, None] = {}
        self._shapes_read: set[Hashable] = set()
        # The receives from any source that no rank is known to have answered.
        self._any_source: dict[Route, list[int]] = defaultdict(list)
        # These two are caches, which hold until the next update.
        self._absent: dict[tuple[str, int], frozenset[int]] = {}
        self._spreads: dict[str, _Spread] = {}
        self._records_read = [0] * len(run.ranks)
        self._meetings_read = [0] * len(run.ranks)
        for log in run.ranks:
            for group, count in log.forgotten.items():
                self.lanes[group][log.rank] = Lane(first=count + 1)
        self.update()

    def update(self) -> None:
        """Take in what the run has gained since the last call."""
        self._absent.clear()
        self._spreads.clear()
        for log in self.run.ranks:
            self._add_records(log)
            self._add_meetings(log)
        self._place_answered_receives()

    def _add_records(self, log: RankLog) -> None:
        rank, groups = log.rank, self.run.groups
        for index in range(self._records_read[rank], len(log.records)):
            record = log.records[index]
            if not groups[record.group].paired:
                continue
            if backends.carrying(record).connects_on_first_use:
                self._add_links(rank, index, record)
            if record.op in TRANSFERS:
                self._add_transfer(rank, index, record)
                continue
            lanes = self.lanes[record.group]
            if rank not in lanes:
                lanes[rank] = Lane()
            lanes[rank].indices.append(index)
            self.unsettled_groups[record.group] = None
        self._records_read[rank] = len(log.records)

    def _add_meetings(self, log: RankLog) -> None:
        for meeting in log.meetings[self._meetings_read[log.rank] :]:
            self.meetings[meeting.name][log.rank] = meeting
            if meeting.call == "new_group" and not meeting.splits:
                self.creations[meeting.name] = self.meetings[meeting.name]
            if meeting.name in self.creations:
                self.unsettled_creations[meeting.name] = None
        self._meetings_read[log.rank] = len(log.meetings)

    def _place_answered_receives(self) -> None:
        """Move each receive from any source to the channel of the rank that has answered it."""
        for route, waiting in self._any_source.items():
            sources = self.run.ranks[route.receiver].sources
            still_waiting = []
            for index in waiting:
                if index in sources:
                    channel = self.channels[route._replace(sender=sources[index])]
                    insort(channel.receives, index)
                else:
                    still_waiting.append(index)
            waiting[:] = still_waiting

    def _add_links(self, rank: int, index: int, record: Collective) -> None:
        """Note the NCCL links that a record is the rank's first to use."""
        empty = backends.is_empty(record)
        shape = rank, record.group, record.op, record.peer, record.root, record.pairwise, empty
        if shape not in self._shapes_read:
            self._shapes_read.add(shape)
            first_uses = self.first_uses.setdefault(rank, {})
            for link in self.links(rank, record):
                first_uses.setdefault(link, index)

    def links(self, rank: int, record: Collective) -> list[backends.Link]:
        """Return what NCCL must have set up before it can run this call."""
        return backends.carrying(record).links(record, rank, self.run.groups[record.group])

    def _add_transfer(self, rank: int, index: int, record: Collective) -> None:
        route = route_of(rank, record)
        if record.op == "send":
            self.channels[route].sends.append(index)
        elif route.sender is None:
            self._any_source[route].append(index)
        else:
            self.channels[route].receives.append(index)

    def record(self, rank: int, index: int) -> Collective:
        return self.run.ranks[rank].records[index]

    def members(self, group: str) -> tuple[int, ...]:
        return self.run.groups[group].ranks

    def issued(self, group: str, rank: int) -> int:
        """Return how many collectives a rank has issued in a group."""
        lane = self.lanes[group].get(rank)
        return lane.last if lane else 0

    def joined_by_all(self, group: str) -> int:
        """Return the number of the last collective that every member has issued."""
        return min(self.issued(group, rank) for rank in self.members(group))

    def number(self, rank: int, index: int) -> int:
        """Return a collective's number in its group, counted from 1."""
        lane = self.lanes[self.record(rank, index).group][rank]
        return lane.first + bisect_left(lane.indices, index)

    def slot(self, group: str, number: int) -> dict[int, int]:
        """Return the index of each known record of a group's nth collective, by rank."""
        lanes: Iterable[tuple[int, Lane]] = self.lanes[group].items()
        if self.run.is_partial:
            lanes = self._spread(group).near(number)
        slot = {}
        for rank, lane in sorted(lanes):
            if 0 <= number - lane.first < len(lane.indices):
                slot[rank] = lane.indices[number - lane.first]
        return slot

    def _spread(self, group: str) -> _Spread:
        if group not in self._spreads:
            self._spreads[group] = _Spread(self.lanes[group])
        return self._spreads[group]

    def unanswered(self, route: Route) -> list[int]:
        """Return the receives from any source that could still take a send on this route."""
        return self._any_source.get(route._replace(sender=None), [])

    def unanswered_receives(self) -> Iterator[tuple[int, int]]:
        """Yield the rank and index of each receive from any source that no send has answered."""
        for route, waiting in self._any_source.items():
            for index in waiting:
                yield route.receiver, index

    def counterpart(self, rank: int, index: int) -> tuple[int, int] | None:
        """Return the rank and index of a transfer's other half, if that has been issued."""
        record = self.record(rank, index)
        route = route_of(rank, record)
        if route.sender is None:
            route = route._replace(sender=self.run.ranks[rank].sources.get(index))
        if route.sender is None:
            return None
        channel = self.channels[route]
        if record.op == "send":
            peer, own, theirs = route.receiver, channel.sends, channel.receives
        else:
            peer, own, theirs = route.sender, channel.receives, channel.sends
        position = bisect_left(own, index)
        if position >= len(theirs):
            return None
        return peer, theirs[position]

    def part(self, rank: int, index: int, peer: int) -> int | None:
        """Return the index of a peer's record of the same call, or None until it has one."""
        record = self.record(rank, index)
        if record.op in TRANSFERS:
            half = self.counterpart(rank, index)
            return half[1] if half else None
        lane = self.lanes[record.group].get(peer)
        number = self.number(rank, index)
        if lane is None or number > lane.last:
            return None
        if number < lane.first:
            return FORGOTTEN
        return lane.indices[number - lane.first]

    def absent(self, rank: int, index: int) -> frozenset[int]:
        """Return the ranks that have yet to issue their part of a record."""
        record = self.record(rank, index)
        if record.op in TRANSFERS:
            return self._absent_from_transfer(rank, index)
        group, number = record.group, self.number(rank, index)
        if self.run.is_partial:
            number = self._spread(group).capped(number)
        if (group, number) not in self._absent:
            behind = (peer for peer in self.members(group) if self.issued(group, peer) < number)
            self._absent[group, number] = frozenset(behind)
        return self._absent[group, number]

    def _absent_from_transfer(self, rank: int, index: int) -> frozenset[int]:
        record = self.record(rank, index)
        route = route_of(rank, record)
        if self.counterpart(rank, index) or (record.op == "send" and self.unanswered(route)):
            return frozenset()
        if record.peer is not None:
            return frozenset({record.peer})
        if record.op == "send" or index in self.run.ranks[rank].sources:
            return frozenset()

        # It receives from any source, so any send that is left over will do.
        members = self.members(record.group)
        for peer in members:
            channel = self.channels.get(route._replace(sender=peer))
            if channel and len(channel.sends) > len(channel.receives):
                return frozenset()
        return frozenset(members) - {rank}

    def absent_from(self, meeting: Meeting) -> frozenset[int]:
        """Return the ranks that have not made this call, or have made it for other members."""
        arrived = self.meetings[meeting.name]
        absent = []
        for rank in meeting.ranks:
            if rank not in arrived or arrived[rank].ranks != meeting.ranks:
                absent.append(rank)
        return frozenset(absent)

    def unmatched(self) -> Iterator[tuple[int, int]]:
        """Yield the rank and index of the first unmatched record in each lane and channel.

        A send is left out while a receive from any source could still take it.
        """
        for group in self.lanes:
            yield from self.slot(group, self._first_short(group)).items()
        for route, channel in list(self.channels.items()):
            paired = min(len(channel.sends), len(channel.receives))
            if channel.receives[paired:]:
                yield route.receiver, channel.receives[paired]
            elif channel.sends[paired:] and route.sender is not None and not self.unanswered(route):
                yield route.sender, channel.sends[paired]
        for route, waiting in self._any_source.items():
            if waiting and self.absent(route.receiver, waiting[0]):
                yield route.receiver, waiting[0]

    def has_loose_ends(self) -> bool:
        """Return whether anything has been issued that a rank could be waiting for in vain."""
        if next(self.unmatched(), None) is not None:
            return True
        latest_meetings = {}
        for log in self.run.ranks:
            if log.dropped or log.held is not None:
                return True
            if log.meetings:
                latest_meetings[log.meetings[-1].name] = log.meetings[-1]
        return any(map(self.absent_from, latest_meetings.values()))

    def _first_short(self, group: str) -> int:
        """Return the number of the first collective that some member has not issued."""
        logs = self.run.ranks
        heard = (rank for rank in self.members(group) if logs[rank].status is not Status.UNHEARD)
        return min(self.issued(group, rank) for rank in heard) + 1
