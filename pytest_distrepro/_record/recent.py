"""The records of a process that may run for weeks, in flat memory."""

from __future__ import annotations

from collections.abc import Sequence

from .._model.records import UNKNOWN_OP, Collective

_KEPT = 1 << 16  # At least. Nothing waits for an older call: a host runs only about 1,000 ahead.
_FORGOTTEN = Collective(UNKNOWN_OP)


class RecentRecords(Sequence[Collective]):
    """As a list, but its oldest records read as unknown. Their indices stay."""

    def __init__(self) -> None:
        self._window: tuple[int, list[Collective]] = 0, []  # One field, as other threads read it.

    def append(self, record: Collective) -> None:
        first, kept = self._window
        kept.append(record)
        if len(kept) == 2 * _KEPT:
            self._window = first + _KEPT, kept[_KEPT:]

    def pop(self) -> Collective:
        return self._window[1].pop()

    def __len__(self) -> int:
        first, kept = self._window
        return first + len(kept)

    def __getitem__(self, index: int) -> Collective:  # type: ignore[override]
        first, kept = self._window
        return kept[index - first] if index >= first else _FORGOTTEN
