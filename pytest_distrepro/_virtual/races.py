"""Turns what the device's race detector finds into a record. See `races/detector.h`."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from typing import Any

from .._model.channel import EventWriter
from .._model.frames import is_library, is_machinery
from .._model.records import Access, Memory, Race, Runner, Stack
from .._record.operators import plain_name
from .._record.replicas import digests, finite
from .._record.stacks import Place, split, user_stack, without_collection
from .._torch_private.recording import DDP_FILE, hide_from_dynamo
from . import KERNELS_VARIABLE

# These are no operators, and the device knows them by one that all three call.
_CONVERSION = {"resolve_neg": "tolist/numpy/save"}


class _Frame(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("function", ctypes.c_char_p), ("line", ctypes.c_int))


class _Access(ctypes.Structure):
    _fields_ = (
        ("op", ctypes.c_char_p),
        ("frames", ctypes.POINTER(_Frame)),
        ("frame_count", ctypes.c_int),
        ("backward_pass", ctypes.c_int),
        ("runner", ctypes.c_int),
        ("writes", ctypes.c_bool),
    )


_Number = ctypes.CFUNCTYPE(ctypes.c_int)
_Question = ctypes.CFUNCTYPE(ctypes.c_bool)
_Report = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Access), ctypes.POINTER(_Access), ctypes.c_int)


class _Callbacks(ctypes.Structure):
    _fields_ = (("number_pass", _Number), ("is_programs_thread", _Question), ("report", _Report))


_watcher: _Watcher | None = None  # It lives on, as a thread may be in a callback at a watch's end.


def watch(events: EventWriter) -> None:
    """Record this process's first race. Later ones mostly follow from it."""
    global _watcher
    _watcher = _watcher or _Watcher()
    _watcher.start(events)


def stop() -> None:
    """It must be called before Python ends, or the device may call into what is left of it."""
    if _watcher:
        _watcher.library.reportRacesTo(None)


class _Watcher:
    def __init__(self) -> None:
        self.library = ctypes.CDLL(os.environ[KERNELS_VARIABLE])
        self._backward_calls: dict[Stack, int] = {}
        for method in (_Watcher._number_pass, _is_programs_thread, _Watcher._report):
            hide_from_dynamo(method)
        self._callbacks = _Callbacks(
            _Number(self._number_pass), _Question(_is_programs_thread), _Report(self._report)
        )

    def start(self, events: EventWriter) -> None:
        self._events = events
        self.library.reportRacesTo(ctypes.byref(self._callbacks))

    def _number_pass(self) -> int:
        with without_collection():
            caller = user_stack(sys._current_frames().get(threading.main_thread().ident or 0))
        return self._backward_calls.setdefault(caller, len(self._backward_calls))

    def _report(self, first: Any, second: Any, memory: int) -> None:
        earlier, later = _places(first.contents), _places(second.contents)
        if _is_digest(earlier) or _is_digest(later) or _is_librarys_ddp_start(earlier):
            return
        race = Race(self._read(first.contents), self._read(second.contents), list(Memory)[memory])
        if race.second.stack:  # Or it is pytest, say, printing the tensors of a failed test.
            stop()
            self._events.send(race)

    def _read(self, access: _Access) -> Access:
        stack, _ = split(_places(access))
        if not stack and access.backward_pass >= 0:
            stack = list(self._backward_calls)[access.backward_pass]
        namespace, _, name = access.op.decode().rpartition("::")
        op = plain_name(name) if namespace == "c10d" else _CONVERSION.get(name, name)
        return Access(op, access.writes, list(Runner)[access.runner], stack)


def _places(access: _Access) -> list[Place]:
    frames = reversed(access.frames[: access.frame_count])
    return [(os.fsdecode(frame.file), frame.line, frame.function.decode()) for frame in frames]


def _is_digest(places: list[Place]) -> bool:
    """Our own reads of the parameters are no part of the program."""
    return any(file in (digests.__file__, finite.__file__) for file, _, _ in places)


def _is_librarys_ddp_start(places: list[Place]) -> bool:
    """Frameworks make DDP on a side stream and never wait for it, which no user can mend."""
    constructing = any((file, name) == (DDP_FILE, "__init__") for file, _, name in places)
    callers = [file for file, _, _ in places if not is_machinery(file)]
    return constructing and bool(callers) and is_library(callers[-1])


def _is_programs_thread() -> bool:
    """Ours poll events too, to see how far the device has come."""
    return not threading.current_thread().name.startswith("distrepro")
