"""A quick test for programs that cannot jam, which is nearly all of them.

It runs the ranks in lockstep: every call blocks until all of its peers are in it too. No backend is
stricter than that, so a program that gets through needs no replay.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping

from ..._model.records import TRANSFERS
from ..ledger import Ledger

# These are plain tuples, because there is one for each record of a run.
MeetingPoint = tuple[Hashable, int]  # A name for a place where ranks meet, and how many must come.
Turn = tuple[int, list[MeetingPoint]]  # The index of a call or a batch, and all that it joins.


def first_jam(
    ledger: Ledger, left_out: Mapping[int, set[int]], *, lazy: bool, pairs: bool
) -> list[int] | None:
    """Return, by rank, the index of the record at which it stops, or None if all get to their end.

    `left_out` has each rank's records that are to be skipped. With `lazy`, a group's first call
    needs all its members. With `pairs`, unbatched transfers have communicators of their own.
    """
    logs = ledger.run.ranks
    turns = [_turns(ledger, log.rank, left_out[log.rank], lazy, pairs) for log in logs]
    positions = [0] * len(logs)
    unmet = [0] * len(logs)  # How many rendezvous of its present turn each rank still waits in.
    arrived: dict[Hashable, list[int]] = defaultdict(list)
    ready = list(range(len(logs)))
    while ready:
        rank = ready.pop()
        turn = next(turns[rank], None)
        if turn is None:
            positions[rank] = len(logs[rank].records)
            continue
        positions[rank], joined = turn
        unmet[rank] = len(joined)
        for name, needed in joined:
            arrived[name].append(rank)
            if len(arrived[name]) < needed:
                continue
            for member in arrived.pop(name):
                unmet[member] -= 1
                if unmet[member] == 0:
                    ready.append(member)
    return positions if arrived else None


def _turns(
    ledger: Ledger, rank: int, left_out: set[int], lazy: bool, pairs: bool
) -> Iterator[Turn]:
    """Yield one rank's turns in the order of its records. A batch of transfers is one turn."""
    groups, records = ledger.run.groups, ledger.run.ranks[rank].records
    collective_in: dict[str, list[MeetingPoint]] = {}
    unconnected = set()
    for name in {record.group for record in records}:
        if groups[name].paired:
            collective_in[name] = [(name, len(groups[name].ranks))]
            if lazy and not groups[name].cpu_only:
                unconnected.add(name)

    transfers_so_far: Counter[Hashable] = Counter()  # By route.
    batch: list[MeetingPoint] = []
    batch_start = 0
    for index, record in enumerate(records):
        if batch and (record.opens_batch or not record.batched):
            yield batch_start, batch
            batch = []
        group = record.group
        is_transfer = record.op in TRANSFERS
        is_pairwise = pairs and is_transfer and not record.batched
        if group in unconnected and not is_pairwise:
            unconnected.remove(group)
            yield index, [(("communicator", group), len(groups[group].ranks))]
        if index in left_out or group not in collective_in:
            continue
        if not is_transfer:
            yield index, collective_in[group]
            continue

        # gloo tells the transfers between two ranks apart by tag, and NCCL by communicator.
        lane = record.tag if groups[group].cpu_only else is_pairwise
        if record.op == "send":
            route: Hashable = group, rank, record.peer, lane
        else:
            route = group, record.peer, rank, lane
        transfers_so_far[route] += 1
        transfer = (route, transfers_so_far[route]), 2
        if not record.batched:
            yield index, [transfer]
            continue
        if not batch:
            batch_start = index
        batch.append(transfer)
    if batch:
        yield batch_start, batch
