"""Call stacks: which frames are the user's, and what the rest say about a call."""

from __future__ import annotations

import linecache
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Literal

from .._model.frames import is_machinery
from .._model.records import Frame, Stack

Key = tuple[int, ...]  # A code object's id and an instruction, for each frame from the innermost.

_OWN_FOLDER = str(Path(__file__).parents[1])
_LONGEST_CODE = 64


def frame_at(file: str, line: int, function: str) -> Frame:
    code = linecache.getline(file, line).strip()
    short = code if len(code) <= _LONGEST_CODE else f"{code[: _LONGEST_CODE - 3]}..."
    return Frame(file, line, function, short)


def split(places: Iterable[tuple[str, int, str]]) -> tuple[Stack, Stack]:
    """From frames, outermost first: the user's, and the library frames below the last of them."""
    users: list[tuple[str, int, str]] = []
    inside: list[tuple[str, int, str]] = []
    for place in places:
        if not is_machinery(place[0]):
            if users and _is_decorator_of(users[-1], place):
                users.pop()
            users.append(place)
            inside.clear()
        elif not place[0].startswith(_OWN_FOLDER):
            inside.append(place)
    return tuple(frame_at(*at) for at in users), tuple(frame_at(*at) for at in inside[-2:])


def _is_decorator_of(outer: tuple[str, int, str], inner: tuple[str, int, str]) -> bool:
    """Hypothesis's wrapper poses as the test function, on the line of a decorator."""
    return outer[::2] == inner[::2] and frame_at(*outer).code.startswith(("@", "def "))


def frames_of(frame: FrameType | None) -> list[FrameType]:
    """Outermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def places_of(frame: FrameType | None) -> list[tuple[str, int, str]]:
    return [(f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in frames_of(frame)]


def user_stack(frame: FrameType | None) -> Stack:
    return split(places_of(frame))[0]


@dataclass(frozen=True, slots=True, eq=False)
class CallSite:
    key: Key
    codes: tuple[CodeType, ...]  # Kept alive, so that the ids in `key` stay theirs.
    stack: Stack
    in_module: bool
    issuer: Literal["user", "ddp", "torch"]
    api: frozenset[str]  # The `torch.distributed` functions that the call went through.


class CallSites:
    """Describes each distinct stack once, so that a call in a loop costs one short walk."""

    def __init__(self) -> None:
        self.outermost: CodeType | None = None  # The frames above this one are the same all along.
        self._known: dict[Key, CallSite] = {}

    def key(self, frame: FrameType | None) -> Key:
        key: list[int] = []
        outermost = self.outermost
        while frame is not None and (code := frame.f_code) is not outermost:
            key += id(code), frame.f_lasti
            frame = frame.f_back
        return tuple(key)

    def at(self, frame: FrameType | None) -> CallSite:
        key = self.key(frame)
        if (site := self._known.get(key)) is None:
            site = self._known[key] = _describe(key, frame)
        return site


def _describe(key: Key, frame: FrameType | None) -> CallSite:
    from .torch_private import C10D_FILES, DDP_FILE, MODULE_CALL

    codes = tuple(each.f_code for each in frames_of(frame))
    foreign = [code for code in codes if not code.co_filename.startswith(f"{_OWN_FOLDER}/_")]
    api = set()
    while foreign and foreign[-1].co_filename in C10D_FILES:
        api.add(foreign.pop().co_name)
    issuer: Literal["user", "ddp", "torch"] = "torch"
    if foreign and not is_machinery(foreign[-1].co_filename):
        issuer = "user"
    elif foreign and (
        foreign[-1].co_filename == DDP_FILE
        or "/ddp_comm_hooks/" in foreign[-1].co_filename
        or foreign[-1].co_name == "_engine_run_backward"  # Only its reducer calls from C++.
    ):
        issuer = "ddp"
    in_module = any(code is MODULE_CALL for code in codes)
    return CallSite(key, codes, user_stack(frame), in_module, issuer, frozenset(api))
