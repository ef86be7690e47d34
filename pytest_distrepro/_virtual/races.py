"""Turns what the device's race detector finds into a record. See `races/detector.h`."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from types import FrameType
from typing import Any

import torch.distributed as dist

from .._model import backends
from .._model.channel import EventWriter
from .._model.frames import is_library, is_machinery, package_folder
from .._model.records import Access, AccessRunner, Memory, Race, Stack
from .._record.gpu.settings import group_settings
from .._record.gpu.virtual_cards import KERNELS_VARIABLE
from .._record.operators import plain_name
from .._record.replicas import digests, finite
from .._record.stacks import Place, split, user_stack, without_collection
from .._torch_private import nccl
from .._torch_private.recording import (
    C10D_FILES,
    DDP_FILE,
    FUNCTION_MODE_FILES,
    Function,
    compiled_code_may_wait,
    hide_from_dynamo,
    wrap,
)

# These three are not operators. The device knows them by an operator that they all call.
_CONVERSION = {"resolve_neg": "tolist/numpy/save"}
# These methods of a `Work` make the current stream wait for its call.
_WAITS_FOR_WORK = ("wait", "synchronize", "block_current_stream", "get_future")
_OUR_FOLDER = package_folder("pytest_distrepro")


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
    _fields_ = (
        ("number_pass", _Number),
        ("is_programs_thread", _Question),
        ("is_torchs_own_call_on_nccl2", _Question),
        ("report", _Report),
    )


_LIBRARY_RACE = (
    "distrepro: note: an installed library made DDP on a side stream and did not wait for it, so"
    " the first step may start before DDP has copied rank 0's weights. To rule that out, call"
    " torch.cuda.synchronize() before that step."
)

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
        questions = _is_programs_thread, _is_torchs_own_call_on_nccl2
        for method in (_Watcher._number_pass, *questions, _Watcher._report):
            hide_from_dynamo(method)
        self._callbacks = _Callbacks(
            _Number(self._number_pass), *map(_Question, questions), _Report(self._report)
        )
        for name in _WAITS_FOR_WORK:
            if hasattr(dist.Work, name):
                wrap(dist.Work, name, self._telling_of_waits)
        wrap(dist.Work, "is_completed", self._telling_of_completion)

    def _telling_of_waits(self, wait: Function) -> Function:
        """Wrap a method of `Work`. See Note [nccl2's waits] in `races/detector.h`."""

        def wrapper(work: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if not nccl.is_nccl2_in_use():
                return wait(work, *args, **kwargs)
            has_timeout = bool(args or kwargs)
            blocks_host = has_timeout or group_settings(backends.NCCL2.name).wait_blocks
            if not blocks_host:  # Otherwise its polls are the program's.
                self.library.enterWaitForWork()
            try:
                return wait(work, *args, **kwargs)
            finally:
                self.library.leaveWaitForWork(blocks_host)

        return wrapper

    def _telling_of_completion(self, is_completed: Function) -> Function:
        def wrapper(work: Any) -> Any:
            __tracebackhide__ = True
            answer = is_completed(work)
            if answer and nccl.is_nccl2_in_use():
                self.library.leaveWaitForWork(True)
            return answer

        return wrapper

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
        if _is_librarys_ddp_start(earlier):
            # The user's own code is right, so this is no finding, and the watch goes on.
            if not self._has_reported_library:
                self._has_reported_library = True
                print(_LIBRARY_RACE, file=sys.stderr)
            return
        accesses = self._read(first.contents), self._read(second.contents)
        race = Race(*accesses, list(Memory)[memory])
        if not race.second.stack:
            return  # It is not the program's. pytest, say, is printing a failed test's tensors.
        stop()
        self._events.send(race)

    def _read(self, access: _Access) -> Access:
        stack, _ = split(_places(access))
        if not stack and access.backward_pass >= 0:
            stack = list(self._backward_calls)[access.backward_pass]
        namespace, _, name = access.op.decode().rpartition("::")
        op = plain_name(name) if namespace == "c10d" else _CONVERSION.get(name, name)
        runner = list(AccessRunner)[access.runner]
        if not op and runner is AccessRunner.NCCL_STREAM:
            # nccl2 makes a batch's transfers as the batch closes, outside any operator.
            op = "recv" if access.writes else "send"
        return Access(op, access.writes, runner, stack)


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


def _is_torchs_own_call_on_nccl2() -> bool:
    """Return whether the NCCL call under way is one that torch may wait for from C++.

    Any call is, unless code outside torch has made it through a function of `torch.distributed`.
    """
    if not nccl.is_nccl2_in_use():
        return False
    frame: FrameType | None = sys._getframe()
    is_through_c10d = False
    while frame:
        file = frame.f_code.co_filename
        if file in C10D_FILES:
            is_through_c10d = True
        elif file not in FUNCTION_MODE_FILES and not file.startswith(_OUR_FOLDER):
            is_programs = is_through_c10d and not is_machinery(file)
            return not is_programs or compiled_code_may_wait()
        frame = frame.f_back
    return True


def _is_programs_thread() -> bool:
    """Tell the program's threads from ours, which poll events too and must order nothing."""
    return not threading.current_thread().name.startswith("distrepro")
