"""Looks at a rank's threads: what each is doing, and whether any that matters has run lately.

A proof of a deadlock needs both. Each Python thread gets a `Role` from its stack, and from the
waits that the recorder has noted. The rank is *still* if nothing has changed since the look before:
no call was issued, every thread is where it was, and Linux has run none of them. The last part is
read from /proc. It tells a thread that waits from one that has been woken and is short of a CPU.
"""

from __future__ import annotations

import re
import signal
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from ..._model import backends
from ..._model.channel import StateReply
from ..._model.frames import is_machinery, package_folder
from ..._model.records import Stack
from ..._model.run import GpuQueue, Role, ThreadState
from ..gpu.streams import GpuWait
from ..recorder import Recorder, is_native
from ..resources import polled_lock
from ..sites import runs_backward
from ..stacks import Place, catches_errors, other_threads, places_of, split, without_collection
from ..waiting import Awaited
from .progress import ASKING_THREAD, record_at

# The threads of these libraries neither communicate nor run the user's code.
_SERVICES = re.compile(
    r"/(tqdm|rich|wandb|mlflow|tensorboardX?|torch/_inductor/compile_worker|filelock)/"
    r"|/(multiprocessing/(queues|resource_sharer)|logging/handlers|_utils/pin_memory)\.py"
    r"|/torch/(_inductor/async_compile|testing/_internal/common_distributed)\.py"
)
# These functions of the standard library's pools are innermost only while they wait for work.
_IDLE_POOL_THREADS = {
    ("thread.py", "_worker"),
    ("pool.py", "worker"),
    ("pool.py", "_handle_tasks"),
    ("pool.py", "_handle_results"),
}
_THREADING_WAITS = ("wait", "join", "_wait_for_tstate_lock", "_shutdown")
# A handler for one of these ends the job or tidies up, and wakes no thread.
_ROUTINE_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGCHLD, signal.SIGWINCH}
# These threads of torch's run no Python, and yet they can end a wait.
_TORCHS_WORKERS = ("pt_gloo_runloop", "pt_autograd")

_TASKS = Path("/proc/self/task")
_STATUS = re.compile(r"Name:\t(.*?)\n.*?State:\t(.).*?\nvoluntary_ctxt_switches:\t(\d+)", re.DOTALL)


class _Task(NamedTuple):
    """What Linux says of one thread."""

    name: str
    asleep: bool
    sleeps: int  # How often it has gone to sleep.
    ticks: int  # How much CPU time it has used.


class _Observation(NamedTuple):
    """All that one look compares with the next."""

    threads: tuple[ThreadState, ...]
    tasks: dict[int, _Task]  # By native id, without the threads that are free to run.
    watched: set[int]  # The native ids of the Python threads among those.
    issued: int  # How many records there were.


class ThreadInspector:
    """Reads the threads of its own process. Only the monitor's thread calls it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._previous: _Observation | None = None
        self._gpu_waits: dict[int, GpuWait] = {}  # By thread, as of this look.

    def look(self) -> StateReply:
        """Return the state of each thread, the main one first, and whether the rank is still."""
        streams, resources = self._recorder.streams, self._recorder.resources
        self._gpu_waits = streams.waits()
        queue = GpuQueue(streams.behind())
        with without_collection():
            now = self._observe()
        before = self._previous
        self._previous = now
        still = before is not None and self._is_still(before, now, has_gpu_calls=bool(queue.behind))
        return StateReply(now.threads, still, queue, resources.held(), resources.private_store())

    # What each thread is doing.

    def _observe(self) -> _Observation:
        known = {thread.ident: thread for thread in threading.enumerate()}
        frames = other_threads()
        main = threading.main_thread().ident
        states: list[ThreadState] = []
        watched: set[int] = set()
        ignored = {threading.get_native_id()}

        autograd_wait = None
        if (worker := self._blocked_autograd_thread(frames, known)) is not None:
            autograd_wait = self._awaited(worker, frames.get(worker))
            if worker in self._gpu_waits:
                ignored.add(self._gpu_waits[worker].native_id)
        for ident in sorted(frames, key=lambda ident: ident != main):
            thread = known.get(ident)
            name = thread.name if thread else "native"
            state = self._state(ident, name, frames[ident], autograd_wait)
            states.append(state)
            if thread is None or thread.native_id is None:
                continue
            if state.role is Role.SERVICE or _may_spin(state, frames[ident]):
                ignored.add(thread.native_id)
            else:
                watched.add(thread.native_id)
        del frames  # A frame keeps its tensors and handles alive.

        # A callback that has yet to run may issue calls, as a thread that waits may.
        for records in list(self._recorder.waiting.callbacks.values()):
            states.append(ThreadState("of a future's callback", Role.WAITING, records=records))
        issued = len(self._recorder.records)
        return _Observation(tuple(states), _read_tasks(ignored), watched, issued)

    def _blocked_autograd_thread(
        self, frames: dict[int, FrameType], known: dict[int | None, threading.Thread]
    ) -> int | None:
        """Return the id of a thread of torch's own that waits for the GPU or for NCCL.

        On GPUs such a thread runs the backward pass. The caller of `backward` waits for it, and so
        for whatever it waits for.
        """
        for ident in {*frames, *self._gpu_waits}:
            if ident in known and not is_native(known[ident]):
                continue
            awaited = self._awaited(ident, frames.get(ident))
            if awaited and awaited.gpu:
                return ident
        return None

    def _awaited(self, ident: int, frame: FrameType | None) -> Awaited | None:
        """Return what a thread waits for, if it is something that other ranks provide."""
        waiting = self._recorder.waiting
        awaited = waiting.threads.get(ident)
        sync = self._gpu_waits.get(ident)
        if sync and (not awaited or awaited.gpu == "issuing"):
            return Awaited(sync.records, gpu="syncing")
        if awaited or frame is None:
            return awaited
        if frame.f_code.co_filename.startswith(package_folder("torch")):
            # torch's C++ code waits for the calls that it issues, where no hook sees it.
            records = waiting.issued_below(ident, self._recorder.sites.key(frame))
            if records:
                return Awaited(records)
        return polled_lock(frame)

    def _state(
        self, ident: int, name: str, frame: FrameType, autograd_wait: Awaited | None
    ) -> ThreadState:
        places = places_of(frame)
        stack, inside = split(places)
        wait = self._awaited(ident, frame)
        if wait is None and runs_backward(frame):
            wait = autograd_wait
        if wait is None:
            role = Role.SERVICE if name == ASKING_THREAD else _role(ident, frame, places, stack)
            return ThreadState(name, role, stack, inside)
        return ThreadState(
            name,
            Role.WAITING,
            stack,
            inside,
            records=wait.records,
            meeting=wait.meeting,
            gpu=wait.gpu,
            resource=wait.resource,
            gives_up_after=self._gives_up_after(wait, stack),
            destroying=wait.destroying,
        )

    def _gives_up_after(self, wait: Awaited, stack: Stack) -> float | None:
        """Return the wait's timeout in seconds, if the program would catch it and go on."""
        timeout = wait.timeout
        if wait.records and not wait.gpu:  # NCCL's timeout ends the process.
            group = record_at(self._recorder.records, wait.records[0]).group
            timeout = self._recorder.groups.timeouts.get(group)
        if timeout and catches_errors(stack):
            return timeout
        return None

    # Whether the rank is still.

    def _is_still(self, before: _Observation, now: _Observation, *, has_gpu_calls: bool) -> bool:
        """Return whether nothing that could end a wait has run between two looks.

        The watched Python threads and torch's workers must have slept throughout. Any other thread
        may have run, but must not have been kept from the CPU. A thread that is new since the
        earlier look means that the rank is not still.
        """
        threads = _without_services(now.threads)
        if now.issued != before.issued or threads != _without_services(before.threads):
            return False
        if not now.tasks:  # There is no /proc to ask.
            return all(map(self._surely_blocks, threads))

        if has_gpu_calls or any(thread.gpu for thread in threads):
            # NCCL's proxy thread spins while a call is open on the network. It cannot wake a thread
            # that is parked, so those need not be sure.
            threads = [thread for thread in threads if thread.role is not Role.PARKED]
        may_spin = all(map(self._surely_blocks, threads))
        for native_id, task in now.tasks.items():
            earlier = before.tasks.get(native_id)
            if earlier is None:
                return False
            if native_id in now.watched or task.name.startswith(_TORCHS_WORKERS):
                if not task.asleep or task != earlier:
                    return False
            elif not _is_keeping_up(earlier, task, may_spin=may_spin):
                return False
        return True

    def _surely_blocks(self, thread: ThreadState) -> bool:
        """Return whether a thread's wait cannot end unless the peers have issued their parts.

        A broadcast's root or an empty message can end without them, and so can DDP's own calls.
        """
        if thread.role is not Role.WAITING:
            return thread.role is Role.PARKED and not thread.stack
        if thread.gpu:
            return True
        for index in thread.records:
            record = record_at(self._recorder.records, index)
            if record.issuer == "ddp" or backends.carrying(record).can_finish_alone(record):
                return False
        return True


def _role(ident: int, frame: FrameType, places: Sequence[Place], users_stack: Stack) -> Role:
    """Return the role of a thread that waits for no other rank."""
    is_main = ident == threading.main_thread().ident
    if any(_SERVICES.search(file) for file, _, _ in places):
        # If the user's code has called the library, then the library's thread may wake it.
        is_called = is_main or not all(_SERVICES.search(own.file) for own in users_stack)
        return Role.ACTIVE if is_called else Role.SERVICE
    if not users_stack and any(function == "_handle_workers" for _, _, function in places):
        return Role.SERVICE  # It only replaces a pool's workers.
    if _is_parked(frame) and not (is_main and _has_signal_handler()):
        return Role.PARKED
    return Role.ACTIVE


def _is_parked(frame: FrameType) -> bool:
    """Return whether a thread waits, with no timeout, for another thread of this process."""
    code = frame.f_code
    if code.co_filename == threading.__file__:
        return code.co_name in _THREADING_WAITS and frame.f_locals.get("timeout") in (None, -1)
    place = Path(code.co_filename).name, code.co_name
    return place in _IDLE_POOL_THREADS and is_machinery(code.co_filename)


def _has_signal_handler() -> bool:
    """Return whether a signal could wake the main thread, which is where handlers run."""
    numbers = signal.valid_signals() - _ROUTINE_SIGNALS
    return any(callable(signal.getsignal(number)) for number in numbers)


def _may_spin(thread: ThreadState, frame: FrameType) -> bool:
    """Return whether a thread uses the CPU while it waits, as in CUDA's waits and in filelock."""
    if thread.gpu:
        return not runs_backward(frame)  # There the autograd thread spins, and this one sleeps.
    return polled_lock(frame) is not None


def _without_services(threads: tuple[ThreadState, ...]) -> list[ThreadState]:
    return [thread for thread in threads if thread.role is not Role.SERVICE]


def _is_keeping_up(before: _Task, now: _Task, *, may_spin: bool) -> bool:
    """Return whether a library's own thread has had the CPU that it wanted between two looks.

    Such a thread need not sleep throughout. gloo's socket loop wakes on a timer, and spins for ever
    on a transfer that was cancelled. It only must not be starved with a message in hand.
    """
    if now.asleep or now.sleeps > before.sleeps + 1:
        return True
    return may_spin and now.ticks > before.ticks + 1


def _read_tasks(ignored: set[int]) -> dict[int, _Task]:
    """Return, by native id, what Linux says of each thread that is not `ignored`."""
    tasks = {}
    for folder in _TASKS.glob("*"):
        native_id = int(folder.name)
        if native_id in ignored:
            continue
        with suppress(OSError):  # The thread has just ended.
            status = _STATUS.match((folder / "status").read_text(errors="replace"))
            if status is None:
                continue
            name, state, sleeps = status.groups()
            # The name may hold spaces, so the fields are counted from its closing bracket.
            fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            ticks = sum(map(int, fields[11:13]))  # In user mode and in the kernel.
            tasks[native_id] = _Task(name, state == "S", int(sleeps), ticks)
    return tasks
