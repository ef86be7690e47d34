"""Shares cores and GPUs between processes that launch worlds at the same time."""

from __future__ import annotations

import hashlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..._model.errors import InputError

_log = logging.getLogger(__name__)

# Not under TMPDIR: every user and job on a machine must find the same locks.
GPU_LOCKS = Path("/tmp/distrepro-gpu-locks")
_RETRY = 0.02  # Seconds.
_FOR_ALL_USERS = 0o666


@contextmanager
def leased(folder: Path, names: Sequence[str], count: int) -> Iterator[list[str]]:
    """Wait until `count` of the `names` are free, and hold them for the length of the block.

    Each name is a file lock in `folder`, which the kernel frees if its holder dies.
    """
    # Those who choose among the same names take turns, so that small worlds starve no large one.
    queue = hashlib.sha256(" ".join(sorted(names)).encode()).hexdigest()[:16]
    _log.debug("waiting for %d of %s", count, names)
    with ExitStack() as locks:
        with FileLock(folder / f"queue-{queue}.lock", mode=_FOR_ALL_USERS):
            while len(held := _take(locks, folder, names, count)) < count:
                locks.close()  # Or two could each hold half of what both need.
                time.sleep(_RETRY)
        _log.debug("leased %s", held)
        yield held


def _take(locks: ExitStack, folder: Path, names: Sequence[str], count: int) -> list[str]:
    """Lock up to `count` of the names that are free right now, and return them."""
    held: list[str] = []
    for name in names:
        if len(held) < count:
            with suppress(Timeout):
                locks.enter_context(FileLock(folder / f"{name}.lock", 0, _FOR_ALL_USERS))
                held.append(name)
    return held


@contextmanager
def cores_for(ranks: int, folder: Path) -> Iterator[None]:
    """Hold a core for each rank, or all the cores for a world that is larger."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = [f"core-{number}" for number in range(usable or 1)]
    with leased(folder, cores, min(ranks, len(cores))):
        yield


@contextmanager
def gpus_for(ranks: int, uuids: Sequence[str]) -> Iterator[list[str]]:
    """Hold a GPU for each rank, or all of them for a world that is larger, and give their UUIDs."""
    with ExitStack() as lease:
        try:
            with suppress(FileExistsError):
                GPU_LOCKS.mkdir()
                GPU_LOCKS.chmod(0o777)  # Not sticky: Linux would refuse another user's lock file.
            held = lease.enter_context(leased(GPU_LOCKS, uuids, min(ranks, len(uuids))))
        except OSError as error:
            raise InputError(f"cannot lease GPUs through {GPU_LOCKS}: {error}") from None
        yield held
