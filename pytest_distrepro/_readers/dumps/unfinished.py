"""Reads from a live rank's own dump which of its records its GPU has not finished.

On NCCL the host goes on once an op is enqueued, so a hang shows far from the op that causes it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from ..._model import backends
from ..._model.records import TRANSFERS, Collective
from .file import DumpLoader, group_name


def first_unfinished(
    data: bytes, records: Sequence[Collective], groups: Mapping[str, str]
) -> tuple[int, ...]:
    """For each group's collectives, and its transfers, the index of the oldest unfinished record.

    `groups` maps torch's names to ours. The count runs back from the newest entry: the recorder is
    a ring, but its entries and our records end at the same op.
    """
    dump = DumpLoader().parse("this rank's dump", data, pickled=False)
    ours = {group_name(name): own for name, own in groups.items()}
    since: Counter[tuple[str, bool]] = Counter()  # Records from the oldest unfinished one on.
    for position, call in enumerate(dump.records):
        queue = ours.get(call.group, ""), call.op in TRANSFERS
        if since[queue] or position in dump.unfinished:
            since[queue] += 1
    oldest = {}
    for index in reversed(range(len(records))):
        record = records[index]
        queue = record.group, record.op in TRANSFERS
        if since[queue] and backends.carrying(record.device).host_runs_ahead:
            since[queue] -= 1
            oldest[queue] = index
    return tuple(sorted(oldest.values()))
