"""What differs between backends: what blocks, what is ordered, and what can finish alone.

Other code asks these objects, and never compares a backend's or a device's name.

torch has had several backends over NCCL, and "nccl" has not always meant the same one:

    torch           "nccl" means       communicator is set up     an unbatched transfer uses
    up to 2.14      ProcessGroupNCCL   at first use, or eagerly   its pair's, if the group is lazy
    2.14, opted in  nccl2              at first use, or eagerly   the group's
    from 2.15       nccl2              eagerly                    the group's

A group is *eager* if its communicator is set up as the group is made, which `device_id` asks for.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from .records import TRANSFERS, Collective, Group

# No member can finish one of these before every member has joined it.
_NEED_EVERYONE = frozenset({"all_reduce", "all_gather", "reduce_scatter"})
_FROM_ROOT = frozenset({"broadcast", "scatter"})
_TO_ROOT = frozenset({"reduce", "gather"})

Communicator = tuple[str, int | None]  # A group, and the peer if it is a pair's own.


class Link(NamedTuple):
    """What NCCL sets up on first use. The host waits until the others have come to use it too."""

    kind: Literal["communicator", "ring", "route"]
    group: str
    ends: tuple[int, ...] = ()  # A route's sender and receiver. The other kinds join all members.
    pairwise: bool = False


@dataclass(frozen=True)
class Backend:
    """How one of torch's backends behaves. The defaults are gloo's."""

    name: str
    device: str  # The type of device whose tensors it carries.
    on_gpu: bool = False  # Each rank needs a card.
    simulated: bool = False  # One rank runs alone, without weights.

    # What blocks.
    host_runs_ahead: bool = False  # A call and its `wait()` return once the op is enqueued.
    connects_on_first_use: bool = False  # So issuing a call can block, even an asynchronous one.
    always_eager: bool = False  # Every group is bound to a GPU and set up as it is made.

    # What is ordered.
    # The groups in which two ranks have a communicator of their own for unbatched transfers.
    pairs_in: Literal["no groups", "lazy groups", "all groups"] = "no groups"
    matches_tags: bool = True  # Otherwise transfers pair by their order alone.
    # Otherwise an all-gather or a reduce-scatter of a list runs as a broadcast or a reduce for each
    # member, and does not pair with the same call on one tensor.
    joins_lists: bool = True

    # What can finish alone.
    buffers_sends: bool = False  # A small send may finish before its receive is posted.
    dropping_cancels: bool = True  # Freeing a transfer's handle cancels the transfer.

    # What its flight recorder and its events show.
    records_starts: bool = False  # It records an event before each call, even without timing.
    dumps_transfers: bool = False
    dumps_completion: bool = False  # Otherwise a call that timed out looks like one that finished.
    dumps_last_number: bool = False  # Its summary of a group has the last collective's number.
    dumps_batches: bool = False  # An entry closes each batch. Otherwise only stacks show batches.
    dumps_only_at_timeout: bool = False  # A rank that has not timed out itself writes no dump.

    def has_pairs(self, *, eager: bool) -> bool:
        """Return whether a group's unbatched transfers use a communicator for each pair."""
        return self.pairs_in == "all groups" or (self.pairs_in == "lazy groups" and not eager)

    def can_finish_alone(self, record: Collective) -> bool:
        """Return whether the call may return though a peer has not issued its part."""
        if record.op == "barrier":
            return False
        if not record.numel_in and not record.numel_out:
            return True
        if record.op == "send":
            return self.buffers_sends
        return record.op != "recv" and record.op not in _NEED_EVERYONE

    def needs(self, record: Collective, rank: int, members: Sequence[int]) -> Sequence[int]:
        """Return the ranks whose part must start before this rank's can end, at any size.

        It is `members` itself where all are needed. A broadcast or a reduce also needs the ranks
        that NCCL's ring passes it through, but which those are depends on the machine.
        """
        if is_empty(record):
            return ()
        if record.op in TRANSFERS:
            is_buffered = record.op == "send" and self.buffers_sends
            if is_buffered or record.peer is None:
                return ()
            return (record.peer,)
        if record.splits:
            parts = zip(members, record.splits.received, strict=False)
            return [member for member, elements in parts if elements]
        if record.op in _FROM_ROOT:
            if record.root is None or record.root == rank:
                return ()
            return (record.root,)
        if record.op in _TO_ROOT and record.root != rank:
            return ()
        return members

    def links(self, record: Collective, rank: int, group: Group) -> list[Link]:
        """Return the links that a call uses, in the order in which it is set up."""
        if not self.connects_on_first_use:
            return []
        links = []
        if not group.eager and not record.pairwise:
            links.append(Link("communicator", group.name))
        routes = _routes(record, rank, group.ranks)
        if routes is None and not is_empty(record):
            links.append(Link("ring", group.name))
        for sender, receiver in routes or ():
            if sender != receiver:
                links.append(Link("route", group.name, (sender, receiver), record.pairwise))
        return links


def is_empty(record: Collective) -> bool:
    """Return whether a call has tensors, and they have no elements."""
    return record.dtype is not None and not record.numel_in and not record.numel_out


def communicator(record: Collective) -> Communicator:
    """Return a call's communicator, whose calls run one after another, whatever their streams."""
    if record.pairwise:
        return record.group, record.peer
    return record.group, None


def _routes(record: Collective, rank: int, members: Sequence[int]) -> list[tuple[int, int]] | None:
    """Return the sender and receiver of each transfer that makes up a call, or None for a ring."""
    if record.op in TRANSFERS:
        peer = rank if record.peer is None else record.peer
        if record.op == "send":
            return [(rank, peer)]
        return [(peer, rank)]
    if record.op == "all_to_all":
        routes = []
        for peer in members:
            routes += [(rank, peer), (peer, rank)]
        return routes
    if record.op in ("gather", "scatter") and (root := record.root) is not None:
        leaves = members if rank == root else [rank]
        if record.op == "gather":
            return [(leaf, root) for leaf in leaves]
        return [(root, leaf) for leaf in leaves]
    return None


GLOO = Backend("gloo", "cpu")
NCCL = Backend(
    "nccl",
    "cuda",
    on_gpu=True,
    host_runs_ahead=True,
    connects_on_first_use=True,
    pairs_in="lazy groups",
    matches_tags=False,
    buffers_sends=True,
    dropping_cancels=False,
    dumps_transfers=True,
    dumps_completion=True,
    dumps_last_number=True,
    dumps_batches=True,
)
NCCL2 = replace(
    NCCL,
    name="nccl2",
    always_eager=True,
    pairs_in="no groups",
    joins_lists=False,
    records_starts=True,
    dumps_last_number=False,
    dumps_batches=False,
    dumps_only_at_timeout=True,
)
NCCL2_ON_2_14 = replace(NCCL2, always_eager=False)
NCCL_LAZY = replace(NCCL2, name="nccl-lazy", pairs_in="all groups")  # nccl2, with pairs.
FAKE = replace(GLOO, name="fake", simulated=True)

_BY_NAME = {backend.name: backend for backend in (GLOO, NCCL, NCCL2, NCCL_LAZY, FAKE)}


def named(name: str) -> Backend:
    """Return the backend of this name. An unknown one, such as XCCL, is taken to be like NCCL."""
    return _BY_NAME.get(name) or replace(NCCL, name=name)


def default_nccl(environment: Mapping[str, str]) -> Backend:
    """Return the backend that "nccl" means in a rank's environment.

    It goes by torch's version, because a run on gloo may use a build that has no NCCL to ask.
    """
    numbers = re.findall(r"\d+", environment.get("torch", ""))
    release = tuple(int(number) for number in numbers[:2])
    switch = environment.get("env TORCH_DIST_USE_NCCL2")
    if release == (2, 14) and switch == "1":
        return NCCL2_ON_2_14
    if release == (2, 15) and switch == "0":  # Later releases are published without the old one.
        return NCCL
    if release >= (2, 15):
        return NCCL2
    return NCCL


def carrying(record: Collective) -> Backend:
    """Return the kind of backend that carries a call.

    One group may have both: NCCL for CUDA tensors, and gloo for the others.
    """
    if record.device == NCCL.device and not record.through_host:
        return NCCL
    return GLOO
