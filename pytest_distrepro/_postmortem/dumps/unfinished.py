"""Reads from a live rank's own dump which of its records its GPU has not finished.

On NCCL the host goes on once an op is enqueued, so a hang shows far from the op that causes it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ..._model import backends
from ..._model.records import TRANSFERS, UNKNOWN_OP, Collective
from .file import DumpLoader, group_name


def unfinished_records(
    data: bytes, records: Sequence[Collective], groups: Mapping[str, str]
) -> tuple[tuple[int, ...], set[int]]:
    """Return the indices of the unfinished records, oldest first, and of those that have started.

    `groups` maps torch's names to ours. The count runs back from the newest entry, because the
    flight recorder is a ring, but its entries and our records end at the same op.
    """
    dump = DumpLoader().parse("this rank's dump", data, pickled=False)
    ours = {group_name(name): own for name, own in groups.items()}
    # For each group's collectives, and its transfers: the entries from the oldest unfinished on.
    entries: dict[tuple[str, bool], list[int]] = defaultdict(list)
    for position, call in enumerate(dump.records):
        queue = ours.get(call.group, ""), call.op in TRANSFERS
        if entries[queue] or position in dump.unfinished:
            entries[queue].append(position)

    # Pair each queue's entries with our records, from the newest back.
    left = sum(map(len, entries.values()))
    positions: dict[int, int] = {}  # By the index of our record, its entry's place in the dump.
    for index in reversed(range(len(records))):
        record = records[index]
        if len(positions) == left or record.op == UNKNOWN_OP:  # All before it are forgotten too.
            break
        queued = entries[record.group, record.op in TRANSFERS]
        if queued and backends.carrying(record).host_runs_ahead:
            positions[index] = queued.pop()

    unfinished = []
    started = set()
    for index, position in sorted(positions.items()):
        if position in dump.unfinished:
            unfinished.append(index)
            if position in dump.started:
                started.add(index)
    return tuple(unfinished), started
