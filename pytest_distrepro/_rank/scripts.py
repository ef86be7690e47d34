"""Runs a program as the rank's `__main__`, from its first line to the interpreter's exit."""

from __future__ import annotations

import builtins
import os
import pkgutil
import runpy
import sys
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .._model.frames import is_library, is_machinery
from . import exiting

if TYPE_CHECKING:
    from .main import Rank

_MAIN = ("__main__", "__mp_main__")  # The second is its name in multiprocessing's children.


def run_path(path: Path) -> None:
    """Run a file, a folder or a zip file in `__main__`, as `python PATH` does."""
    file = str(path.absolute())
    if pkgutil.get_importer(file):  # A folder or a zip file.
        sys.path.insert(0, file)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    sys.path.insert(0, str(path.resolve().parent))
    names = vars(sys.modules["__main__"])
    names.update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
    exec(compile(path.read_bytes(), file, "exec", dont_inherit=True), names)


def run_module(name: str) -> None:
    """Run a module in `__main__`, as `python -m NAME` does."""
    sys.path.insert(0, str(Path.cwd()))
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def run_as_main(rank: Rank, program: Callable[[], None], argv: list[str]) -> None:
    """Give the program a fresh `__main__`, run it, and go through the steps of Python's exit.

    The module stays `__main__` after its last line, because threads and exit handlers may still
    pickle what it defines.
    """
    sys.modules.update(dict.fromkeys(_MAIN, ModuleType("__main__")))
    vars(sys.modules["__main__"])["__builtins__"] = builtins
    sys.argv[:] = argv  # In place, since a module that the template imported may hold the list.
    rank.can_skip = False
    imported_before = set(sys.modules)
    _leave_tracebacks_to_the_report(rank)
    _allow_abrupt_success(rank)
    status = _run(rank, program)
    exiting.join_threads()
    exiting.run_handlers()
    rank.wait_for_device()
    exiting.free_modules([*_MAIN, *reversed(_users_modules(imported_before))])
    if rank.is_forked_child:
        os._exit(status)


def _run(rank: Rank, program: Callable[[], None]) -> int:
    """Run the program, report its exception if it has one, and return its exit status."""
    try:
        program()
    except BaseException as error:
        status = exiting.status_for(error)
        if status and not rank.is_forked_child:
            rank.fail(error)  # At once, as what follows may hang.
        if not isinstance(error, SystemExit):
            with suppress(BaseException):
                sys.excepthook(type(error), error, error.__traceback__)
        elif not isinstance(error.code, int | None):
            print(error.code, file=sys.stderr)
        return status
    return 0


def _leave_tracebacks_to_the_report(rank: Rank) -> None:
    """Keep the rank from printing a traceback that the report will show.

    A `sys.excepthook` that the script sets for itself is still called.
    """

    def show(*exception: Any) -> None:
        if rank.is_forked_child:
            sys.__excepthook__(*exception)

    sys.excepthook = show


def _allow_abrupt_success(rank: Rank) -> None:
    """Count `os._exit(0)` on the main thread as a success, as torchrun does."""
    exit_now = os._exit

    def _exit(status: int) -> None:
        on_main_thread = threading.current_thread() is threading.main_thread()
        if status == 0 and on_main_thread and not rank.is_forked_child:
            rank.finish()
        exit_now(status)

    os._exit = _exit  # type: ignore[assignment]


def _users_modules(imported_before: Collection[str]) -> list[str]:
    """Return the names of the user's own modules that the program has imported, in order."""
    names = []
    for name, module in list(sys.modules.items()):
        if name not in imported_before and type(module) is ModuleType:
            file = vars(module).get("__file__") or ""
            if file.endswith(".py") and not is_library(file) and not is_machinery(file):
                names.append(name)
    return names
