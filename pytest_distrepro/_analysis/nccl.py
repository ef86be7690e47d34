"""Reads from NCCL's flight recorder which of a rank's records its GPU has not finished.

On NCCL the host goes on once an op is enqueued, so a hang shows far from the op that causes it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from .._model.records import TRANSFERS, Collective


def first_unfinished(
    entries: Sequence[Mapping[str, Any]], records: Sequence[Collective], groups: Mapping[str, str]
) -> tuple[int, ...]:
    """For each group's collectives, and its transfers, the index of the oldest unfinished record.

    `groups` maps torch's names to ours. The count runs back from the newest entry: the recorder is
    a ring, and numbers coalesced calls differently, but both lists end at the same op.
    """
    # The ops of a coalesced call have no events of their own. Its closing entry has their state.
    finished = {_call(entry) for entry in entries if _closes(entry) and _is_done(entry)}
    since: Counter[tuple[str, bool]] = Counter()  # Records from the oldest unfinished one on.
    counted = set()
    for entry in entries:
        call = name, is_transfer, _ = _call(entry)
        # Each transfer of a batch is a record of ours, but a coalesced collective is just one.
        is_record = not _closes(entry) if is_transfer else call not in counted
        counted.add(call)
        if name in groups and is_record:
            stream = groups[name], is_transfer
            since[stream] += bool(since[stream]) or not (_is_done(entry) or call in finished)
    oldest = {}
    for index in reversed(range(len(records))):
        record = records[index]
        stream = record.group, record.op in TRANSFERS
        if record.device == "cuda" and since[stream]:
            since[stream] -= 1
            oldest[stream] = index
    return tuple(sorted(oldest.values()))


def _call(entry: Mapping[str, Any]) -> tuple[str, bool, int]:
    number = entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]
    return entry["process_group"][0], bool(entry["is_p2p"]), number


def _closes(entry: Mapping[str, Any]) -> bool:
    return bool(entry["profiling_name"] == "nccl:coalesced")


def _is_done(entry: Mapping[str, Any]) -> bool:
    return bool(entry["state"] == "completed" or entry["retired"])
