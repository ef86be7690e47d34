"""The folder on a node's own disk through which its ranks and its watcher talk.

    lifeline        a FIFO that the watcher holds open, so that a rank sees it die
    may-warn        whoever removes this file gives the node's one warning
    folder/         what would go to --dir, if that is not given
    STAMP-PID/      one process in one world
        events.N    a tape of the events in `_model.channel`
        commands    a FIFO that the process holds open, so that the watcher sees it die
        fatal       faulthandler's stacks, on request or at a fatal signal
        terminated  faulthandler's stacks at a SIGTERM

Ranks never touch the folder that the nodes share, so a slow file server cannot slow them.
"""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

VARIABLE = "DISTREPRO_SPOOL"
BELOW_A_RANK = "DISTREPRO_BELOW_A_RANK"  # In its place, under pytest: see `_rank.children`.
_STARTUP = Path(__file__).parent / "startup"
LIFELINE, MAY_WARN, OWN_FOLDER = "lifeline", "may-warn", "folder"
EVENTS, COMMANDS, FATAL, TERMINATED = "events", "commands", "fatal", "terminated"

# The topics of a member's notes.
RENDEZVOUS = "rendezvous"  # Its first event.
BACKEND = "backend"
EXIT_CODE = "exit code"  # It is about to call `os._exit`.
INTERRUPTED = "interrupted"  # By Ctrl-C, or because it stops recording.


class Rendezvous(NamedTuple):
    """Where a process meets the rest of its world, which is how worlds are told apart."""

    place: str  # The store's port or file. Not its host, which each node may spell its own way.
    job: str = ""  # What the launcher and the scheduler call the job.
    network: str = ""  # Which loopback interface, if the store is on one.

    def admits(self, other: Rendezvous) -> bool:
        if self.network and other.network and self.network != other.network:
            return False
        return (self.place, self.job) == (other.place, other.job)


def with_startup(python_path: str | None) -> str:
    others = python_path.split(os.pathsep) if python_path else []
    return os.pathsep.join(dict.fromkeys([str(_STARTUP), *others]))


def warn_once(spool: Path, problem: str) -> None:
    """Removing a file works on a full disk, and succeeds for only one of the node's processes."""
    with suppress(OSError):
        (spool / MAY_WARN).unlink()
        warn(problem)


def warn(problem: str) -> None:
    line = f"distrepro: warning: {problem}. The job goes on, unwatched.\n"
    with suppress(OSError):
        os.write(2, line.encode(errors="replace"))
