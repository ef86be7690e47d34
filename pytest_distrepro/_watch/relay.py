"""The watcher's end of a node's spool: it carries bytes, and understands none of them."""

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
from .._model.channel import Look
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
_INSPECTION = 1.0  # Seconds between checks that nobody has removed files from the spool.


class _Process:
    def __init__(self, number: int, folder: Path) -> None:
        self.number, self.folder = number, folder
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

    def news(self) -> Iterator[NodeMessage]:
        while data := self.events.read():
            yield Output(self.number, "events", data)
        self.events.trim()
        if self.was_asked_for_stacks:
            yield from self._faults(self._file(spool.FATAL))

    def final_output(self) -> Iterator[NodeMessage]:
        fatal, terminated = self._file(spool.FATAL), self._file(spool.TERMINATED)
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
        if new := text[self._faults_read :]:
            self._faults_read = len(text)
            yield Output(self.number, "faults", new)

    def _file(self, name: str) -> bytes:
        with suppress(FileNotFoundError):
            return (self.folder / name).read_bytes()
        return b""

    def lacks_files(self) -> bool:
        return self.events.is_removed() or not (self.folder / spool.COMMANDS).exists()

    def clear_away(self) -> None:
        if self.commands is not None:
            os.close(self.commands)
        shutil.rmtree(self.folder, ignore_errors=True)


class SpoolRelay:
    def __init__(self, clock: Clock) -> None:
        self._clock, self._inspected = clock, clock.now()
        self.spool = Path(tempfile.mkdtemp(prefix="distrepro-spool-"))
        self.has_heard = False
        self._processes: dict[int, _Process] = {}  # The oldest first.
        self._numbers = count()
        self.warning = spool.NodeWarning(self.spool)
        os.mkfifo(self.spool / spool.LIFELINE, 0o600)
        self._lifeline: int | None = os.open(self.spool / spool.LIFELINE, os.O_RDWR)

    def collect(self) -> Iterator[NodeMessage]:
        """An end is reported after every process that began before it.

        Otherwise the rest of a short-lived world would be taken for a restart.
        """
        if self._clock.now() - self._inspected >= _INSPECTION:
            self._inspect()
        self._notice_newcomers()
        if ended := self._ended():
            self._notice_newcomers()  # Those that began a moment before one of these ends.
        for process in self._processes.values():
            yield from process.news()
        for process in ended:
            yield from process.final_output()
            self._processes.pop(process.number).clear_away()

    def _inspect(self) -> None:
        """A cleaner of TMPDIR may remove files. Ranks would then seem to stall, or go unnoticed."""
        self._inspected = self._clock.now()
        is_whole = (self.spool / spool.LIFELINE).exists()
        lacks_more = not (self.spool / spool.MAY_WARN).exists() or any(
            process.lacks_files() for process in self._processes.values()
        )
        # A rank that gives up removes some of them itself, once it has given the warning.
        if not is_whole or (lacks_more and not self.warning.is_given):
            raise OSError(f"something has removed files from {self.spool}")

    def _notice_newcomers(self) -> None:
        known = {process.folder.name for process in self._processes.values()}
        for name in sorted(set(os.listdir(self.spool)) - known):  # noqa: PTH208
            if (self.spool / name / spool.COMMANDS).exists():
                process = _Process(next(self._numbers), self.spool / name)
                self._processes[process.number], self.has_heard = process, True

    def _ended(self) -> list[_Process]:
        """A FIFO that has lost its reader is in error."""
        pipes = select.poll()
        for process in self._processes.values():
            if process.commands is not None:
                pipes.register(process.commands, 0)
        broken = {None, *dict(pipes.poll(0))}
        return [process for process in self._processes.values() if process.commands in broken]

    def is_alive(self, process: int) -> bool:
        return process in self._processes

    def tell(self, process: int, look: Look) -> None:
        if (found := self._processes.get(process)) and found.commands is not None:
            with suppress(BlockingIOError, BrokenPipeError):
                os.write(found.commands, pickle.dumps(look))

    def expect_stacks(self, process: int) -> int | None:
        """Return the id of the process, which is to be signalled."""
        if found := self._processes.get(process):
            found.was_asked_for_stacks = True
        return found.pid if found else None

    def close(self) -> None:
        """Ranks that are still there stop recording, and say nothing."""
        shutil.rmtree(self.spool, ignore_errors=True)
        lifeline, self._lifeline = self._lifeline, None
        if lifeline is not None:
            os.close(lifeline)
