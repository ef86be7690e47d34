"""Builds, loads and reads `cuda_log.c`, which logs how torch orders its streams and waits for them.

A launcher or a watcher builds the library before it starts the ranks, so that no rank ever runs a
compiler. This module does not import torch.
"""

from __future__ import annotations

import ctypes
import os
import shlex
import struct
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

_SOURCE = Path(__file__).with_suffix(".c")
_LIBRARY = "cuda_log.so"
_PROBLEM = "cuda_log.problem"  # Says why there is no library.
_FLAGS = ("-O1", "-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic")
_LONGEST_BUILD = 60  # Seconds. It takes a fraction of one.
_ENTRY = struct.Struct("7Q")
_ANSWERS = ctypes.c_uint64 * 4
_NANOSECOND = 1e-9
_ENTRIES_AT_ONCE = 512  # The program's threads cannot append while entries are being copied.


class CudaStep(IntEnum):
    """What a thread did."""

    RECORD = 0  # It recorded an event on a stream.
    WAIT = 1  # It made a stream wait for an event.
    # It entered a call that waits for the GPU.
    STREAM_SYNC = 2
    EVENT_SYNC = 3
    DEVICE_SYNC = 4
    # It entered a call that CUDA may hold up until the GPU has caught up.
    UPLOAD = 5
    FREE = 6
    # It left one of those five.
    RETURNED = 7
    FAILED = 8
    # The recorder's own marks, around a call that hands records to NCCL.
    ISSUING = 9
    ISSUED = 10
    REFUSED = 11
    # Not a thread's doing: the entries before this one were overwritten before they were read.
    LOST = 12


class CudaEntry(NamedTuple):
    """One entry of the ring buffer, with the fields of `struct entry` in the C file."""

    step: int
    thread: int = 0  # As `threading.get_ident` gives it.
    native_id: int = 0  # Only where a thread enters a call that waits.
    card: int = 0
    stream: int = 0  # In a mark, its first number.
    event: int = 0  # In a mark, its second number.
    nanoseconds: int = 0

    @property
    def time(self) -> float:
        """When it was appended, on the clock of `time.monotonic`."""
        return self.nanoseconds * _NANOSECOND


class Recording(NamedTuple):
    """One use of an event, from when it is recorded until it is recorded again."""

    event: int
    time: float


class PollAnswers(NamedTuple):
    """What CUDA has told torch of a recording, if anything."""

    ready_by: float | None = None  # When it was first found ready.
    unready_at: float | None = None  # When it was last found not to be.


class UnavailableError(Exception):
    """The log cannot be kept in this process. The message says why."""


def build(folder: Path) -> None:
    """Put the library into `folder`, or else a note of why it cannot be built."""
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    command = [*compiler, *_FLAGS, "-o", str(folder / _LIBRARY), str(_SOURCE), "-ldl"]
    try:
        subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=_LONGEST_BUILD,
        )
    except FileNotFoundError:
        problem = f"there is no C compiler `{compiler[0]}`"
    except (OSError, subprocess.SubprocessError):
        problem = f"`{compiler[0]}` cannot compile {_SOURCE}"
    else:
        return
    with suppress(OSError):  # A full disk is reported by whoever needs the folder next.
        (folder / _PROBLEM).write_text(problem)


def remove(folder: Path) -> None:
    """Remove what `build` has put into `folder`."""
    for name in (_LIBRARY, _PROBLEM):
        (folder / name).unlink(missing_ok=True)


class CudaLog:
    """The log of this process. Once it is started, it goes on until the process ends."""

    def __init__(self, library: ctypes.PyDLL) -> None:
        self.mark = library.mark
        self.mark.argtypes = ctypes.c_uint, ctypes.c_uint, ctypes.c_uint64
        self.mark.restype = None
        self._copy_entries = library.copy_entries
        self._copy_answers = library.copy_answers
        self._copy_answers.argtypes = ctypes.c_uint64, _ANSWERS
        self._copy_answers.restype = None
        self._next = 0

    def answers(self, recording: Recording) -> PollAnswers:
        """Return what torch's polls have found out about a recording. This does not ask CUDA."""
        row = _ANSWERS()
        self._copy_answers(recording.event, row)
        event, *times = row
        recorded_at, ready_by, unready_at = (each * _NANOSECOND for each in times)
        if event != recording.event:  # The table was full, and has dropped this event.
            return PollAnswers()
        if recorded_at != recording.time:  # torch reuses an event once its call is over.
            return PollAnswers(ready_by=recorded_at)
        return PollAnswers(ready_by or None, unready_at or None)

    def read(self) -> Iterator[CudaEntry]:
        """Yield the entries that have been appended since the last read, oldest first."""
        copies = ctypes.create_string_buffer(_ENTRIES_AT_ONCE * _ENTRY.size)
        count = _ENTRIES_AT_ONCE
        while count == _ENTRIES_AT_ONCE:
            first = ctypes.c_uint64(self._next)
            count = self._copy_entries(ctypes.byref(first), copies, _ENTRIES_AT_ONCE)
            if first.value != self._next:
                yield CudaEntry(CudaStep.LOST)
            self._next = first.value + count
            yield from map(CudaEntry._make, _ENTRY.iter_unpack(copies.raw[: count * _ENTRY.size]))


_log: CudaLog | None = None


def start(folder: Path) -> CudaLog:
    """Return this process's log, and start it from the library in `folder` if there is none yet."""
    global _log
    if _log is None:
        _log = _load(folder)
    return _log


def _load(folder: Path) -> CudaLog:
    """Load the library, and redirect torch's CUDA calls through it."""
    try:
        if (folder / _PROBLEM).exists():
            raise UnavailableError((folder / _PROBLEM).read_text())
        # Temporary folders are often mounted `noexec`, so the library is loaded from memory. The
        # descriptor stays open, or the loader would take the next file of that name for this one.
        descriptor = os.memfd_create(_LIBRARY)
        os.write(descriptor, (folder / _LIBRARY).read_bytes())
        library = ctypes.PyDLL(f"/proc/self/fd/{descriptor}")
    except OSError as error:
        raise UnavailableError(f"{_LIBRARY} cannot be loaded ({error})") from None
    # Listing the libraries takes the loader's lock, whose holder may be waiting for the GIL.
    follow = ctypes.CFUNCTYPE(ctypes.c_char_p)(("follow", library))
    if missing := follow():
        raise UnavailableError(f"this build of torch does not import {missing.decode()}")
    return CudaLog(library)
