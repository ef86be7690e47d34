"""Gets the stacks of a process whose monitor cannot answer, because another thread keeps the GIL.

faulthandler writes them from a signal handler, which needs no GIL. A signal that is sent to a
process may strike any of its threads, and cuts short a `poll` or a `sleep` in that thread. So the
signal is sent to the monitor's thread alone. That takes Linux; elsewhere there are no such stacks.
"""

from __future__ import annotations

import ctypes
import faulthandler
import signal
from contextlib import suppress
from pathlib import Path

_SIGNAL = signal.SIGURG  # It is ignored by default, so it ends no process that lacks the handler.
_OFFERING, _NOT_OFFERING = "distrepro dumps", "distrepro"  # The names of the monitor's thread.


def write_to(descriptor: int) -> None:
    """Install the handler, unless the program has a use for the signal."""
    if signal.getsignal(_SIGNAL) == signal.SIG_DFL:
        faulthandler.register(_SIGNAL, descriptor)


def offer() -> None:
    """Name the calling thread as the one to signal, unless the program has taken the signal."""
    is_free = signal.getsignal(_SIGNAL) == signal.SIG_DFL
    with suppress(OSError):
        Path("/proc/thread-self/comm").write_text(_OFFERING if is_free else _NOT_OFFERING)


def request(pid: int) -> None:
    """Have another process write its stacks, if it offers to."""
    with suppress(OSError):  # The process, or one of its threads, has just ended.
        for name in Path(f"/proc/{pid}/task").glob("*/comm"):
            if name.read_bytes().strip() == _OFFERING.encode():
                ctypes.CDLL(None).tgkill(pid, int(name.parent.name), _SIGNAL)
                return
