"""Call stacks: which frames are the user's. Needs no torch."""

from __future__ import annotations

import ast
import gc
import linecache
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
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
    """From frames, outermost first: the user's, and the library frames below the last of them."""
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
    return tuple(frame_at(*at) for at in users), tuple(frame_at(*at) for at in inside[-2:])


def _is_decorator_of(outer: Place, inner: Place) -> bool:
    """Hypothesis's wrapper poses as the test function, on the line of a decorator."""
    return outer[::2] == inner[::2] and frame_at(*outer).code.startswith(("@", "def "))


@contextmanager
def without_collection() -> Iterator[None]:
    """For reading other threads' frames.

    Python 3.11 may collect garbage while it makes a frame's object. A finalizer then lets that
    frame's thread run on and return, and the process crashes.
    """
    thresholds = gc.get_threshold()
    if thresholds[0] == 0:  # The program's choice, or another thread is in here.
        yield
        return
    gc.set_threshold(0)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def other_threads() -> dict[int, FrameType]:
    """The innermost frame of each, by its id."""
    with without_collection():
        frames = sys._current_frames()
    del frames[threading.get_ident()]
    return frames


def frames_of(frame: FrameType | None) -> list[FrameType]:
    """Outermost first."""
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
    """Whether the user's code is ready for an exception from the innermost call."""
    own = (frame for frame in stack if not is_library(frame.file))
    return any(frame.line in lines for frame in own for lines in _guarded_lines(frame.file))


@cache
def _guarded_lines(file: str) -> list[range]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # It has been edited since.
        return []
    blocks = [node.body for node in ast.walk(tree) if isinstance(node, ast.Try) and node.handlers]
    for node in ast.walk(tree):
        if isinstance(node, ast.With) and any(map(_is_catcher, node.items)):
            blocks.append(node.body)
    return [range(body[0].lineno, (body[-1].end_lineno or 0) + 1) for body in blocks]


def _is_catcher(item: ast.withitem) -> bool:
    call = item.context_expr
    name = ast.unparse(call.func).rpartition(".")[2] if isinstance(call, ast.Call) else ""
    return name.startswith(_CATCHERS)
