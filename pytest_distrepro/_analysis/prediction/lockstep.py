"""A quick test for programs that cannot jam, which is nearly all of them.

It runs the ranks with every call blocking until all its peers are in it too. No backend is stricter
than that, so a program that gets through needs no replay.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping

from ..._model.records import TRANSFERS
from ..ledger import Ledger

Meet = tuple[Hashable, int]  # What is joined, and by how many.
Turn = tuple[int, list[Meet]]  # The index of a call or batch, and all that it joins.


def first_jam(
    ledger: Ledger, left_out: Mapping[int, set[int]], *, lazy: bool, pairs: bool
) -> list[int] | None:
    """Return, by rank, the index of the record at which it stops, or None if all get to their end.

    With `lazy`, a group's first call needs all its members. With `pairs`, unbatched transfers have
    communicators of their own.
    """
    logs = ledger.run.ranks
    turns = [_turns(ledger, log.rank, left_out[log.rank], lazy, pairs) for log in logs]
    stops: list[int | None] = [0] * len(logs)
    open_meets = [0] * len(logs)
    arrived: dict[Hashable, list[int]] = defaultdict(list)
    ready = list(range(len(logs)))
    while ready:
        rank = ready.pop()
        stops[rank], meets = next(turns[rank], (None, ()))
        open_meets[rank] = len(meets)
        for key, needed in meets:
            arrived[key].append(rank)
            if len(arrived[key]) == needed:
                for each in arrived.pop(key):
                    open_meets[each] -= 1
                    if not open_meets[each]:
                        ready.append(each)
    if not arrived:
        return None
    return [
        len(log.records) if stop is None else stop for log, stop in zip(logs, stops, strict=True)
    ]


def _turns(
    ledger: Ledger, rank: int, left_out: set[int], lazy: bool, pairs: bool
) -> Iterator[Turn]:
    groups = ledger.run.groups
    whole: dict[str, list[Meet]] = {
        name: [(name, len(groups[name].ranks))] for name in _groups_of(ledger, rank)
    }
    unused = {name for name in whole if lazy and not groups[name].cpu_only}
    counts: Counter[Hashable] = Counter()
    batch: Turn = 0, []
    for index, record in enumerate(ledger.run.ranks[rank].records):
        if batch[1] and (record.opens_batch or not record.batched):
            yield batch
            batch = 0, []
        group, transfers = record.group, record.op in TRANSFERS
        pairwise = pairs and transfers and not record.batched
        if group in unused and not pairwise:
            unused.remove(group)
            yield index, [(("communicator", group), len(groups[group].ranks))]
        if index in left_out or group not in whole:
            continue
        if not transfers:
            yield index, whole[group]
            continue
        ends = (rank, record.peer) if record.op == "send" else (record.peer, rank)
        on_cpu = groups[group].cpu_only
        route = group, ends, record.tag if on_cpu else pairwise
        counts[route] += 1
        meet = (route, counts[route]), 2
        if not record.batched:
            yield index, [meet]
        elif batch[1]:
            batch[1].append(meet)
        else:
            batch = index, [meet]
    if batch[1]:
        yield batch


def _groups_of(ledger: Ledger, rank: int) -> set[str]:
    used = {record.group for record in ledger.run.ranks[rank].records}
    return {name for name in used if ledger.run.groups[name].paired}
