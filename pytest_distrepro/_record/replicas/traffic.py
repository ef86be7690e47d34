"""Counts what a rank's records say of how it trains: see `Traffic`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ..._model.records import TRANSFERS, Collective
from ..._model.replicas import Traffic

_BARRIERS = frozenset({"barrier", "monitored_barrier"})
_COPIES = frozenset({"broadcast", "scatter"})  # Only one rank puts anything into these.
_GATHERS = frozenset({"all_gather", "reduce_scatter"})
_ROUTES = TRANSFERS | {"all_to_all"}
_MOST_SIZES = 1024


class TrafficCounter:
    """Running totals over a rank's records.

    Nothing is counted as a call is made. `update` catches up with the records when a total is
    needed, so the totals are only as of its latest call.
    """

    def __init__(self, records: Sequence[Collective]) -> None:
        self.read = 0  # How many records have been counted.
        self.collectives: dict[str, int] = defaultdict(int)  # By group.
        self.last_backward: dict[str, int] = {}  # By group, a record's index.
        self.last_pooled: dict[int, int] = {}  # By the size of the message, a record's index.
        self.moved = 0
        self._records = records
        self._calls = self._in_passes = self._by_wrappers = 0
        self._pooled = self._gathers = self._routes = 0

    def update(self) -> None:
        """Count the records that have come since the last call."""
        start, self.read = self.read, len(self._records)
        for index in range(start, self.read):
            record = self._records[index]
            if record.op not in TRANSFERS:
                self.collectives[record.group] += 1
            if record.op in _BARRIERS:
                continue
            self._calls += 1
            if record.phase != "other":
                self._in_passes += 1
            if record.phase == "backward":
                self.last_backward[record.group] = index
            if record.unit is not None or record.issuer == "ddp":
                self._by_wrappers += 1
            else:
                self._count_own(record, index)

    def totals(self) -> Traffic:
        return Traffic(
            calls=self._calls,
            in_passes=self._in_passes,
            by_wrappers=self._by_wrappers,
            moved=self.moved,
            pooled=self._pooled,
            gathers=self._gathers,
            routes=self._routes,
        )

    def _count_own(self, record: Collective, index: int) -> None:
        size = record.numel_in or record.numel_out or 0
        if size <= 1:
            return
        is_float = "float" in (record.dtype or "")
        self.moved += max(size, record.numel_out or 0)
        if record.op in _ROUTES:
            self._routes += 1
        if record.phase == "forward" or (is_float and record.op in _GATHERS):
            self._gathers += 1
        if is_float and record.numel_in and record.op not in _COPIES:
            self._pooled += size
            self.last_pooled.pop(size, None)
            self.last_pooled[size] = index
            if len(self.last_pooled) > _MOST_SIZES:
                del self.last_pooled[next(iter(self.last_pooled))]
