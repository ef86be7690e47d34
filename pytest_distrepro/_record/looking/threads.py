"""Looks at a rank's threads: what each is doing, and whether any that matters has run lately."""

from __future__ import annotations

import re
import signal
import threading
from contextlib import suppress
from pathlib import Path
from threading import Thread
from types import FrameType
from typing import NamedTuple

from ..._model import backends
from ..._model.channel import Seen
from ..._model.frames import is_machinery, package_folder
from ..._model.records import Stack
from ..._model.run import GpuQueue, Role, ThreadState
from ..gpu.streams import GpuWait
from ..recorder import Recorder, is_native
from ..resources import polled_lock
from ..sites import runs_backward
from ..stacks import catches_errors, other_threads, places_of, split, without_collection
from ..waiting import Awaited
from .progress import ASKING_THREAD

_TASKS = Path("/proc/self/task")
# Libraries whose threads neither communicate nor run the user's code.
_SERVICES = re.compile(
    r"/(tqdm|rich|wandb|mlflow|tensorboardX?|torch/_inductor/compile_worker|filelock)/"
    r"|/(multiprocessing/(queues|resource_sharer)|logging/handlers|_utils/pin_memory)\.py"
    r"|/torch/(_inductor/async_compile|testing/_internal/common_distributed)\.py"
)
_STATUS = re.compile(r"Name:\t(.*?)\n.*?State:\t(.).*?\nvoluntary_ctxt_switches:\t(\d+)", re.DOTALL)
# Innermost only while they wait on a queue of this process.
_IDLE_POOL_THREADS = {
    ("thread.py", "_worker"),
    ("pool.py", "worker"),
    ("pool.py", "_handle_tasks"),
    ("pool.py", "_handle_results"),
}


class _Task(NamedTuple):
    name: str
    asleep: bool
    naps: int  # How often it has gone to sleep.
    ticks: int  # Of CPU time.


class ThreadInspector:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._before: tuple[dict[int, _Task], tuple[ThreadState, ...], int] = {}, (), -1
        self._gpu_waits: dict[int, GpuWait] = {}  # By thread, as of this look.

    def look(self) -> Seen:
        recorder = self._recorder
        self._gpu_waits = recorder.streams.waits()
        queue, resources = GpuQueue(recorder.streams.behind()), recorder.resources
        with without_collection():
            threads, still = self._threads(has_gpu_calls=bool(queue.behind))
        return Seen(threads, still, queue, resources.held(), resources.private_store())

    def _threads(self, has_gpu_calls: bool) -> tuple[tuple[ThreadState, ...], bool]:
        known = {thread.ident: thread for thread in threading.enumerate()}
        frames = other_threads()
        main = threading.main_thread().ident
        states: list[ThreadState] = []
        watched, ignored = set[int](), {threading.get_native_id()}
        autograd = self._autograd_wait(frames, known, ignored)
        for ident in sorted(frames, key=lambda ident: ident != main):
            thread = known.get(ident)
            state = self._state(ident, thread.name if thread else "native", frames[ident], autograd)
            states.append(state)
            if thread is None or thread.native_id is None:
                continue
            if state.role is Role.SERVICE or _may_spin(state, frames[ident]):
                ignored.add(thread.native_id)
            else:
                watched.add(thread.native_id)
        del frames  # A frame keeps its tensors and handles alive.
        for records in list(self._recorder.waiting.callbacks.values()):
            states.append(ThreadState("of a future's callback", Role.WAITING, records=records))
        threads, issued = tuple(states), len(self._recorder.records)
        tasks = {task: now for task, now in _read_tasks().items() if task not in ignored}
        tasks_before, threads_before, issued_before = self._before
        self._before = tasks, threads, issued
        if issued != issued_before or _busy(threads) != _busy(threads_before):
            return threads, False
        surely = all(map(self._surely_blocks, _busy(threads)))
        if not tasks:  # There is no /proc to ask.
            return threads, surely
        # NCCL's proxy thread spins while a call is open on the network. It wakes no Python thread.
        if has_gpu_calls or any(thread.gpu for thread in threads):
            unparked = (thread for thread in _busy(threads) if thread.role is not Role.PARKED)
            surely = all(map(self._surely_blocks, unparked))
        idle = (
            _is_idle(tasks_before.get(task), now, task in watched, surely)
            for task, now in tasks.items()
        )
        return threads, all(idle)

    def _awaited(self, ident: int, frame: FrameType | None) -> Awaited | None:
        recorder = self._recorder
        awaited, sync = recorder.waiting.threads.get(ident), self._gpu_waits.get(ident)
        if sync and (not awaited or awaited.gpu == "issuing"):
            return Awaited(sync.records, gpu="syncing")
        if awaited or frame is None:
            return awaited
        if frame.f_code.co_filename.startswith(package_folder("torch")) and (
            records := recorder.waiting.issued_below(ident, recorder.sites.key(frame))
        ):
            return Awaited(records)
        return polled_lock(frame)

    def _autograd_wait(
        self, frames: dict[int, FrameType], known: dict[int | None, Thread], ignored: set[int]
    ) -> Awaited | None:
        """On GPUs, the caller of backward waits for torch's own thread, and so for what it does."""
        for ident in {*frames, *self._gpu_waits}:
            if ident in known and not is_native(known[ident]):
                continue
            if (awaited := self._awaited(ident, frames.get(ident))) and awaited.gpu:
                if sync := self._gpu_waits.get(ident):
                    ignored.add(sync.native_id)
                return awaited
        return None

    def _state(
        self, ident: int, name: str, frame: FrameType, autograd: Awaited | None
    ) -> ThreadState:
        places = places_of(frame)
        stack, inside = split(places)
        if wait := self._awaited(ident, frame) or (autograd if runs_backward(frame) else None):
            return ThreadState(
                name,
                Role.WAITING,
                stack,
                inside,
                wait.records,
                wait.meeting,
                wait.gpu,
                wait.resource,
                self._gives_up_after(wait, stack),
                wait.destroying,
            )
        role = Role.ACTIVE
        if name == ASKING_THREAD:
            role = Role.SERVICE
        elif any(_SERVICES.search(file) for file, _, _ in places):
            # Otherwise the user's code is calling the library, whose thread may wake it.
            if ident != threading.main_thread().ident and all(
                _SERVICES.search(own.file) for own in stack
            ):
                role = Role.SERVICE
        elif any(function == "_handle_workers" for _, _, function in places) and not stack:
            role = Role.SERVICE  # It only replaces a pool's workers.
        elif _is_parked(frame) and not _expects_signal(ident):
            role = Role.PARKED
        return ThreadState(name, role, stack, inside)

    def _gives_up_after(self, wait: Awaited, stack: Stack) -> float | None:
        timeout = wait.timeout
        if wait.records and not wait.gpu:  # NCCL's timeout ends the process.
            timeout = self._recorder.groups.timeouts.get(
                self._recorder.records[wait.records[0]].group
            )
        return timeout if timeout and catches_errors(stack) else None

    def _surely_blocks(self, thread: ThreadState) -> bool:
        """Whether this wait cannot end unmatched, as a broadcast's or an empty message's can."""
        if thread.role is not Role.WAITING:
            return thread.role is Role.PARKED and not thread.stack
        if thread.gpu:
            return True
        records = [self._recorder.records[index] for index in thread.records]
        return not any(
            record.issuer == "ddp" or backends.carrying(record).can_finish_alone(record)
            for record in records
        )


def _busy(threads: tuple[ThreadState, ...]) -> list[ThreadState]:
    return [thread for thread in threads if thread.role is not Role.SERVICE]


def _may_spin(thread: ThreadState, frame: FrameType) -> bool:
    """CUDA's waits keep a core busy, and filelock polls."""
    if thread.gpu:
        return not runs_backward(frame)
    return polled_lock(frame) is not None


def _expects_signal(ident: int) -> bool:
    """Handlers run on the main thread. Those of the signals that end a job wake no one."""
    if ident != threading.main_thread().ident:
        return False
    others = signal.valid_signals() - {
        signal.SIGINT,
        signal.SIGTERM,
        signal.SIGCHLD,
        signal.SIGWINCH,
    }
    return any(callable(signal.getsignal(number)) for number in others)


def _is_parked(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_filename == threading.__file__:
        waits = code.co_name in ("wait", "join", "_wait_for_tstate_lock", "_shutdown")
        return waits and frame.f_locals.get("timeout") in (None, -1)
    place = Path(code.co_filename).name, code.co_name
    return place in _IDLE_POOL_THREADS and is_machinery(code.co_filename)


def _read_tasks() -> dict[int, _Task]:
    tasks = {}
    for folder in _TASKS.glob("*"):
        with suppress(OSError):  # The thread has just ended.
            if found := _STATUS.match((folder / "status").read_text(errors="replace")):
                times = (folder / "stat").read_bytes().rpartition(b")")[2].split()[11:13]
                ticks = sum(map(int, times))
                tasks[int(folder.name)] = _Task(found[1], found[2] == "S", int(found[3]), ticks)
    return tasks


def _is_idle(before: _Task | None, now: _Task, runs_python: bool, waits_are_sure: bool) -> bool:
    if before is None:
        return False
    if runs_python or now.name.startswith(("pt_gloo_runloop", "pt_autograd")):
        return now.asleep and now == before
    # gloo's socket loop, which older torch leaves unnamed, wakes on a timer. It only must not be
    # starved with a message in hand. It spins for ever on a transfer that was cancelled.
    spinning = waits_are_sure and now.ticks > before.ticks + 1
    return now.asleep or now.naps > before.naps + 1 or spinning
