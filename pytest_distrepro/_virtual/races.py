"""Turns what the device's race detector finds into a record. See `races/detector.h`."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from typing import Any

from .._model.channel import EventWriter
from .._model.frames import is_library, is_machinery
from .._model.records import Access, AccessRunner, Memory, Race, Stack
from .._record.gpu.virtual_cards import KERNELS_VARIABLE
from .._record.operators import plain_name
from .._record.replicas import digests, finite
from .._record.stacks import Place, split, user_stack, without_collection
from .._torch_private.recording import DDP_FILE, hide_from_dynamo

# These three are not operators. The device knows them by an operator that they all call.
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


# It is never dropped, because a thread may still be in one of its callbacks when a watch ends.
_watcher: _Watcher | None = None


def watch(events: EventWriter) -> None:
    """Record this process's first race. Later ones mostly follow from it."""
    global _watcher
    _watcher = _watcher or _Watcher()
    _watcher.start(events)


def stop() -> None:
    """End the watch. Call this before Python ends, or the device may call into what is left."""
    if _watcher:
        _watcher.library.reportRacesTo(None)


class _Watcher:
    """Answers the race detector's questions, and turns its reports into events."""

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
        self._has_reported_library = False
        self.library.reportRacesTo(ctypes.byref(self._callbacks))

    def _number_pass(self) -> int:
        """Return a number for the line that started the backward pass which is under way."""
        with without_collection():
            caller = user_stack(sys._current_frames().get(threading.main_thread().ident or 0))
        return self._backward_calls.setdefault(caller, len(self._backward_calls))

    def _report(self, first: Any, second: Any, memory: int) -> None:
        earlier, later = _places(first.contents), _places(second.contents)
        if _is_digest(earlier) or _is_digest(later):
            return
        in_library = _is_librarys_ddp_start(earlier)
        if in_library and self._has_reported_library:
            return
        accesses = self._read(first.contents), self._read(second.contents)
        race = Race(*accesses, list(Memory)[memory], in_library)
        if not race.second.stack:
            return  # It is not the program's. pytest, say, is printing a failed test's tensors.
        if in_library:
            self._has_reported_library = True  # The watch goes on, for a race of the user's own.
        else:
            stop()
        self._events.send(race)

    def _read(self, access: _Access) -> Access:
        stack, _ = split(_places(access))
        if not stack and access.backward_pass >= 0:
            stack = list(self._backward_calls)[access.backward_pass]
        namespace, _, name = access.op.decode().rpartition("::")
        op = plain_name(name) if namespace == "c10d" else _CONVERSION.get(name, name)
        return Access(op, access.writes, list(AccessRunner)[access.runner], stack)


def _places(access: _Access) -> list[Place]:
    frames = reversed(access.frames[: access.frame_count])
    return [(os.fsdecode(frame.file), frame.line, frame.function.decode()) for frame in frames]


def _is_digest(places: list[Place]) -> bool:
    """Return whether this is the recorder's own read of the parameters."""
    return any(file in (digests.__file__, finite.__file__) for file, _, _ in places)


def _is_librarys_ddp_start(places: list[Place]) -> bool:
    """Return whether this is in DDP's constructor, called by code that the user cannot edit."""
    constructing = any((file, name) == (DDP_FILE, "__init__") for file, _, name in places)
    callers = [file for file, _, _ in places if not is_machinery(file)]
    return constructing and bool(callers) and is_library(callers[-1])


def _is_programs_thread() -> bool:
    """Tell the program's threads from ours, which poll events too and must order nothing."""
    return not threading.current_thread().name.startswith("distrepro")
