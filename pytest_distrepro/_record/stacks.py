"""Reads call stacks, and picks out the user's frames. This module does not import torch."""

from __future__ import annotations

import ast
import gc
import linecache
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import starmap
from pathlib import Path
from types import FrameType

from .._model.frames import is_library, is_machinery
from .._model.records import Frame, Stack

Place = tuple[str, int, str]  # A file, a line and a function.

OWN_FOLDER = str(Path(__file__).parents[1])
_LONGEST_CODE = 64
_CATCHERS = ("raises", "suppress", "assertRaises")  # Context managers, by their names' starts.


def frame_at(file: str, line: int, function: str) -> Frame:
    code = linecache.getline(file, line).strip()
    if len(code) > _LONGEST_CODE:
        code = f"{code[: _LONGEST_CODE - 3]}..."
    return Frame(file, line, function, code)


def split(places: Iterable[Place]) -> tuple[Stack, Stack]:
    """Return the user's frames, and the two innermost library frames below the last of them.

    `places` come outermost first.
    """
    users: list[Place] = []
    inside: list[Place] = []
    for place in places:
        if not is_machinery(place[0]):
            if users and _is_decorator_of(users[-1], place):
                users.pop()
            users.append(place)
            inside.clear()
        elif not place[0].startswith(OWN_FOLDER):
            inside.append(place)
    return tuple(starmap(frame_at, users)), tuple(starmap(frame_at, inside[-2:]))


def _is_decorator_of(outer: Place, inner: Place) -> bool:
    """Return whether `outer` is Hypothesis's wrapper, which takes the test's file and name."""
    is_same_function = outer[0] == inner[0] and outer[2] == inner[2]
    return is_same_function and frame_at(*outer).code.startswith(("@", "def "))


@contextmanager
def without_collection() -> Iterator[None]:
    """Switch off garbage collection, so that other threads' frames can be read safely.

    Python 3.11 may collect garbage while it makes a frame's object. A finalizer then lets that
    frame's thread run on and return, and the process crashes.
    """
    thresholds = gc.get_threshold()
    if thresholds[0] == 0:  # The program has switched it off, or another thread is in here.
        yield
        return
    gc.set_threshold(0)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def other_threads() -> dict[int, FrameType]:
    """Return the innermost frame of each other thread, by the thread's id."""
    with without_collection():
        frames = sys._current_frames()
    del frames[threading.get_ident()]
    return frames


def frames_of(frame: FrameType | None) -> list[FrameType]:
    """Return a frame and all its callers, outermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def places_of(frame: FrameType | None) -> list[Place]:
    return [(f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in frames_of(frame)]


def user_stack(frame: FrameType | None) -> Stack:
    return split(places_of(frame))[0]


def catches_errors(stack: Stack) -> bool:
    """Return whether the user's code is ready for an exception from the innermost call."""
    for frame in stack:
        if is_library(frame.file):
            continue
        if any(frame.line in lines for lines in _guarded_lines(frame.file)):
            return True
    return False


@cache
def _guarded_lines(file: str) -> list[range]:
    """Return the lines of a file that are inside `try`, `pytest.raises` or the like."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # It has been edited since.
        return []
    blocks = []
    for node in ast.walk(tree):
        match node:
            case ast.Try(handlers=[_, *_]):
                blocks.append(node.body)
            case ast.With() if any(map(_is_catcher, node.items)):
                blocks.append(node.body)
    return [range(body[0].lineno, (body[-1].end_lineno or 0) + 1) for body in blocks]


def _is_catcher(item: ast.withitem) -> bool:
    call = item.context_expr
    if not isinstance(call, ast.Call):
        return False
    name = ast.unparse(call.func).rpartition(".")[2]
    return name.startswith(_CATCHERS)
