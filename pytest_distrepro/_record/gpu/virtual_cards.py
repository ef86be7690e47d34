"""The two things that the recorder asks of virtual GPUs. Otherwise it treats them as real ones."""

from __future__ import annotations

import ctypes
import os
from functools import cache

KERNELS_VARIABLE = "DISTREPRO_VIRTUAL_KERNELS"
WEIGHTLESS_VARIABLE = "DISTREPRO_VIRTUAL_WEIGHTLESS"


def are_weightless() -> bool:
    """Return whether large tensors have no values in this process, so that none can be compared."""
    return os.environ.get(WEIGHTLESS_VARIABLE) == "1"


def peak_bytes() -> int | None:
    """Return the most that this process has had allocated on one card, if its cards are virtual.

    It takes no lock, so it answers while another thread waits for the device inside the allocator.
    """
    library = _library()
    return int(library.peakAllocatedBytes()) if library else None


def forget_peak() -> None:
    if library := _library():
        library.forgetPeak()


@cache
def _library() -> ctypes.CDLL | None:
    if KERNELS_VARIABLE not in os.environ:
        return None
    library = ctypes.CDLL(os.environ[KERNELS_VARIABLE])
    library.peakAllocatedBytes.restype = ctypes.c_int64
    return library
