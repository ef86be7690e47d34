"""Works out from the frames above a collective who issued it, and from which line."""

from __future__ import annotations

from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Literal

from .._model.frames import is_machinery
from .._model.records import Stack
from .._torch_private.recording import (
    C10D_FILES,
    DDP_FILE,
    FUNCTION_MODE_FILES,
    MODULE_CALL,
    RUN_BACKWARD,
)
from .stacks import OWN_FOLDER, frames_of, user_stack

Key = tuple[int, ...]  # A code object's id and an instruction, for each frame from the innermost.
Issuer = Literal["user", "ddp", "torch"]


@dataclass(frozen=True, slots=True, eq=False)
class CallSite:
    """One distinct stack. There is one object for each, so it is compared by identity."""

    key: Key
    codes: tuple[CodeType, ...]  # Kept alive, so that the ids in `key` stay theirs.
    stack: Stack  # Only the user's frames.
    in_module: bool  # It is inside the call of an `nn.Module`.
    issuer: Issuer
    api: frozenset[str]  # The `torch.distributed` functions that the call went through.


class CallSites:
    """Describes each distinct stack once, so that a call in a loop costs one short walk."""

    def __init__(self) -> None:
        self.outermost: CodeType | None = None  # The frames above this one are the same all along.
        self._known: dict[Key, CallSite] = {}

    def key(self, frame: FrameType | None) -> Key:
        """Return what tells this frame's stack from all others."""
        key: list[int] = []
        outermost = self.outermost
        while frame is not None and (code := frame.f_code) is not outermost:
            key += id(code), frame.f_lasti
            frame = frame.f_back
        return tuple(key)

    def at(self, frame: FrameType | None) -> CallSite:
        key = self.key(frame)
        site = self._known.get(key)
        if site is None:
            site = self._known[key] = _describe(key, frame)
        return site


def runs_backward(frame: FrameType | None) -> bool:
    """Return whether a thread with this innermost frame is in the autograd engine."""
    return frame is not None and frame.f_code.co_name == RUN_BACKWARD


def _describe(key: Key, frame: FrameType | None) -> CallSite:
    codes = tuple(each.f_code for each in frames_of(frame))
    passed_through = (f"{OWN_FOLDER}/_", *FUNCTION_MODE_FILES)
    callers = [code for code in codes if not code.co_filename.startswith(passed_through)]
    api = set()
    while callers and callers[-1].co_filename in C10D_FILES:
        api.add(callers.pop().co_name)
    in_module = any(code is MODULE_CALL for code in codes)
    return CallSite(key, codes, user_stack(frame), in_module, _issuer(callers), frozenset(api))


def _issuer(callers: list[CodeType]) -> Issuer:
    """Return whose code made a call, given the functions above `torch.distributed`'s own."""
    if not callers:
        return "torch"
    file, function = callers[-1].co_filename, callers[-1].co_name
    if not is_machinery(file):
        return "user"
    # In a backward pass, only DDP's reducer calls from C++.
    if file == DDP_FILE or "/ddp_comm_hooks/" in file or function == RUN_BACKWARD:
        return "ddp"
    return "torch"
