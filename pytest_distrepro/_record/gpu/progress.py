"""Reads from the flight recorder how far this rank's GPU has got."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..._model import backends
from ..._model.channel import Seen
from ..._model.records import Collective
from ..._postmortem.dumps.unfinished import unfinished_records
from ..._torch_private import recording as private

FLIGHT_RECORDER_THREAD = "distrepro flight recorder"

# All in seconds.
_PATIENCE = 1.0  # Asking after an event can block on CUDA's lock, for ever.
_OVERFLOW = 0.3  # A call that only had to fill NCCL's buffers would have ended long before.
_LONGEST_PAUSE = 5.0


class DeviceStanding(NamedTuple):
    dump: str
    unfinished: tuple[int, ...]
    unstarted: tuple[int, ...]


class Progress:
    def __init__(
        self, records: Sequence[Collective], groups: Callable[[], Mapping[str, str]]
    ) -> None:
        self.overflowing: tuple[int, ...] = ()
        self._records, self._groups = records, groups
        self._reader: threading.Thread | None = None
        self._reading = threading.Lock()  # The monitor may read just as the main thread ends.
        self._running: set[int] = set()  # At the last reading.
        self._due, self._pause = 0.0, _OVERFLOW

    def update(self, seen: Seen) -> None:
        """A send may end without its receiver, unless it is too large. Only the GPU knows which."""
        if not seen.still:
            self.overflowing, self._running, self._due, self._pause = (), set(), 0.0, _OVERFLOW
            return
        records = self._records
        alone = (backends.NCCL.can_finish_alone(records[index]) for index in seen.queue.behind)
        if time.monotonic() < self._due or not any(alone):
            return
        standing = self.read()
        running = set(standing.unfinished).difference(standing.unstarted) if standing else set()
        self.overflowing = tuple(sorted(running & self._running)) if _knows_starts() else ()
        self._running, self._due = running, time.monotonic() + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def read(self) -> DeviceStanding | None:
        with self._reading:
            dump = self._dump()
        if not dump:
            return None
        unfinished, started = unfinished_records(dump.encode(), self._records, self._groups())
        unstarted = tuple(index for index in unfinished if index not in started)
        return DeviceStanding(dump, unfinished, unstarted if _knows_starts() else ())

    def _dump(self) -> str:
        """On a thread that may be lost."""
        if self._reader and self._reader.is_alive():
            return ""
        dumps: list[str] = []
        self._reader = threading.Thread(
            target=lambda: dumps.append(private.nccl_flight_recorder()),
            name=FLIGHT_RECORDER_THREAD,
            daemon=True,
        )
        self._reader.start()
        self._reader.join(_PATIENCE)
        return dumps[0] if dumps else ""


def _knows_starts() -> bool:
    return os.environ.get("TORCH_NCCL_ENABLE_TIMING") == "1"
