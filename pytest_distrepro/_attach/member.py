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

_member: Member | None = None  # This process, while it is recorded.


def join(folder: str, init: Callable[..., None], args: Any, kwargs: Any) -> None:
    """Call `init`, which is `init_process_group`, and record the process from that call on.

    `folder` is the node's spool. A world that the process was in before ends here.
    """
    __tracebackhide__ = True
    global _member
    if dist.is_initialized():
        return init(*args, **kwargs)  # torch refuses a second world.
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
    """Start to record the world that this call makes, or return None if it is not to be watched."""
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
    """Tell the watcher that the process will issue nothing more in its world."""
    global _member
    member, _member = _member, None
    if member:
        member.finish()


def _forget_in_child() -> None:
    """Stop recording in a forked child, such as a DataLoader's worker, which is not the rank."""
    global _member
    member, _member = _member, None
    if member:
        member.disown()


os.register_at_fork(after_in_child=_forget_in_child)


class _SpoolWriter(EventWriter):
    """Writes events on a tape, which the watcher can trim. Once it is closed, it drops them."""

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
    """One process in one watched world. Making it starts the recording.

    It has a folder in the spool, and a thread that answers the watcher's requests. That thread
    also notices if the watcher dies.
    """

    def __init__(self, root: Path, rendezvous: spool.Rendezvous) -> None:
        self._root = root
        self._folder = root / f"{time.monotonic_ns():020}-{os.getpid()}"  # They sort by age.
        self._lifeline = os.open(root / spool.LIFELINE, os.O_RDONLY | os.O_NONBLOCK)
        self._folder.mkdir(mode=0o700)
        self._events = _SpoolWriter(self._folder / spool.EVENTS, self.give_up)
        self._recorder = Recorder(self._events, RecentRecords(), self.give_up, root)
        self._monitor = Monitor(self._recorder, Hints())
        self._has_failed = False
        self._commands = self._open_commands()
        self._events.send(Note(spool.RENDEZVOUS, rendezvous))
        self._monitor.report_start()
        endings.report_to(self, self._folder)
        threading.Thread(target=self._answer_commands, name=MONITOR_THREAD, daemon=True).start()
        if self._events.tape:
            hooks.attach(self._recorder)

    def _open_commands(self) -> int:
        """Make the FIFO for the watcher's requests, and return its descriptor.

        It gets its name only once it is open, since the watcher takes a FIFO without a reader for
        that of a dead process.
        """
        unnamed = self._folder / "new"
        os.mkfifo(unnamed, 0o600)
        commands = os.open(unnamed, os.O_RDWR)
        unnamed.rename(self._folder / spool.COMMANDS)
        return commands

    def _answer_commands(self) -> None:
        """Answer the watcher until the recording ends. This runs while other threads block."""
        stack_dumps.offer()
        pipes = select.poll()
        pipes.register(self._commands, select.POLLIN)
        pipes.register(self._lifeline, select.POLLIN)
        with guarding(self.give_up), open(self._commands, "rb", 0, closefd=False) as commands:
            while self._events.tape and self._watcher_lives():
                is_ready = self._commands in dict(pipes.poll())
                if is_ready and (request := pickle.load(commands)):
                    self._monitor.look(request)
            if self._events.tape:
                self.give_up("the watcher has died")
                self._remove_spool()
        self._close_pipes()

    def _watcher_lives(self) -> bool:
        """Return whether the lifeline still has a writer. Without one, it reads as ended."""
        try:
            return bool(os.read(self._lifeline, 1))
        except BlockingIOError:
            return True

    def _remove_spool(self) -> None:
        """Remove what a dead watcher has left in TMPDIR."""
        for folder in (self._folder, self._root / spool.OWN_FOLDER):
            shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):  # The last rank to get here succeeds.
            cuda_log.remove(self._root)
            (self._root / spool.LIFELINE).unlink(missing_ok=True)
            self._root.rmdir()

    def _close_pipes(self) -> None:
        pipes = (self._commands, self._lifeline)
        self._commands = self._lifeline = -1
        for pipe in pipes:
            with suppress(OSError):
                os.close(pipe)

    def give_up(self, problem: str) -> None:
        """Stop recording, and give the node's one warning.

        A full disk takes no more events. So the watcher learns that this was no crash from the
        FIFO, which is removed.
        """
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
        """Stop recording in a forked child, without a word to the watcher.

        It takes no lock, since one may be held by a thread that the child does not have.
        """
        hooks.detach()
        self._events.tape = None
        self._close_pipes()
        endings.report_to(None)

    def report_backend(self) -> None:
        """Say that `init_process_group` has returned, and which backend it chose."""
        with guarding(self.give_up):
            on_gpu = backends.NCCL.name in dist.get_backend_config()
            backend = backends.NCCL if on_gpu else backends.GLOO
            self._events.send(Note(spool.BACKEND, backend.name))

    def fail(self, error: BaseException) -> None:
        """Report the exception that is ending the process."""
        with guarding(self.give_up):
            if isinstance(error, KeyboardInterrupt):
                self._events.send(Note(spool.INTERRUPTED, None))
                return
            failure = exceptions.failure_of(error, len(self._recorder.records), "call", None)
            if failure.verb == "fail" and not self._has_failed:
                self._has_failed = True
                self._recorder.units.report_unused()
                self._events.send(Failed(failure))

    def exit_now(self, code: int, stack: Stack) -> None:
        """Report a call of `os._exit`.

        A watchdog thread may call that while the others are stuck, so this must not wait for the
        recorder's locks.
        """
        with guarding(self.give_up):
            if code and not self._has_failed:
                self._events.send(Exiting(stack))
                self._events.send(Note(spool.EXIT_CODE, code))
            else:
                self._events.send(Finished())

    def finish(self) -> None:
        """Send the evidence of the world's end, and stop recording."""
        with guarding(self.give_up):
            if self._events.tape:
                self._monitor.report_end()
            endings.report_to(None)
            self._stop()
