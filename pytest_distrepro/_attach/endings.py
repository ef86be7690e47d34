"""Learns how a process ends. The watcher is not its parent, and never sees its exit status.

So this hooks `sys.excepthook`, `sys.exit` and `os._exit`, and has faulthandler write the stacks at
a fatal signal. Each hook passes on to what was there before, and none changes the outcome.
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

# The packages whose functions stand between the program and torch.
_HOOK_PACKAGES = tuple(
    f"{Path(__file__).parents[1] / name}/" for name in ("_attach", "_record", "_torch_private")
)


class Listener(Protocol):
    """Whoever is told that the process is ending. `Member` describes the methods."""

    def fail(self, error: BaseException) -> None: ...

    def exit_now(self, code: int, stack: Stack) -> None: ...


_listener: Listener | None = None
# The descriptors that faulthandler writes to. They stay the same, and are pointed at new files.
_dump_files: dict[str, int] = {}


def report_to(listener: Listener | None, folder: Path | None = None) -> None:
    """Tell `listener` how the process ends, and have signals leave their stacks in `folder`.

    With None, the hooks fall idle. They are never removed, since the program may have put its own
    on top of them.
    """
    global _listener
    _listener = listener
    if folder:
        _hook_exits()
        _hook_signals()
    for name, descriptor in _dump_files.items():
        path = folder / name if folder else os.devnull
        file = private(path, os.O_WRONLY | os.O_CREAT)
        os.dup2(file, descriptor, inheritable=False)
        os.close(file)


@cache
def _hook_signals() -> None:
    """Use faulthandler, whose handlers run while a collective blocks. Python's own do not."""
    for name in (spool.FATAL, spool.TERMINATED):
        _dump_files[name] = os.open(os.devnull, os.O_WRONLY)
    if not faulthandler.is_enabled():
        faulthandler.enable(_dump_files[spool.FATAL])
    stack_dumps.write_to(_dump_files[spool.FATAL])
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        faulthandler.register(signal.SIGTERM, _dump_files[spool.TERMINATED], chain=True)


@cache
def _hook_exits() -> None:
    """Put hooks in place of `sys.excepthook`, `os._exit` and `sys.exit`.

    The cache makes this happen once, however many worlds the process joins.
    """
    original_excepthook = sys.excepthook
    original_exit_now = os._exit
    original_exit = sys.exit

    def excepthook(
        kind: type[BaseException], error: BaseException, at: TracebackType | None
    ) -> None:
        if _listener:
            _listener.fail(error)
        _hide_hooks(error)
        original_excepthook(kind, error, _without_hooks(at))

    def _exit(status: int) -> NoReturn:
        if _listener:
            # multiprocessing ends every forked child like this, so it is no sudden end.
            is_ordinary = _is_called_from("multiprocessing.")
            _listener.exit_now(0 if is_ordinary else status, user_stack(sys._getframe()))
        original_exit_now(status)

    def exit(status: Any = None, /) -> NoReturn:
        """`mp.spawn` and torch's test cases catch a rank's exception, and leave like this."""
        __tracebackhide__ = True
        if _listener and status and _is_called_from("torch.") and (error := sys.exception()):
            _listener.fail(error)
        original_exit(status)

    # So that they can still be pickled, as the target of a new process.
    _exit.__module__, _exit.__qualname__ = "os", "_exit"
    exit.__module__, exit.__qualname__ = "sys", "exit"
    sys.excepthook = excepthook
    os._exit = _exit
    sys.exit = exit


def _is_called_from(package: str) -> bool:
    """Return whether the hook that asks was called by a module whose name starts like this."""
    module: str = sys._getframe(2).f_globals.get("__name__", "")
    return module.startswith(package)


def _hide_hooks(error: BaseException) -> None:
    """Take our frames out of the tracebacks of an exception and its causes, before they are shown.

    Between the program and torch, they would look like the cause of the crash.
    """
    chain: list[BaseException | None] = [error]
    seen: set[int] = set()
    while chain:
        each = chain.pop()
        if each is not None and id(each) not in seen:
            seen.add(id(each))
            BaseException.with_traceback(each, _without_hooks(each.__traceback__))
            chain += [each.__cause__, each.__context__]


def _without_hooks(entry: TracebackType | None) -> TracebackType | None:
    """Return a copy of a traceback that lacks the frames of our hooks."""
    kept = []
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(_HOOK_PACKAGES):
            kept.append(entry)
        entry = entry.tb_next
    copy = None
    for each in reversed(kept):
        copy = TracebackType(copy, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return copy
