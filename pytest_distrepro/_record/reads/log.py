"""The log of one rank's reads, which also knows the changes that the rank is to carry out."""

from __future__ import annotations

import linecache
import os
import re
import sys
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, reduce
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ..._model.frames import is_library, is_machinery
from ..._model.reads import (
    MOST_COMPARED,
    Answer,
    Applied,
    Change,
    Line,
    Mark,
    Point,
    Read,
    ReadKind,
    ReadLogPart,
    Source,
    Step,
)
from ..._model.records import Stack
from ..._torch_private.recording import in_backward_task
from ..sites import CallSite, CallSites
from ..stacks import OWN_FOLDER, frames_of, other_threads

_MOST_STEPS = 1_000_000  # After this many, lines are no longer logged.
_COMPARED = re.compile(r"(?:[=!]=| in) ([\w.]+)(?![\w.(])")
# These parts of torch read values in order to pickle, print, check or shuffle them. That decides
# nothing for the program, and changing the answer would break what torch itself relies on.
_INTERNAL_FILES = (
    *("/torch/distributed/distributed_c10d.py", "/torch/distributed/checkpoint/"),
    *("/torch/distributed/pipelining/", "/torch/distributions/distribution.py"),
    *("/torch/utils/data/", "/torch/_tensor_str.py", "/torch/serialization.py"),
)


class Caller(NamedTuple):
    """A call stack, as far as the log cares."""

    identity: int  # It is the same on all ranks and in all runs.
    stack: Stack
    is_internal: bool  # One of `_INTERNAL_FILES` makes the call, or a library is being imported.


class ReadLog:
    """Collects a rank's steps, and sends them in parts.

    A part is sent before each collective, because a rank that hangs can send nothing later.
    """

    def __init__(
        self, sites: CallSites, changes: Sequence[Change], send: Callable[[ReadLogPart], None]
    ) -> None:
        self.is_on = True
        self.calls = 0  # How many collectives and transfers the rank has issued.
        self._sites = sites
        self._changes = {change.site: change for change in changes}
        self._send = send
        self._callers: dict[CallSite, Caller] = {}
        self._visits: Counter[int] = Counter()
        self._applied: set[Change] = set()
        self._steps: list[Step] = []
        self._origins: dict[Point, int] = {}
        self._sent = 0
        self._sending = threading.RLock()
        os.register_at_fork(after_in_child=self._stop)  # A loader's worker is not the rank.

    def _stop(self) -> None:
        self.is_on = False
        sys.settrace(None)

    def close(self) -> None:
        if self.is_on:
            self._stop()
            self._flush()

    def note_call(self) -> None:
        self.calls += 1
        self._steps.append(Mark.CALL)
        self._flush()

    def _flush(self) -> None:
        with self._sending:
            part = ReadLogPart(self._steps, self._origins)
            self._steps, self._origins = [], {}
            self._sent += len(part.steps)
            self._send(part)

    def caller(self) -> Caller:
        """Describe this thread's stack. On a GPU's backward thread, the main thread's stands in."""
        caller = self._caller_at(sys._getframe(1))
        if not caller.stack and in_backward_task() != -1:
            main = other_threads().get(threading.main_thread().ident or 0)
            return self._caller_at(main)
        return caller

    def _caller_at(self, frame: FrameType | None) -> Caller:
        site = self._sites.at(frame)
        if site not in self._callers:
            self._callers[site] = _describe(frames_of(frame), site.stack)
        return self._callers[site]

    def visit(self, caller: Caller, label: str) -> Point:
        """Count a visit to a site. The `label` tells apart the things that one line does."""
        site = hash((caller.identity, stable_hash(label)))
        self._visits[site] += 1
        return Point(site, self._visits[site])

    def change_at(self, point: Point) -> Change | None:
        change = self._changes.get(point.site)
        return change if change and point.visit in change.visits else None

    def note_applied(self, change: Change, value: float | None = None) -> None:
        if change not in self._applied:
            self._applied.add(change)
            self._steps.append(Applied(change, value))
            self._flush()  # The rank may fail at once.

    def note_origin(self, point: Point, origin: int) -> None:
        if point.visit <= MOST_COMPARED:
            self._origins[point] = origin

    def note_read(self, read: Read) -> None:
        """Log a read. One that cannot be changed is logged only once, for the count."""
        if read.stack and (read.sources or read.point.visit == 1):
            self._steps.append(read)

    def ask(
        self,
        kind: ReadKind,
        answers: tuple[Answer, ...],
        name: str = "",
        origin: int | None = None,
        caller: Caller | None = None,
    ) -> Answer | None:
        """Log a read that is its own source. Return the answer to give instead, if there is one."""
        caller = caller or self.caller()
        if caller.is_internal:
            return None
        point = self.visit(caller, kind)
        if origin is not None:
            self.note_origin(point, origin)
        # An error could be raised at nearly every operator, and is only ever tried the first time.
        if point.visit == 1 or kind not in (ReadKind.ALLOCATION, ReadKind.IO):
            source = Source(point, caller.stack, answers)
            self.note_read(Read(kind, point, caller.stack, (source,), origin, name))
        change = self.change_at(point)
        if change is None:
            return None
        self.note_applied(change)
        assert isinstance(change.answer, Answer)
        return change.answer

    def trace_lines(self) -> None:
        """Log each line of the user's own code that this thread runs from now on."""

        def on_call(frame: FrameType, _event: str, _argument: object) -> Any:
            if self._sent > _MOST_STEPS or not _is_own(frame.f_code.co_filename):
                return None
            self._steps.append(Mark.ENTER)
            return within_call

        def within_call(frame: FrameType, event: str, _argument: object) -> Any:
            if event == "return":
                self._steps.append(Mark.LEAVE)
            elif event == "line" and self._sent + len(self._steps) <= _MOST_STEPS:
                self._steps.append(_line(frame.f_code, frame.f_lineno))
            return within_call

        sys.settrace(on_call)


def numbers_compared_by(frame: FrameType | None) -> list[int]:
    """Return the whole numbers that the program tests for, on its current line and the next few.

    Python makes such a comparison, as of a token with `self.eos`, where no operator shows it.
    """
    while frame and is_machinery(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return []
    lines = linecache.getlines(frame.f_code.co_filename)[frame.f_lineno - 1 : frame.f_lineno + 2]
    numbers = []
    for text in _COMPARED.findall("".join(lines)):
        name, *attributes = text.split(".")
        value: Any = int(name) if name.isdecimal() else (frame.f_globals | frame.f_locals).get(name)
        with suppress(Exception):  # A property may raise anything.
            value = reduce(getattr, attributes, value)
            if type(value) in (list, tuple, set, frozenset):
                value = min(value)
            if type(value) is int:
                numbers.append(value)
    return numbers


@cache
def stable_hash(text: str) -> int:
    """Hash a string alike in every process. Python's own `hash` does so only for numbers."""
    return zlib.crc32(text.encode(errors="replace"))


@cache
def _is_own(file: str) -> bool:
    return not is_library(file) and not is_machinery(file)


@cache
def _line(code: CodeType, number: int) -> Line:
    return Line(code.co_filename, number, code.co_name)


def _describe(frames: list[FrameType], stack: Stack) -> Caller:
    """Describe a stack from the program's outermost frame inward."""
    identity, is_internal, has_begun = 0, False, False
    for frame in frames:
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        if not is_machinery(file):
            is_import = has_begun and function == "<module>" and is_library(file)
            if is_import:
                return Caller(0, (), is_internal=True)
            has_begun, is_internal = True, False
        elif function == "__format__" or any(part in file for part in _INTERNAL_FILES):
            is_internal = True
        if has_begun and not file.startswith(f"{OWN_FOLDER}/_"):
            identity = hash((identity, stable_hash(file), frame.f_lineno or 0, frame.f_lasti))
    return Caller(identity, stack, is_internal)
