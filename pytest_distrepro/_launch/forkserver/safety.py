"""Decides whether a fork of this process would behave like a freshly started rank."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..._model.frames import is_library, is_machinery
from ..._model.spec import RANK_VARIABLES

_FORK_AWARE_THREADS = ("jemalloc_bg_thd",)
_READ_FOR_THEIR_CALLERS = ("get", "getenv", "__contains__", "get_unless_own")


class ForkSafety:
    """Watches the imports in a template for anything that makes a fork differ from a real rank.

    That is a read of a variable such as `RANK`, which is set only after the fork; CUDA, which does
    not survive a fork; and threads, which a fork does not copy.
    """

    def __init__(self) -> None:
        self._read_too_early: str | None = None
        self._get = get = type(os.environ).__getitem__

        def get_and_tell(environment: Any, name: str) -> Any:
            if name in RANK_VARIABLES:
                self._note_reader(name)
            return get(environment, name)

        type(os.environ).__getitem__ = get_and_tell  # type: ignore[method-assign]

        self._cuda_starter = ""
        self._thread_starters: dict[threading.Thread, str] = {}
        self._start = start = threading.Thread.start

        def start_and_tell(thread: threading.Thread) -> None:
            self._thread_starters[thread] = _import_under_way()
            start(thread)

        threading.Thread.start = start_and_tell  # type: ignore[method-assign,assignment]

    def watch_cuda(self) -> None:
        """Call this once torch has been imported."""
        from ..._torch_private.recording import when_cuda_starts

        when_cuda_starts(lambda: setattr(self, "_cuda_starter", _import_under_way()))

    def stop_watching(self) -> None:
        threading.Thread.start = self._start  # type: ignore[method-assign]
        type(os.environ).__getitem__ = self._get  # type: ignore[method-assign]

    def _note_reader(self, name: str) -> None:
        """Note the line that is reading a rank's variable, if that line is the user's."""
        frame = sys._getframe(2)
        while frame.f_back and frame.f_code.co_name in _READ_FOR_THEIR_CALLERS:
            frame = frame.f_back
        if not is_library(frame.f_code.co_filename):
            place = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
            self._read_too_early = f"{place} reads {name} on import"

    def objection(self) -> str | None:
        """Return why ranks cannot be forked from this process now, or None if they can."""
        import torch

        if sys.platform != "linux":
            return "forking is only safe on Linux"
        if self._read_too_early:
            return self._read_too_early
        if torch.cuda.is_initialized() or _cuda_driver_is_open():
            return f"an import initialised CUDA{self._cuda_starter}"
        names = _other_threads()
        if not names:
            return None
        for thread, starter in self._thread_starters.items():
            if thread.is_alive():
                return f"an import left threads running{starter}"
        return f"an import left threads running, named {', '.join(sorted(names))}"


def _import_under_way() -> str:
    """Return words that name the module which is being imported, and the user's line that asked."""
    modules: list[str] = []  # The innermost first.
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if frame.f_code.co_name == "<module>" and not is_machinery(file):
            place = f"{Path(file).name}:{line}"
            if not is_library(file):
                return f": {modules[0]}, imported at {place}" if modules else f": {place}"
            modules.append(frame.f_globals["__name__"])
    return f": {modules[0]}" if modules else ""


def _other_threads() -> set[str]:
    """Return the system's names of the threads that a fork would lose."""
    names = set()
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # It has just ended.
            if int(task.name) != threading.get_native_id():
                names.add((task / "comm").read_text().strip())
    return names.difference(_FORK_AWARE_THREADS)


def _cuda_driver_is_open() -> bool:
    """Return whether anything has started CUDA, which a library may do behind torch's back."""
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if descriptor.readlink().name == "nvidia-uvm":
                return True
    return False
