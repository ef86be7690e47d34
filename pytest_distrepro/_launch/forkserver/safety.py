"""Decides whether a fork of this process would behave like a freshly started rank."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..._model.frames import is_library
from ..._model.spec import RANK_VARIABLES

_FORK_AWARE_THREADS = ("jemalloc_bg_thd",)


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

    def stop_watching(self) -> None:
        type(os.environ).__getitem__ = self._get  # type: ignore[method-assign]

    def _note_reader(self, name: str) -> None:
        """Note the line that is reading a rank's variable, if that line is the user's."""
        frame = sys._getframe(2)
        while frame.f_back and frame.f_code.co_name in ("get", "getenv", "__contains__"):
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
            return "an import initialised CUDA"
        names = (name.read_text().strip() for name in Path("/proc/self/task").glob("*/comm"))
        if sum(name not in _FORK_AWARE_THREADS for name in names) > 1:
            return "an import left threads running"
        return None


def _cuda_driver_is_open() -> bool:
    """Return whether anything has started CUDA, which a library may do behind torch's back."""
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if descriptor.readlink().name == "nvidia-uvm":
                return True
    return False
