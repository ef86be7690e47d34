"""Does what Python does at exit, in a process that has to stay until its peers are done.

Python waits for the threads, calls the `atexit` handlers, and then frees every module, which is
what closes the files that a script left open. A rank does the same in that order, and keeps torch
and its connections.
"""

from __future__ import annotations

import atexit
import gc
import io
import itertools
import logging
import multiprocessing.process
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Collection, Iterable
from contextlib import suppress
from types import FunctionType
from typing import Any, NoReturn

from .._model.frames import is_library
from .._record.stacks import other_threads, user_stack, without_collection

_WRITERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def start_afresh() -> None:
    """Drop the exit handlers inherited from the template, and keep the standard library's own."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    multiprocessing.process._children.clear()  # type: ignore[attr-defined]
    atexit.register(logging.shutdown)
    atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]
    atexit.register(finalize._exitfunc)


def status_for(error: BaseException | None) -> int:
    """Return the status with which Python exits after a program has ended in this exception."""
    if error is None:
        return 0
    if not isinstance(error, SystemExit):
        return 1
    if error.code is None:
        return 0
    if isinstance(error.code, int):
        return error.code % 256
    return 1  # As after `sys.exit("a message")`.


def join_threads(spared: Collection[threading.Thread] = ()) -> None:
    """Wait for every thread that is no daemon, as Python does. Idle thread pools are told to end.

    Nothing is done if only the `spared` threads are left.
    """
    if any(not thread.daemon and thread not in spared for thread in threading.enumerate()):
        threading._shutdown()  # type: ignore[attr-defined]


def run_handlers() -> None:
    """Call the `atexit` handlers, and flush the standard streams."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def free_modules(names: Iterable[str]) -> None:
    """Flush every file, and close what these modules hold, such as an archive without its end."""
    _flush_files()
    if _daemon_runs_users_code():
        return  # Python would have stopped it. Here it runs on, and needs its modules.
    anchors = [_anchor_in(vars(sys.modules.pop(name))) for name in names]
    gc.collect()
    for anchor in anchors:
        if function := anchor():  # A library still holds one of the module's functions.
            while function.__globals__:
                function.__globals__.popitem()  # The last first: a `__del__` needs the imports.
    gc.collect()


def _flush_files() -> None:
    for file in gc.get_objects():  # The template's are frozen, and so left out.
        if issubclass(type(file), _WRITERS):
            with suppress(OSError, ValueError):
                file.flush()


def _anchor_in(namespace: dict[str, Any]) -> weakref.ref[FunctionType]:
    """Return a weak reference that lives as long as a module's namespace does.

    A dict cannot be referred to weakly, but a function that is stored in it can.
    """
    namespace["__anchor__"] = anchor = FunctionType(_anchor_in.__code__, namespace)
    return weakref.ref(anchor)


def _daemon_runs_users_code() -> bool:
    with without_collection():
        stacks = list(map(user_stack, other_threads().values()))
    return any(not is_library(frame.file) for frame in itertools.chain(*stacks))


def end_forked_child(error: BaseException | None) -> NoReturn:
    """Exit, in a child of `os.fork()` that has come to the end of the program and is no rank."""
    run_handlers()
    os._exit(status_for(error))
