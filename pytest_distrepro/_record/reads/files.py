"""The reads of files: whether they exist, what a folder holds, and errors of input and output."""

from __future__ import annotations

import builtins
import errno
import glob
import io
import json
import os
import pickle
import shutil
import socket
import urllib.request
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch

from ..._model.frames import is_library
from ..._model.reads import Answer, ReadKind
from .log import ReadLog
from .patching import Patches
from .surroundings import CLOCK_JUMP, Original

_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/")


def hook_files(log: ReadLog, patches: Patches) -> None:
    files = _Files(log)
    patches.add(os.path, "exists lexists isfile isdir", files.exists)
    patches.add(os, "access", files.exists)
    patches.add(Path, "exists is_file is_dir", files.exists)
    patches.add(os.path, "getmtime", files.modified)
    for owner in (os, Path):
        patches.add(owner, "stat", files.status)
    patches.add(os, "listdir", files.listing)
    patches.add(os, "scandir", files.entries)
    patches.add(glob, "glob iglob", files.listing)
    patches.add(Path, "glob rglob iterdir", files.listing)

    patches.add(builtins, "open", files.may_fail)
    patches.add(io, "open", files.may_fail)
    patches.add(Path, "open read_text read_bytes write_text write_bytes", files.may_fail)
    patches.add(Path, "rename replace touch mkdir", files.may_fail)
    patches.add(os, "rename replace mkdir makedirs", files.may_fail)
    patches.add(shutil, "copy copy2 copyfile copytree move", files.may_fail)
    patches.add(socket, "create_connection", files.may_fail)
    patches.add(urllib.request, "urlopen", files.may_fail)
    for library in (torch, numpy):
        patches.add(library, "load save", files.may_fail)
    for parser in (json, pickle):
        patches.add(parser, "load loads", partial(files.parse, parser))


def _is_installed(path: object) -> bool:
    """Return whether a path is of the system or of a library, and so alike on every node."""
    return str(path).startswith(_SYSTEM_FOLDERS) or is_library(str(path))


def _is_path(argument: object) -> bool:
    return isinstance(argument, str | os.PathLike)


class _Files:
    """The hooks. Each takes the original function, and then that function's arguments."""

    def __init__(self, log: ReadLog) -> None:
        self._log = log
        self._used: set[str] = set()  # This rank has read or written these, so it has them.

    def _ask(self, answer: Answer, args: tuple[Any, ...]) -> Answer | None:
        path = str(args[0]) if args else "."
        if _is_installed(path) or (answer is Answer.MISSING and path in self._used):
            return None
        return self._log.ask(ReadKind.FILE, (answer,), path)

    def exists(self, original: Original, /, *args: Any, **kwargs: Any) -> bool:
        found = bool(original(*args, **kwargs))
        if self._ask(Answer.MISSING if found else Answer.HAPPENS, args):
            return not found
        return found

    def modified(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        seconds = original(*args, **kwargs)
        if self._ask(Answer.LATER, args):
            return seconds + CLOCK_JUMP
        return seconds

    def status(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        status = self.may_fail(original, *args, **kwargs)
        if not self._ask(Answer.LATER, args):
            return status
        _, (numbers, fields) = status.__reduce__()
        fields["st_mtime"] += CLOCK_JUMP
        fields["st_mtime_ns"] += CLOCK_JUMP * 10**9
        return os.stat_result(numbers, fields)

    def listing(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        """Leave out the last name of a listing, which is likely the newest file's."""
        listing = original(*args, **kwargs)
        names = list(listing)
        if names and self._ask(Answer.LOW, args):
            names.remove(max(names, key=os.fspath))
        return iter(names) if isinstance(listing, Iterator) else names

    def entries(self, original: Original, /, *args: Any, **kwargs: Any) -> _Entries:
        return _Entries(self.listing(original, *args, **kwargs))

    def may_fail(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if args and _is_path(args[0]) and _is_installed(args[0]):
            return original(*args, **kwargs)
        paths = set(map(str, filter(_is_path, args)))
        answers: tuple[Answer, ...] = (Answer.HAPPENS, Answer.MISSING)
        if not paths or paths & self._used:
            answers = (Answer.HAPPENS,)
        if answer := self._log.ask(ReadKind.IO, answers, "OSError"):
            number = errno.ENOENT if answer is Answer.MISSING else errno.EIO
            raise OSError(number, f"{os.strerror(number)} (injected)")
        result = original(*args, **kwargs)
        self._used.update(filter(os.path.exists, paths))
        return result

    def parse(self, parser: Any, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        error: Exception = pickle.UnpicklingError("damaged data (injected)")
        if parser is json:
            error = json.JSONDecodeError("damaged data (injected)", "", 0)
        if self._log.ask(ReadKind.IO, (Answer.HAPPENS,), type(error).__name__):
            raise error
        return original(*args, **kwargs)


class _Entries(nullcontext[Any]):
    """Stands in for the result of `os.scandir`, which is an iterator and a context manager."""

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> Any:
        return next(self.enter_result)

    def close(self) -> None:
        pass
