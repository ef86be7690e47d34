"""Adds the calls that ranks have queued to a playout, and says what holds each rank up.

A call *starts* once the calls that it is queued behind have ended. It *ends* once the peers that it
needs have started their parts. Take two ranks that use two groups in opposite orders on one stream:

    rank 0   all_reduce in A,  then all_reduce in B
    rank 1   all_reduce in B,  then all_reduce in A

Rank 0's first call starts, and needs rank 1's second call to start. That one is behind rank 1's
first call, which needs rank 0's second. So nothing ends, although every call has been issued and no
host need be blocked.

A part that has not been issued yet starts only if its rank can still act, and then only after that
rank's last call on the same communicator.

Throughout, a call is named by its rank and by the index of its record on that rank.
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
    """A call that cannot end, and that is not queued behind another such call."""

    index: int  # type: ignore[assignment]
    absent: frozenset[int]  # The ranks whose part does not start.
    link: Link | None = None  # The call never gets to its GPU, because this cannot be set up.
    holds_host: bool = False  # A thread of the rank is blocked because of it.
    holds_calls: int = 0  # How many calls are queued behind it.


def acts(rank: int) -> Step:
    """Return the step in which a rank does something new, such as issuing its next call."""
    return "acts", rank


def reaches(rank: int, index: int) -> Step:
    """Return the step in which the host comes to a call."""
    return "reaches", rank, index


def starts(rank: int, index: int) -> Step:
    """Return the step in which the GPU begins a call."""
    return "starts", rank, index


def ends(rank: int, index: int) -> Step:
    """Return the step in which the GPU finishes a call."""
    return "ends", rank, index


class Queues:
    """The queued calls of all ranks, as steps of one playout.

    Use it in this order: `add` every call, `close`, and then ask for each rank's `hold`. The caller
    defines the `acts` step of each rank, and `reaches` for a call that the host may not come to.
    """

    def __init__(self, ledger: Ledger, playout: Playout, *, hopeful: bool = False) -> None:
        """With `hopeful`, two ranks that both begin by sending still get their route set up."""
        self._ledger = ledger
        self._playout = playout
        self._hopeful = hopeful
        self._behind: dict[int, dict[int, Sequence[int]]] = defaultdict(dict)  # By rank and index.
        self._new_links: dict[tuple[int, int], list[Link]] = {}  # Those that a call uses first.
        self._last_call: dict[tuple[int, Communicator], int] = {}
        self._unissued_parts: dict[Step, tuple[int, Communicator]] = {}
        # All members of a collective share these answers, which keeps the work linear in the ranks.
        self._absent: dict[Step, frozenset[int]] = {}
        self._one_more: dict[Step, Step] = {}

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
        """Queue a call, which starts after the calls that it is `behind` and the steps in `after`.

        A `buffered` call needs only the peers whose data it receives, and any other needs all its
        peers. A call that `overflows` has been seen not to end with the peers that have begun it,
        so it needs one more. A call that `hangs` never ends.
        """
        record = self._ledger.record(rank, index)
        self._behind[rank][index] = behind
        self._last_call[rank, backends.communicator(record)] = index
        earlier = [ends(rank, each) for each in behind]
        needs = [self._playout.all_of(starts(rank, index), [*earlier, *after])]

        if hangs:
            needs.append(NEVER)
        elif buffered:
            members = self._ledger.members(record.group)
            needed = backends.carrying(record).needs(record, rank, members)
            needs += self._parts(rank, index, needed)
        else:
            needs += self._parts(rank, index, self._peers(record))
        if overflows:
            needs.append(self._one_more_part(rank, index))
        self._playout.all_of(ends(rank, index), needs)

    def connects(self, rank: int, indices: Collection[int]) -> Step:
        """Return the step in which the host has set up all the links that these calls use first."""
        first_uses = self._ledger.first_uses.get(rank, {})
        steps: list[Step] = []
        for index in indices:
            links = self._ledger.links(rank, self._ledger.record(rank, index))
            new_links = [link for link in links if first_uses.get(link) == index]
            if new_links:
                self._new_links[rank, index] = new_links
                steps += map(self._is_set_up, new_links)
        return self._playout.all_of(("connects", rank, min(indices)), steps)

    def close(self) -> None:
        """Define the parts that no rank has issued, now that each rank's last call is known."""
        for step, (rank, communicator) in self._unissued_parts.items():
            group, _ = communicator
            needs = [self._may_use(rank, group)]
            last = self._last_call.get((rank, communicator))
            if last is not None:
                needs.append(ends(rank, last))
            self._playout.all_of(step, needs)

    def hold(self, rank: int, awaited: Collection[int] = ()) -> Hold | None:
        """Return the call that holds up most on this rank, or None if all its calls can end.

        `awaited` are the calls that the rank's threads wait for. What holds up those comes first.
        """
        causes = self._causes(rank)
        holding_host = {causes[index] for index in awaited if index in causes}
        holds = []
        for index, count in Counter(causes.values()).items():
            if not self._has_begun(rank, index):
                continue  # Its host never comes to it.
            link = self._missing_link(rank, index)
            absent = self._absent_from_link(link) if link else self._absent_from_call(rank, index)
            holds_host = link is not None or index in holding_host
            holds.append(Hold(index, absent, link, holds_host, holds_calls=count - 1))

        def weight(hold: Hold) -> tuple[int, ...]:
            # A receive may be posted early, and be none the worse for waiting.
            may_be_early = self._ledger.record(rank, hold.index).op == "recv"
            return hold.holds_host, hold.holds_calls, not may_be_early

        return max(holds, key=weight, default=None)

    # What a call needs.

    def _peers(self, record: Collective) -> Sequence[int]:
        """Return a collective's members, or a transfer's peer if it is known."""
        if record.op not in TRANSFERS:
            return self._ledger.members(record.group)
        if record.peer is None:
            return ()
        return (record.peer,)

    def _slot(self, rank: int, index: int) -> Step:
        """Return a name for a collective that is the same on all of its members."""
        return "slot", self._ledger.record(rank, index).group, self._ledger.number(rank, index)

    def _part(self, rank: int, index: int, peer: int) -> Step:
        """Return the step in which a peer starts its part in a call."""
        theirs = self._ledger.part(rank, index, peer)
        if theirs is not None:
            return starts(peer, theirs)
        record = self._ledger.record(rank, index)
        communicator = record.group, rank if record.pairwise else None  # As the peer names it.
        step = "issues", peer, communicator
        self._unissued_parts[step] = peer, communicator
        return step

    def _parts(self, rank: int, index: int, needed: Sequence[int]) -> list[Step]:
        """Return the steps by which all the `needed` peers have started their parts in a call."""
        parts = (self._part(rank, index, peer) for peer in needed)
        members = self._ledger.members(self._ledger.record(rank, index).group)
        if needed is members:
            # All members share one step, or a group of n ranks would cost n * n needs.
            return [self._playout.all_of(self._slot(rank, index), parts)]
        return list(parts)

    def _one_more_part(self, rank: int, index: int) -> Step:
        """Return the step in which any peer starts its part, of those that may not have yet.

        The order of NCCL's ring is not known, so any one of them could be enough.
        """
        record = self._ledger.record(rank, index)
        if record.op in TRANSFERS:
            return DONE if record.peer is None else self._part(rank, index, record.peer)
        slot = self._slot(rank, index)
        if slot not in self._one_more:
            lacking = []
            for peer in self._peers(record):
                begun = self._ledger.run.ranks[peer].queue.begun
                if self._ledger.part(rank, index, peer) not in begun:
                    lacking.append(self._part(rank, index, peer))
            self._one_more[slot] = self._playout.any_of(("one more", slot), lacking or [DONE])
        return self._one_more[slot]

    def _may_use(self, rank: int, group: str) -> Step:
        """Return the step in which a rank issues a new call in a group that it still has."""
        if group in self._ledger.run.ranks[rank].destroyed:
            return NEVER
        return acts(rank)

    # What a link needs.

    def _is_set_up(self, link: Link) -> Step:
        """Return the step in which every rank of a link has come to use it."""
        return self._playout.all_of(link, (self._uses(rank, link) for rank in self._users(link)))

    def _users(self, link: Link) -> Sequence[int]:
        """Return the ranks that must meet to set up a link."""
        environment = self._ledger.run.environment
        if link.kind == "ring" and environment.get("env NCCL_RUNTIME_CONNECT") == "0":
            return ()  # It was set up with the communicator.
        return link.ends or self._ledger.members(link.group)

    def _uses(self, rank: int, link: Link) -> Step:
        """Return the step in which a rank's host comes to its first use of a link."""
        first_uses = self._ledger.first_uses.get(rank, {})
        directions = [link]
        if self._hopeful:
            directions.append(link._replace(ends=link.ends[::-1]))
        indices = [first_uses[each] for each in directions if each in first_uses]
        if indices:
            return reaches(rank, min(indices))
        return self._may_use(rank, link.group)

    # Why a call cannot end. These ask the playout, so they come after `close`.

    def _causes(self, rank: int) -> dict[int, int]:
        """Map each call that cannot end to the first such call that it is behind, or to itself."""
        causes: dict[int, int] = {}
        for index, behind in sorted(self._behind[rank].items()):
            if self._playout.happens(ends(rank, index)):
                continue
            causes[index] = index
            for earlier in behind:
                if earlier in causes:
                    causes[index] = causes[earlier]
                    break
        return causes

    def _has_begun(self, rank: int, index: int) -> bool:
        """Return whether a call starts on the GPU, or its host is setting up a link for it."""
        if self._playout.happens(starts(rank, index)):
            return True
        is_reached = self._playout.happens(reaches(rank, index))
        return is_reached and self._missing_link(rank, index) is not None

    def _missing_link(self, rank: int, index: int) -> Link | None:
        """Return the first link that a call needs and that can never be set up."""
        for link in self._new_links.get((rank, index), ()):
            if not self._playout.happens(link):
                return link
        return None

    def _absent_from_link(self, link: Link) -> frozenset[int]:
        uses = ((rank, self._uses(rank, link)) for rank in self._users(link))
        return self._absent_from(link, uses)

    def _absent_from_call(self, rank: int, index: int) -> frozenset[int]:
        record = self._ledger.record(rank, index)
        parts = ((peer, self._part(rank, index, peer)) for peer in self._peers(record))
        if record.op in TRANSFERS:
            return self._absent_from((rank, index), parts)
        return self._absent_from(self._slot(rank, index), parts)

    def _absent_from(self, name: Step, parts: Iterable[tuple[int, Step]]) -> frozenset[int]:
        """Return the ranks whose part is unissued or never starts. `name` keys the cache."""
        if name not in self._absent:
            absent = set()
            for rank, part in parts:
                if part in self._unissued_parts or not self._playout.happens(part):
                    absent.add(rank)
            self._absent[name] = frozenset(absent)
        return self._absent[name]
