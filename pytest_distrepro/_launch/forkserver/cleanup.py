"""Sees to it that no process outlives its launcher, however that ends."""

from __future__ import annotations

import ctypes
import os
import select
import shutil
import sys
from collections.abc import Collection
from contextlib import suppress
from typing import NoReturn

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_PATIENCE = 0.25  # Seconds between checks on the launcher, should a fork of it hold the pipe open.


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, so that none gets out of sight."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def kill_descendants(spared: Collection[psutil.Process] = ()) -> None:
    """Kill every process below this one but the `spared`.

    This returns only once they are gone, and so have let go of their GPUs.
    """
    while doomed := [process for process in descendants() if process not in spared]:
        for process in doomed:
            with suppress(psutil.Error):
                process.kill()
        for process in doomed:
            with suppress(ChildProcessError):  # A grandchild: ours by the next round.
                os.waitpid(process.pid, 0)


def guard(folder: str) -> NoReturn:
    """Wait until the launcher sends a byte or dies, and then kill everything below this process.

    A launcher that has died cannot remove its `folder`, so that is done here too.
    """
    launcher = os.getppid()
    while not select.select([0], [], [], _PATIENCE)[0] and os.getppid() == launcher:
        pass
    dismissed = os.getppid() == launcher and os.read(0, 1)
    kill_descendants()
    if not dismissed:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)
