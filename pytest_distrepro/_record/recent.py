"""Holds the records of a process that may run for weeks, in flat memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .._model.records import UNKNOWN_OP, Collective
from .tags import UsualTags

_KEPT = 1 << 16  # At least. Nothing waits for an older call: a host runs only about 1,000 ahead.
_MOST_UNTAGGED = 1024
_FORGOTTEN = Collective(UNKNOWN_OP)


class RecentRecords(Sequence[Collective]):
    """Acts as a list whose oldest records read as unknown. Every record keeps its index.

    A record with an unusual tag is kept without it, so that a loop's records
    are one object. Only the watcher pairs transfers, and it is sent the tag.
    """

    def __init__(self) -> None:
        self._window: tuple[int, list[Collective]] = 0, []  # One field, as other threads read it.
        self._tags = UsualTags()
        self._untagged: dict[Collective, Collective] = {}

    def append(self, record: Collective) -> None:
        if record.tag and not self._tags.admit(record.tag):
            record = self._without_tag(record)
        first, kept = self._window
        kept.append(record)
        if len(kept) == 2 * _KEPT:
            self._window = first + _KEPT, kept[_KEPT:]

    def _without_tag(self, record: Collective) -> Collective:
        if len(self._untagged) >= _MOST_UNTAGGED:
            self._untagged.clear()
        untagged = replace(record, tag=None)
        return self._untagged.setdefault(untagged, untagged)

    def pop(self) -> Collective:
        return self._window[1].pop()

    def __len__(self) -> int:
        first, kept = self._window
        return first + len(kept)

    def __getitem__(self, index: int) -> Collective:  # type: ignore[override]
        first, kept = self._window
        return kept[index - first] if index >= first else _FORGOTTEN
