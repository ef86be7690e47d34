"""Shares cores and GPUs between processes that launch worlds at the same time."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_RETRY = 0.02  # Seconds.


@contextmanager
def leased(folder: Path, names: Sequence[str], count: int) -> Iterator[list[str]]:
    """Wait for `count` of `names`. The kernel frees a lock whose holder dies."""
    with ExitStack() as locks:
        held: list[str] = []
        # One taker at a time, or two could each hold half of what both need.
        with FileLock(folder / "queue.lock"):
            while len(held) < count:
                for name in (name for name in names if name not in held):
                    if len(held) < count:
                        with suppress(Timeout):
                            locks.enter_context(FileLock(folder / f"{name}.lock", timeout=0))
                            held.append(name)
                if len(held) < count:
                    time.sleep(_RETRY)
        yield held


@contextmanager
def cores_for(ranks: int, folder: Path) -> Iterator[None]:
    """A core for each rank, or all of them for a world that is larger."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = [f"core-{number}" for number in range(usable or 1)]
    with leased(folder, cores, min(ranks, len(cores))):
        yield
