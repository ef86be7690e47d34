"""The folder on a node's own disk through which its ranks and its watcher talk.

    lifeline        a FIFO that the watcher holds open, so that a rank sees it die
    may-warn        whoever removes this file gives the node's one warning (see `NodeWarning`)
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
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

VARIABLE = "DISTREPRO_SPOOL"
# A test's rank sets this in its place, for the processes that it starts: see `_rank.children`.
BELOW_A_RANK = "DISTREPRO_BELOW_A_RANK"
_STARTUP = Path(__file__).parent / "startup"

LIFELINE = "lifeline"
MAY_WARN = "may-warn"
OWN_FOLDER = "folder"
EVENTS = "events"
COMMANDS = "commands"
FATAL = "fatal"
TERMINATED = "terminated"

# The topics of a member's notes.
RENDEZVOUS = "rendezvous"  # Its first event.
BACKEND = "backend"  # `init_process_group` has returned.
EXIT_CODE = "exit code"  # It is about to call `os._exit`.
INTERRUPTED = "interrupted"  # It is ending because of Ctrl-C.


class Rendezvous(NamedTuple):
    """Where a process meets the rest of its world, which is how worlds are told apart."""

    place: str  # The store's port or file.
    job: str = ""  # What the launcher and the scheduler call the job.
    # Which network namespace of which host the store is in, if that is the process's own.
    network: str = ""
    prefix: str = ""  # Of its keys, since several worlds may share a store.
    addresses: frozenset[str] = frozenset()  # Those known to lead to the store's host.

    def admits(self, other: Rendezvous) -> bool:
        """Return whether two processes may mean one store. What either leaves open agrees."""
        if (self.place, self.prefix, self.job) != (other.place, other.prefix, other.job):
            return False
        if self.network and other.network:
            return self.network == other.network
        if self.addresses and other.addresses:
            return not self.addresses.isdisjoint(other.addresses)
        return True

    def with_member(self, other: Rendezvous) -> Rendezvous:
        """Return what is known of the store once a process that it admits has come."""
        network = self.network or other.network
        return self._replace(network=network, addresses=self.addresses | other.addresses)


def with_startup(python_path: str | None) -> str:
    """Return a value for PYTHONPATH that has our `sitecustomize` first."""
    others = python_path.split(os.pathsep) if python_path else []
    return os.pathsep.join(dict.fromkeys([str(_STARTUP), *others]))


class NodeWarning:
    """The watcher's view of the one warning that a node gives when watching stops.

    A rank earns the right to give it by removing the file `may-warn`. That works
    on a full disk, and succeeds for only one process. A cleaner of TMPDIR may
    remove the file too, and then nobody has warned. So a rank also makes the
    file read-only, which the watcher sees through the descriptor that it holds.
    """

    def __init__(self, spool: Path) -> None:
        self._path = spool / MAY_WARN
        self._file = os.open(self._path, os.O_RDONLY | os.O_CREAT, 0o600)

    @property
    def is_given(self) -> bool:
        return not os.fstat(self._file).st_mode & stat.S_IWUSR

    def give(self, problem: str) -> None:
        """Give the node's warning from the watcher, unless it has been given."""
        if self.is_given:
            return
        with suppress(OSError):
            self._path.unlink()
        with suppress(OSError):
            os.fchmod(self._file, stat.S_IRUSR)
        warn(problem)


def warn_once(spool: Path, problem: str) -> None:
    """Give the node's warning from a rank, unless it has been given."""
    with suppress(OSError):
        (spool / MAY_WARN).chmod(stat.S_IRUSR)
        (spool / MAY_WARN).unlink()
        warn(problem)


def warn(problem: str) -> None:
    line = f"distrepro: warning: {problem}. The job goes on, unwatched.\n"
    with suppress(OSError):
        os.write(2, line.encode(errors="replace"))
