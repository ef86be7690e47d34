"""Learns how a process ends. The watcher is not its parent, and never sees its exit status.

Each hook passes on to what was there before, and none changes how the process ends.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
from functools import cache
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn, Protocol

from .._model.records import Stack
from .._record import stack_dumps
from .._record.stacks import user_stack
from . import spool
from .tape import private


class Listener(Protocol):
    def fail(self, error: BaseException) -> None: ...

    def exit_now(self, code: int, stack: Stack) -> None: ...


_listener: Listener | None = None
_dump_files: dict[str, int] = {}  # The descriptors stay the same, whatever they lead to.


def report_to(listener: Listener | None, folder: Path | None = None) -> None:
    """Signals leave their stacks in `folder`. No hook is ever removed: others may be on top."""
    global _listener
    _listener = listener
    if folder:
        _hook_exits()
        _hook_signals()
    for name, descriptor in _dump_files.items():
        file = private(folder / name if folder else os.devnull, os.O_WRONLY | os.O_CREAT)
        os.dup2(file, descriptor, inheritable=False)
        os.close(file)


@cache
def _hook_signals() -> None:
    """faulthandler's handlers run while a collective blocks, and Python's do not."""
    for name in (spool.FATAL, spool.TERMINATED):
        _dump_files[name] = os.open(os.devnull, os.O_WRONLY)
    if not faulthandler.is_enabled():
        faulthandler.enable(_dump_files[spool.FATAL])
    stack_dumps.write_to(_dump_files[spool.FATAL])
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        faulthandler.register(signal.SIGTERM, _dump_files[spool.TERMINATED], chain=True)


@cache
def _hook_exits() -> None:
    show, exit_now, leave = sys.excepthook, os._exit, sys.exit

    def excepthook(
        kind: type[BaseException], error: BaseException, at: TracebackType | None
    ) -> None:
        if _listener:
            _listener.fail(error)
        show(kind, error, at)

    def _exit(status: int) -> NoReturn:
        if _listener:
            # multiprocessing ends every forked child like this, so it is no sudden end.
            ordinary = sys._getframe(1).f_globals.get("__name__", "").startswith("multiprocessing.")
            _listener.exit_now(0 if ordinary else status, user_stack(sys._getframe()))
        exit_now(status)

    def exit(status: Any = None, /) -> NoReturn:
        """`mp.spawn` and torch's test cases catch a rank's exception, and leave like this."""
        __tracebackhide__ = True
        by_torch = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")
        if _listener and status and by_torch and (error := sys.exception()):
            _listener.fail(error)
        leave(status)

    # So that they can still be pickled, as the target of a new process.
    _exit.__module__, _exit.__qualname__ = "os", "_exit"
    exit.__module__, exit.__qualname__ = "sys", "exit"
    sys.excepthook, os._exit, sys.exit = excepthook, _exit, exit
