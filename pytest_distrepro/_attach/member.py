"""A process of a watched job, from `init_process_group` to its exit or its next world.

Whatever goes wrong here ends the recording, with one warning for the node, and never the job.
"""

from __future__ import annotations

import inspect
import os
import pickle
import select
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from .._model import backends
from .._model.channel import MONITOR_THREAD, EventWriter, Exiting, Failed, Finished, Note
from .._model.records import Stack
from .._record import exceptions, hooks, stack_dumps
from .._record.environment import Hints
from .._record.gpu import cuda_log
from .._record.guard import guarding
from .._record.looking.monitor import Monitor
from .._record.recent import RecentRecords
from .._record.recorder import Recorder
from . import endings, spool
from .rendezvous import rendezvous_of
from .tape import SegmentWriter

# Worlds whose ranks are no processes, or do not know their number before they have joined.
_UNWATCHED_BACKENDS = ("fake", "threaded", "mpi")

_member: Member | None = None


def join(folder: str, init: Callable[..., None], args: Any, kwargs: Any) -> None:
    """Around `init_process_group`."""
    __tracebackhide__ = True
    global _member
    if dist.is_initialized():
        return init(*args, **kwargs)  # torch refuses.
    leave()
    try:
        _member = _new_member(Path(folder), init, args, kwargs)
    except Exception as error:
        hooks.detach()
        spool.warn_once(Path(folder), f"the recorder could not start ({error!r})")
    init(*args, **kwargs)
    if _member:
        _member.report_backend()
    return None


def _new_member(folder: Path, init: Callable[..., None], args: Any, kwargs: Any) -> Member | None:
    try:
        given = inspect.signature(init).bind(*args, **kwargs).arguments
        rendezvous = rendezvous_of(given)
    except (TypeError, ValueError):
        return None  # torch is about to say what is wrong with the call.
    if any(name in str(given.get("backend")).lower() for name in _UNWATCHED_BACKENDS):
        return None
    hooks.install()  # Before the watcher hears of a process that could not be recorded.
    return Member(folder, rendezvous)


def leave() -> None:
    """The process will issue nothing more in its world."""
    global _member
    member, _member = _member, None
    if member:
        member.finish()


def _forget_in_child() -> None:
    """A rank's own children, such as a DataLoader's workers, are not that rank."""
    global _member
    member, _member = _member, None
    if member:
        member.disown()


os.register_at_fork(after_in_child=_forget_in_child)


class _SpoolWriter(EventWriter):
    def __init__(self, stem: Path, give_up: Callable[[str], None]) -> None:
        self.tape: SegmentWriter | None = SegmentWriter(stem)
        self._give_up = give_up
        self._lock = threading.RLock()

    def _write(self, data: bytes) -> None:
        with self._lock:
            try:
                if self.tape:
                    self.tape.write(data)
            except OSError as error:
                self.close()
                self._give_up(f"a rank cannot write its records ({error})")

    def close(self) -> None:
        with self._lock, suppress(OSError):
            tape, self.tape = self.tape, None
            if tape:
                tape.close()


class Member:
    def __init__(self, root: Path, rendezvous: spool.Rendezvous) -> None:
        self._root, self._folder = root, root / f"{time.monotonic_ns():020}-{os.getpid()}"
        self._lifeline = os.open(root / spool.LIFELINE, os.O_RDONLY | os.O_NONBLOCK)
        self._folder.mkdir(mode=0o700)
        self._events = _SpoolWriter(self._folder / spool.EVENTS, self.give_up)
        self._recorder = Recorder(self._events, RecentRecords(), self.give_up, root)
        self._monitor = Monitor(self._recorder, Hints())
        self._failed = False
        self._commands = self._open_commands()
        self._events.send(Note(spool.RENDEZVOUS, rendezvous))
        self._monitor.report_start()
        endings.report_to(self, self._folder)
        threading.Thread(target=self._answer_commands, name=MONITOR_THREAD, daemon=True).start()
        if self._events.tape:
            hooks.attach(self._recorder)

    def _open_commands(self) -> int:
        """The watcher takes a FIFO without a reader for a dead process, so it is named last."""
        os.mkfifo(unnamed := self._folder / "new", 0o600)
        commands = os.open(unnamed, os.O_RDWR)
        unnamed.rename(self._folder / spool.COMMANDS)
        return commands

    def _answer_commands(self) -> None:
        """On a thread of its own, which can answer while the others are blocked."""
        stack_dumps.offer()
        pipes = select.poll()
        pipes.register(self._commands, select.POLLIN)
        pipes.register(self._lifeline, select.POLLIN)
        with guarding(self.give_up), open(self._commands, "rb", 0, closefd=False) as commands:
            while self._events.tape and self._watcher_lives():
                if self._commands in dict(pipes.poll()) and (look := pickle.load(commands)):
                    self._monitor.look(look)
            if self._events.tape:
                self.give_up("the watcher has died")
                self._clear_away()
        self._close_pipes()

    def _watcher_lives(self) -> bool:
        try:
            return bool(os.read(self._lifeline, 1))
        except BlockingIOError:
            return True

    def _clear_away(self) -> None:
        for folder in (self._folder, self._root / spool.OWN_FOLDER):
            shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):  # The last rank to get here succeeds.
            cuda_log.remove(self._root)
            (self._root / spool.LIFELINE).unlink(missing_ok=True)
            self._root.rmdir()

    def _close_pipes(self) -> None:
        pipes, self._commands, self._lifeline = (self._commands, self._lifeline), -1, -1
        for pipe in pipes:
            with suppress(OSError):
                os.close(pipe)

    def give_up(self, problem: str) -> None:
        """The watcher tells this from a crash by the missing file: a full disk takes no event."""
        spool.warn_once(self._root, problem)  # First, or the watcher would blame a cleaner.
        with suppress(OSError):
            (self._folder / spool.COMMANDS).unlink()
        self._stop()

    def _stop(self) -> None:
        hooks.detach()
        self._events.close()
        with suppress(OSError):
            os.write(self._commands, pickle.dumps(None))  # Wakes the monitor, so that it ends.

    def disown(self) -> None:
        """In a forked child, where a lock may be held by a thread that is no longer there."""
        hooks.detach()
        self._events.tape = None
        self._close_pipes()
        endings.report_to(None)

    def report_backend(self) -> None:
        with guarding(self.give_up):
            on_gpu = backends.NCCL.name in dist.get_backend_config()
            backend = backends.NCCL if on_gpu else backends.GLOO
            self._events.send(Note(spool.BACKEND, backend.name))

    def fail(self, error: BaseException) -> None:
        """An exception is ending the process."""
        with guarding(self.give_up):
            if isinstance(error, KeyboardInterrupt):
                self._events.send(Note(spool.INTERRUPTED, None))
                return
            failure = exceptions.failure_of(error, len(self._recorder.records), "call", None)
            if failure.verb == "fail" and not self._failed:
                self._failed = True
                self._recorder.units.report_unused()
                self._events.send(Failed(failure))

    def exit_now(self, code: int, stack: Stack) -> None:
        """At `os._exit`, which a watchdog thread may call: so nothing here may wait for a lock."""
        with guarding(self.give_up):
            if code and not self._failed:
                self._events.send(Exiting(stack))
                self._events.send(Note(spool.EXIT_CODE, code))
            else:
                self._events.send(Finished())

    def finish(self) -> None:
        with guarding(self.give_up):
            if self._events.tape:
                self._monitor.report_end()
            endings.report_to(None)
            self._stop()
