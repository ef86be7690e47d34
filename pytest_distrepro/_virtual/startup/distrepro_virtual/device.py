"""Python's side of the library in `kernels/`: what this thread skips, and where it allocates."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import torch
import torch.distributed as dist

from . import IS_WEIGHTLESS

MOST_COMPUTED_FLOATS = 1 << 16  # As in `device/weightless.h`.

_OBJECT_COLLECTIVES = (
    "all_gather_object",
    "broadcast_object_list",
    "gather_object",
    "recv_object_list",
    "scatter_object_list",
    "send_object_list",
)

library = ctypes.PyDLL(os.environ["DISTREPRO_VIRTUAL_KERNELS"])
library.allocateScratchOnThisThread.restype = ctypes.c_bool


class Skip(IntEnum):
    """What a thread of a weightless process skips."""

    LARGE = 0
    NOTHING = 1
    EVERYTHING = 2


def is_large(value: object) -> bool:
    """Return whether this is a tensor that a weightless process does not compute."""
    if not IS_WEIGHTLESS or not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    holds_floats = value.dtype.is_floating_point or value.dtype.is_complex
    return holds_floats and value.numel() > MOST_COMPUTED_FLOATS


@contextmanager
def skipping(skip: Skip) -> Iterator[None]:
    before = library.skipOnThisThreadFromNow(int(skip))
    try:
        yield
    finally:
        library.skipOnThisThreadFromNow(before)


@contextmanager
def allocating_scratch() -> Iterator[None]:
    """Give this thread's new tensors memory that does not count as the card's."""
    before = library.allocateScratchOnThisThread(True)
    try:
        yield
    finally:
        library.allocateScratchOnThisThread(before)


def compute_pickled_objects() -> None:
    """Make the collectives of Python objects carry all their bytes, however many those are."""
    for name in _OBJECT_COLLECTIVES:
        computing = skipping(Skip.NOTHING)(getattr(dist, name))
        setattr(dist, name, computing)
        setattr(dist.distributed_c10d, name, computing)
