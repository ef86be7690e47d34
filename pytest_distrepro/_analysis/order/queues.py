"""Adds the calls that ranks have queued to a playout, and says what holds each rank up.

A call *starts* once those that it is queued behind have ended. It *ends* once the peers that it
needs have started their parts. Two ranks that use two groups in opposite orders, on one stream:

    rank 0   all_reduce in A,  then all_reduce in B
    rank 1   all_reduce in B,  then all_reduce in A

Rank 0's first call starts, and needs rank 1's second to start, which is behind rank 1's first,
which needs rank 0's second. Nothing ends, though every call is issued and no host need be blocked.

A part that has not been issued starts only if its rank can still act, and then only after that
rank's last call on the same communicator.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ..._model import backends
from ..._model.backends import Communicator, Link
from ..._model.records import TRANSFERS, Collective
from ..ledger import Ledger
from .playout import DONE, NEVER, Playout, Step


class Hold(NamedTuple):
    """A call that cannot end, and is behind no other such call."""

    index: int  # type: ignore[assignment]
    absent: frozenset[int]  # The ranks whose part does not start.
    link: Link | None = None  # It never gets to its GPU, because this cannot be set up.
    holds_host: bool = False
    holds_calls: int = 0  # How many are queued behind it.


def acts(rank: int) -> Step:
    """The rank issues a call that it has not issued yet."""
    return "acts", rank


def reaches(rank: int, index: int) -> Step:
    """The host comes to a call."""
    return "reaches", rank, index


def starts(rank: int, index: int) -> Step:
    return "starts", rank, index


def ends(rank: int, index: int) -> Step:
    return "ends", rank, index


class Queues:
    def __init__(self, ledger: Ledger, playout: Playout, *, hopeful: bool = False) -> None:
        """If `hopeful`, two ranks that open a route with the same op get away with it."""
        self._ledger, self._playout, self._hopeful = ledger, playout, hopeful
        self._behind: dict[int, dict[int, Sequence[int]]] = defaultdict(dict)
        self._new_links: dict[tuple[int, int], list[Link]] = {}
        self._last: dict[tuple[int, Communicator], int] = {}
        self._unissued: dict[Step, tuple[int, Communicator]] = {}
        self._absent: dict[Step, frozenset[int]] = {}
        self._one_more: dict[Step, Step] = {}  # By slot.

    def add(
        self,
        rank: int,
        index: int,
        behind: Sequence[int] = (),
        *,
        after: Iterable[Step] = (),
        buffered: bool = True,
        overflows: bool = False,
        hangs: bool = False,
    ) -> None:
        """Queue a call. Unless it is `buffered`, it needs all its peers.

        One that `overflows` has been seen not to end with the peers that have begun it.
        """
        record = self._ledger.record(rank, index)
        self._behind[rank][index] = behind
        self._last[rank, backends.communicator(record)] = index
        earlier = (ends(rank, each) for each in behind)
        start = self._playout.all_of(starts(rank, index), [*earlier, *after])
        needed = self._peers(record)
        if buffered:
            members = self._ledger.members(record.group)
            needed = backends.carrying(record).needs(record, rank, members)
        parts = [NEVER] if hangs else self._parts(rank, index, needed)
        if overflows:
            parts.append(self._one_more_part(rank, index))
        self._playout.all_of(ends(rank, index), [start, *parts])

    def connects(self, rank: int, indices: Collection[int]) -> Step:
        """The host gets through setting up whatever these calls are the first to use."""
        first_uses = self._ledger.first_uses.get(rank, {})
        steps: list[Step] = []
        for index in indices:
            links = self._ledger.links(rank, self._ledger.record(rank, index))
            if new := [link for link in links if first_uses.get(link) == index]:
                self._new_links[rank, index] = new
                steps += map(self._set_up, new)
        return self._playout.all_of(("connects", rank, min(indices)), steps)

    def close(self) -> None:
        """Call this once all calls have been added."""
        for step, (rank, communicator) in self._unissued.items():
            needs = [self._may_use(rank, communicator[0])]
            if (last := self._last.get((rank, communicator))) is not None:
                needs.append(ends(rank, last))
            self._playout.all_of(step, needs)

    def hold(self, rank: int, awaited: Collection[int] = ()) -> Hold | None:
        """Of the rank's calls that cannot end, the one that holds up most: first, the `awaited`."""
        roots: dict[int, int] = {}
        for index, behind in sorted(self._behind[rank].items()):
            if not self._playout.happens(ends(rank, index)):
                roots[index] = next((roots[each] for each in behind if each in roots), index)
        held = Counter(roots.values())
        holding_host = {roots[index] for index in awaited if index in roots}
        holds = []
        for index, count in held.items():
            if self._has_begun(rank, index):  # Otherwise its host never comes to it.
                link = self._missing_link(rank, index)
                absent = self._not_using(link) if link else self._not_starting(rank, index)
                holds.append(
                    Hold(index, absent, link, bool(link) or index in holding_host, count - 1)
                )

        def weight(hold: Hold) -> tuple[int, ...]:
            # A receive may be posted early, and be none the worse for waiting.
            early = self._ledger.record(rank, hold.index).op == "recv"
            return hold.holds_host, hold.holds_calls, not early

        return max(holds, key=weight, default=None)

    def _has_begun(self, rank: int, index: int) -> bool:
        happens = self._playout.happens
        if happens(starts(rank, index)):
            return True
        return happens(reaches(rank, index)) and self._missing_link(rank, index) is not None

    def _missing_link(self, rank: int, index: int) -> Link | None:
        links = self._new_links.get((rank, index), ())
        return next((link for link in links if not self._playout.happens(link)), None)

    def _not_using(self, link: Link) -> frozenset[int]:
        uses = ((rank, self._uses(rank, link)) for rank in self._users(link))
        return self._absent_from(link, uses)

    def _not_starting(self, rank: int, index: int) -> frozenset[int]:
        record = self._ledger.record(rank, index)
        parts = ((peer, self._part(rank, index, peer)) for peer in self._peers(record))
        call = (rank, index) if record.op in TRANSFERS else self._slot(rank, index)
        return self._absent_from(call, parts)

    def _absent_from(self, shared: Step, parts: Iterable[tuple[int, Step]]) -> frozenset[int]:
        if shared not in self._absent:
            self._absent[shared] = frozenset(rank for rank, part in parts if self._fails(part))
        return self._absent[shared]

    def _fails(self, part: Step) -> bool:
        return part in self._unissued or not self._playout.happens(part)

    def _peers(self, record: Collective) -> Sequence[int]:
        if record.op not in TRANSFERS:
            return self._ledger.members(record.group)
        return () if record.peer is None else (record.peer,)

    def _slot(self, rank: int, index: int) -> Step:
        return "slot", self._ledger.record(rank, index).group, self._ledger.number(rank, index)

    def _parts(self, rank: int, index: int, needed: Sequence[int]) -> list[Step]:
        parts = (self._part(rank, index, peer) for peer in needed)
        if needed is not self._ledger.members(self._ledger.record(rank, index).group):
            return list(parts)
        slot = self._slot(rank, index)  # All its members share one step, to keep this linear.
        return [self._playout.all_of(slot, parts)]

    def _one_more_part(self, rank: int, index: int) -> Step:
        """Return the step of any peer's starting its part, of those that may not have yet.

        The order of NCCL's ring is not known, so any one of them could be enough.
        """
        record, logs = self._ledger.record(rank, index), self._ledger.run.ranks
        if record.op in TRANSFERS:
            return DONE if record.peer is None else self._part(rank, index, record.peer)
        slot = self._slot(rank, index)  # All its members share one step, to keep this linear.
        if slot not in self._one_more:
            lacking = [
                self._part(rank, index, peer)
                for peer in self._peers(record)
                if self._ledger.part(rank, index, peer) not in logs[peer].queue.begun
            ]
            self._one_more[slot] = self._playout.any_of(("one more", slot), lacking or [DONE])
        return self._one_more[slot]

    def _part(self, rank: int, index: int, peer: int) -> Step:
        """The start of a peer's part in a call."""
        record = self._ledger.record(rank, index)
        if (theirs := self._ledger.part(rank, index, peer)) is not None:
            return starts(peer, theirs)
        communicator = record.group, rank if record.pairwise else None
        step = "issues", peer, communicator
        self._unissued[step] = peer, communicator
        return step

    def _may_use(self, rank: int, group: str) -> Step:
        return NEVER if group in self._ledger.run.ranks[rank].destroyed else acts(rank)

    def _users(self, link: Link) -> Sequence[int]:
        environment = self._ledger.run.environment
        if link.kind == "ring" and environment.get("env NCCL_RUNTIME_CONNECT") == "0":
            return ()  # It was set up with the communicator.
        return link.ends or self._ledger.members(link.group)

    def _set_up(self, link: Link) -> Step:
        return self._playout.all_of(link, (self._uses(rank, link) for rank in self._users(link)))

    def _uses(self, rank: int, link: Link) -> Step:
        first_uses = self._ledger.first_uses.get(rank, {})
        ways = [link, link._replace(ends=link.ends[::-1])] if self._hopeful else [link]
        if indices := [first_uses[way] for way in ways if way in first_uses]:
            return reaches(rank, min(indices))
        return self._may_use(rank, link.group)
