"""The watcher's end of a node's spool, which `_attach.spool` describes.

It passes the ranks' events on as bytes, and does not read them. All that it works out itself is
when a process has begun or ended, and how it ended.
"""

from __future__ import annotations

import errno
import os
import pickle
import re
import select
import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from .._attach import spool
from .._attach.tape import SegmentReader
from .._model.channel import StateRequest
from .._supervise.clock import Clock
from .messages import STOPPED_RECORDING, UNEXPLAINED, Gone, NodeMessage, Output

# As faulthandler names them.
_FATAL_SIGNALS = {
    b"Aborted": signal.SIGABRT,
    b"Bus error": signal.SIGBUS,
    b"Floating point exception": signal.SIGFPE,
    b"Floating-point exception": signal.SIGFPE,
    b"Illegal instruction": signal.SIGILL,
    b"Segmentation fault": signal.SIGSEGV,
}
_FATAL = re.compile(b"Fatal Python error: (%s)" % b"|".join(_FATAL_SIGNALS))
_INSPECTION_GAP = 1.0  # Seconds between checks that nobody has removed files from the spool.


class _SpooledProcess:
    """One process's folder in the spool, and how far its files have been read."""

    def __init__(self, number: int, folder: Path) -> None:
        self.number = number
        self.folder = folder
        self.pid = int(folder.name.partition("-")[2])
        self.events = SegmentReader(folder / spool.EVENTS)
        self.was_asked_for_stacks = False
        self._faults_read = 0
        self.commands: int | None = None  # None if it had ended before it was noticed.
        try:
            self.commands = os.open(folder / spool.COMMANDS, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno not in (errno.ENXIO, errno.ENOENT):
                raise

    def new_output(self) -> Iterator[NodeMessage]:
        while data := self.events.read():
            yield Output(self.number, "events", data)
        self.events.trim()
        if self.was_asked_for_stacks:
            yield from self._faults(self._file(spool.FATAL))

    def final_output(self) -> Iterator[NodeMessage]:
        """Yield the stacks that a process has left, and then what shows of how it ended."""
        fatal = self._file(spool.FATAL)
        terminated = self._file(spool.TERMINATED)
        yield from self._faults(fatal + terminated)
        code = UNEXPLAINED
        if not (self.folder / spool.COMMANDS).exists():
            code = STOPPED_RECORDING
        elif terminated:
            code = -signal.SIGTERM
        elif found := _FATAL.search(fatal):
            code = -_FATAL_SIGNALS[found[1]]
        yield Gone(self.number, int(code))

    def _faults(self, text: bytes) -> Iterator[NodeMessage]:
        """Yield the part of faulthandler's text that has not been passed on yet."""
        if new := text[self._faults_read :]:
            self._faults_read = len(text)
            yield Output(self.number, "faults", new)

    def _file(self, name: str) -> bytes:
        with suppress(FileNotFoundError):
            return (self.folder / name).read_bytes()
        return b""

    def lacks_files(self) -> bool:
        return self.events.is_removed() or not (self.folder / spool.COMMANDS).exists()

    def remove(self) -> None:
        if self.commands is not None:
            os.close(self.commands)
        shutil.rmtree(self.folder, ignore_errors=True)


class SpoolRelay:
    """Makes a node's spool, and turns what appears there into messages for the coordinator."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._inspected_at = clock.now()
        self.spool = Path(tempfile.mkdtemp(prefix="distrepro-spool-"))
        self.has_heard = False  # Some process has turned up.
        self._processes: dict[int, _SpooledProcess] = {}  # The oldest first.
        self._numbers = count()
        self.warning = spool.NodeWarning(self.spool)
        os.mkfifo(self.spool / spool.LIFELINE, 0o600)
        self._lifeline: int | None = os.open(self.spool / spool.LIFELINE, os.O_RDWR)

    def collect(self) -> Iterator[NodeMessage]:
        """Yield what the processes have written since the last call, and then which have ended.

        An end is reported only after every process that began before it. Otherwise the rest of a
        short-lived world would be taken for a restart.
        """
        if self._clock.now() - self._inspected_at >= _INSPECTION_GAP:
            self._inspect()
        self._find_new_processes()
        if ended := self._ended():
            self._find_new_processes()  # Those that began a moment before one of these ends.
        for process in self._processes.values():
            yield from process.new_output()
        for process in ended:
            yield from process.final_output()
            self._processes.pop(process.number).remove()

    def _inspect(self) -> None:
        """Raise an OSError if files are missing from the spool.

        A cleaner of TMPDIR may remove them. Ranks would then seem to stall, or go unnoticed.
        """
        self._inspected_at = self._clock.now()
        lacks_lifeline = not (self.spool / spool.LIFELINE).exists()
        # A rank that gives up removes some of the others itself, once it has given the warning.
        if lacks_lifeline or (self._lacks_other_files() and not self.warning.is_given):
            raise OSError(f"something has removed files from {self.spool}")

    def _lacks_other_files(self) -> bool:
        if not (self.spool / spool.MAY_WARN).exists():
            return True
        return any(process.lacks_files() for process in self._processes.values())

    def _find_new_processes(self) -> None:
        known = {process.folder.name for process in self._processes.values()}
        for name in sorted(set(os.listdir(self.spool)) - known):  # noqa: PTH208
            if (self.spool / name / spool.COMMANDS).exists():
                process = _SpooledProcess(next(self._numbers), self.spool / name)
                self._processes[process.number] = process
                self.has_heard = True

    def _ended(self) -> list[_SpooledProcess]:
        """Return the processes that no longer hold their FIFO open, which puts it in error."""
        pipes = select.poll()
        for process in self._processes.values():
            if process.commands is not None:
                pipes.register(process.commands, 0)
        broken = {None, *dict(pipes.poll(0))}
        return [process for process in self._processes.values() if process.commands in broken]

    def is_alive(self, process: int) -> bool:
        return process in self._processes

    def ask_for_state(self, process: int, request: StateRequest) -> None:
        if (found := self._processes.get(process)) and found.commands is not None:
            with suppress(BlockingIOError, BrokenPipeError):
                os.write(found.commands, pickle.dumps(request))

    def expect_stacks(self, process: int) -> int | None:
        """Start to pass on a process's stack dumps. Return its id, or None if it has ended."""
        found = self._processes.get(process)
        if found is None:
            return None
        found.was_asked_for_stacks = True
        return found.pid

    def close(self) -> None:
        """Remove the spool. Ranks that are still there stop recording, and say nothing."""
        shutil.rmtree(self.spool, ignore_errors=True)
        lifeline, self._lifeline = self._lifeline, None
        if lifeline is not None:
            os.close(lifeline)
