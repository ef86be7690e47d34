"""Records each collective and transfer, and gets the record out of the process before the call.

It adds no collective, never syncs a device, and keeps no tensor or `Work` alive. `hooks` connects
it to torch. Each hook is a method here, or of one of the parts, that takes the original function
and then that function's arguments.

Every collective of the job comes through `Recorder.dispatch`, with the processor's caches cold.
Each further function that it calls costs microseconds, so that path is kept short.
"""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn, Protocol

import torch.distributed as dist

from .._model import backends
from .._model.channel import (
    MOST_REPEATABLE,
    EventWriter,
    Identity,
    StreamsUnseen,
    Unrepeated,
    Withdrawn,
)
from .._model.records import Caught, Collective, Group
from .._torch_private import recording as private
from .calls import Call, Circumstances, describe
from .environment import note_plugins
from .exceptions import as_caught, in_flight, is_peer_failure, report_earlier
from .gpu import cuda_log
from .gpu.cards import Cards
from .gpu.graphs import Graphs
from .gpu.streams import Streams
from .groups import Groups
from .guard import GiveUp, guarding, is_from_signal_handler
from .operators import Arguments, Operator, backend_arguments, flat
from .recent import RecentRecords
from .replicas.lifetimes import Lifetimes
from .replicas.reader import ModelReader
from .replicas.steps import StepWatcher
from .replicas.wrappers import Wrappers
from .resources import Resources
from .sites import CallSite, CallSites, runs_backward
from .stacks import other_threads
from .tags import UsualTags
from .units import UnitTracker
from .waiting import Awaited, Issued, Waiting

_SHORT_WAIT = 5000  # Milliseconds. A monitored barrier that gives up this soon is left to do so.
_MOST_CAUGHT = 32
_CALLBACK_THREAD = "callback"  # Our name for a backend's thread that runs a future's callbacks.


class CallIntervention(Protocol):
    """What a launcher may add to `Recorder.interventions`, to disturb the recorded calls."""

    def before_joining(self, record: Collective) -> bool:
        """Return whether the call is to stall, once it has been recorded."""

    def stall(self, index: int) -> NoReturn: ...

    def after_issuing(self) -> None: ...


def is_native(thread: threading.Thread) -> bool:
    """Return whether something other than Python started the thread."""
    return type(thread).__name__ == "_DummyThread"


class _ThisThread(threading.local):
    in_python_method = False  # It is inside a method of `ProcessGroup`, called from Python.
    last: Issued | None = None  # The call that this method has issued.
    opens_batch = False
    batch: list[Issued] | None = None  # While NCCL collects calls, to launch them as one.
    name: str | None = None  # Only a thread that the program started has one.
    backward: tuple[int, CallSite] | None = None  # The pass that it runs, and who called for it.

    def __init__(self) -> None:
        thread = threading.current_thread()
        self.started_at: CallSite | None = vars(thread).get("_distrepro_started_at")
        self.is_native = is_native(thread)
        if not self.is_native and thread is not threading.main_thread():
            self.name = thread.name


class Recorder:
    """Holds all that one process knows of its world, and sends each new fact as an event."""

    def __init__(
        self,
        events: EventWriter,
        records: list[Collective] | RecentRecords,
        give_up: GiveUp,
        cuda_log_folder: Path,
        identity: Identity | None = None,
    ) -> None:
        """The recorder's own errors go to `give_up`, and never to the program."""
        self.events, self.records, self.give_up = events, records, give_up
        self._cuda_log_folder: Path | None = cuda_log_folder  # Until NCCL is first used.
        self.sites = CallSites()
        self.streams = Streams()
        self.waiting = Waiting(events, self.records, self.streams.synced)
        self.resources = Resources(self.waiting)
        self.graphs = Graphs()
        self.cards = Cards(events)
        self.groups = Groups(events, self.waiting, self.streams, self.cards, identity)
        self.wrappers = Wrappers()
        self.units = UnitTracker(events, self.wrappers)
        self.models = ModelReader(self)
        self.lifetimes = Lifetimes(self.models)
        self.steps = StepWatcher(self.models)
        self.interventions: list[CallIntervention] = []
        self.expects_absence = False  # A monitored barrier is left to find a rank missing.
        self.simulated = False  # If so, calls on meta tensors are recorded too.
        self._calls: dict[tuple[Any, ...], Call] = {}  # By their circumstances.
        self._next_number = 0
        self._oldest_number = 0  # The supervisor may have forgotten the records before this one.
        self._tags = UsualTags()
        self._handled: str | None = None  # The last exception that a call was issued under.
        self._caught: set[Caught] = set()
        self._lock = threading.RLock()  # Keeps an index and its event in the same order.
        self._thread = _ThisThread()

    def dispatch(
        self,
        operator: Operator,
        caller: FrameType | None,
        carry_on: Callable[..., Any],
        keyset: Any,
        *args: Any,
    ) -> Any:
        """Record a call of an operator, and then make it."""
        __tracebackhide__ = True
        process_group = dist.ProcessGroup.unbox(args[operator.group])
        group = self.groups.of(process_group)
        arguments = operator.read(args, len(group.ranks))
        if arguments.device == "meta" and not self.simulated:
            return carry_on(keyset, *args)  # It is being traced, and not run.
        call = self._identify(arguments, group, process_group, caller)
        if arguments.device == backends.NCCL.device and private.is_capturing():
            result = carry_on(keyset, *args)
            self.graphs.capture(partial(self._send, call, None))
            return result

        if call.reduces_gradients:
            self.models.reductions.note(operator.inputs_of(args))
        if call.record.handling not in (None, self._handled):
            self._handled = call.record.handling
            self.report_earlier(sys.exception())
        if self.interventions:
            issued = self._send_disturbed(call, process_group)
        else:
            issued = self._send(call, process_group)

        if arguments.op == "monitored_barrier":  # The one operator that waits before it returns.
            is_left_alone = self.expects_absence or args[3] <= _SHORT_WAIT or not group.paired
            awaited = () if is_left_alone else (issued,)
            return self.waiting.wait_for(awaited, carry_on, keyset, *args)
        try:
            if group.paired and call.backend.host_runs_ahead:
                result = self._enqueue(issued, carry_on, keyset, *args)
            else:
                result = carry_on(keyset, *args)
        except (RuntimeError, ValueError, TypeError) as error:
            if not is_peer_failure(error) and not is_from_signal_handler(error):
                self._withdraw(issued)
            raise

        if not group.paired:
            return result
        if self._thread.in_python_method:
            self._thread.last = issued
        elif not call.backend.host_runs_ahead:
            outputs = [tensor.data_ptr() for tensor in flat(args[0]) if not tensor.is_sparse]
            self.waiting.track_handleless(issued, outputs)
        for intervention in self.interventions:
            intervention.after_issuing()
        return result

    def _identify(
        self, arguments: Arguments, group: Group, process_group: Any, frame: FrameType | None
    ) -> Call:
        """Return the call that is being made from `frame`. Mostly it has been seen before."""
        thread = self._thread
        backward = private.in_backward_task()
        in_backward = backward != -1
        site = caller = self.sites.at(frame)
        thread_name = thread.name
        if thread.is_native and in_backward:
            caller = self._caller_of_backward(backward)
        elif thread.is_native:
            thread_name = _CALLBACK_THREAD
        elif not site.stack and thread.started_at:
            caller = thread.started_at
        error = sys.exception()
        # These are the fields of `Circumstances`. A plain tuple equals one, and is quicker to make.
        key = (
            arguments,
            group.name,
            site,
            caller,
            in_backward,
            self.units.purpose_of_next(in_backward),
            thread_name,
            None if error is None else in_flight(error),
            thread.opens_batch,
            thread.batch is not None,
        )
        thread.opens_batch = False
        return self._calls.get(key) or describe(Circumstances(*key), group, process_group)

    def _caller_of_backward(self, backward: int) -> CallSite:
        """Return the site that started a backward pass. On GPUs the pass runs on torch's thread."""
        known = self._thread.backward
        if known and known[0] == backward:
            return known[1]
        frames = other_threads()
        main = frames.get(threading.main_thread().ident or 0)
        for frame in (main, *frames.values()):
            if runs_backward(frame):
                site = self.sites.at(frame)
                self._thread.backward = backward, site
                return site
        return self.sites.at(main)

    def _send(self, call: Call, process_group: Any) -> Issued:
        """Add a call to the records, and tell the supervisor."""
        with self._lock:
            if call.number >= self._oldest_number:
                self.events.repeat(call.number)
            else:
                self._send_whole(call, process_group)
            self.records.append(call.record)
            return Issued(len(self.records) - 1, call)

    def _send_whole(self, call: Call, process_group: Any) -> None:
        """Send a record that the supervisor does not know, and number it for the next time."""
        record = call.record
        if not call.backend.on_gpu:
            record = replace(record, group=self.groups.cpu_lane(call.group, process_group))
        if self._tags.admit(record.tag):
            if self._next_number - self._oldest_number >= MOST_REPEATABLE:
                self._calls.clear()
                self._oldest_number = self._next_number
            self._calls[call.circumstances] = call
            call.number = self._next_number
            self._next_number += 1
            self.events.send(record)
        else:
            self.events.send(Unrepeated(record))
        card = call.circumstances.arguments.card
        if call.backend.on_gpu and call.group.paired and card is not None:
            self._follow_streams()
            self.cards.note_call(record, len(self.records), card)

    def _send_disturbed(self, call: Call, process_group: Any) -> Issued:
        """Send a call as `_send` does, and let the interventions delay or stall it."""
        __tracebackhide__ = True
        stalling = None
        for intervention in self.interventions:
            if intervention.before_joining(call.record):
                stalling = intervention
        issued = self._send(call, process_group)
        if stalling and call.group.paired:
            self.waiting.block(Awaited((issued.index,)), stalling.stall, issued.index)
        elif stalling:
            stalling.stall(issued.index)
        return issued

    def _enqueue(self, issued: Issued, issue: Callable[..., Any], *args: Any) -> Any:
        """Hand a call to NCCL, which blocks the host while it connects."""
        __tracebackhide__ = True
        indices = (issued.index,)
        awaited = Awaited(indices, gpu="issuing")
        if (batch := self._thread.batch) is not None:
            result = self.waiting.block(awaited, issue, *args)
            batch.append(issued)
            return result
        if not issued.call.is_launched:
            return self.waiting.block(awaited, issue, *args)
        launch = self.streams.launching
        return self.waiting.block(awaited, launch, issued.call.record, indices, issue, *args)

    def _launch_batch(self, batch: tuple[Issued, ...], launch: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        awaited = Awaited(tuple(issued.index for issued in batch), gpu="issuing")
        first = batch[0].call
        if len(first.group.ranks) == 1 or not any(call.is_launched for _, call in batch):
            return self.waiting.block(awaited, launch)
        indices = tuple(index for index, call in batch if call.group.name == first.group.name)
        return self.waiting.block(awaited, self.streams.launching, first.record, indices, launch)

    def _follow_streams(self) -> None:
        """Start to follow the CUDA streams, at the first call on NCCL."""
        folder, self._cuda_log_folder = self._cuda_log_folder, None
        if folder is None:
            return
        try:
            self.streams.follow(cuda_log.start(folder))
        except cuda_log.UnavailableError as problem:
            self.events.send(StreamsUnseen(str(problem)))

    def _withdraw(self, issued: Issued) -> None:
        """Take back the last record, because the backend has refused its arguments."""
        with self._lock:
            if issued.index == len(self.records) - 1:
                self.records.pop()
                self.events.send(Withdrawn())

    def call_method(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Hook a method of `ProcessGroup`, to tie the `Work` that it returns to the record."""
        __tracebackhide__ = True
        thread = self._thread
        thread.in_python_method, thread.last = True, None
        try:
            work = method(*args, **kwargs)
        finally:
            thread.in_python_method = False
        if work is not None and thread.last and thread.batch is None:
            self.waiting.track_new_work(work, thread.last, args)
        return work

    def call_backend(self, method: Callable[..., Any], backend: Any, *args: Any, **kw: Any) -> Any:
        """Count a call that the program makes on a group's backend, and so past the operators.

        It takes its place among the group's calls. Nothing is known of its arguments, and nobody
        is seen waiting for it.
        """
        __tracebackhide__ = True
        work = method(backend, *args, **kw)
        process_group = private.group_of_backend(backend)
        if process_group is None:
            return work
        is_nccl = backends.NCCL.name in backend.name()
        device = backends.NCCL.device if is_nccl else backends.GLOO.device
        arguments = backend_arguments(inspect.unwrap(method).__name__, device, args, kw)
        group = self.groups.of(process_group)
        call = self._identify(arguments, group, process_group, sys._getframe())
        if is_nccl and private.is_capturing():
            self.graphs.capture(partial(self._send, call, None))
        else:
            self._send(call, process_group)
        return work

    def report_earlier(self, error: BaseException | None, when: str = "clean-up") -> None:
        with guarding(self.give_up):
            report_earlier(self.events, error, len(self.records), when)

    def note_caught(self, error: BaseException) -> None:
        """Report an exception that has been dealt with, if it is the first of its kind there."""
        caught = as_caught(error)
        if caught and caught not in self._caught and len(self._caught) < _MOST_CAUGHT:
            self._caught.add(caught)
            self.events.send(caught)

    def before_leaving(self, leave: Callable[..., Any], *args: Any) -> Any:
        """Report the exception that a rank is handling as it destroys its group.

        The rank may never raise it, and then its peers' errors would be the only ones.
        """
        self.report_earlier(sys.exception())
        note_plugins()
        return leave(*args)

    def begin_ddp(self, model: Any) -> None:
        self.wrappers.note_ddp(model)
        self.lifetimes.begin_ddp(model)

    def lose_ddp(self, model: Any) -> None:
        self.units.report_unused(model)
        self.lifetimes.lose_ddp(model)
        self.wrappers.forget_ddp(model)
        self.groups.outlive(vars(model).get("process_group"))

    def start_thread(self, start: Callable[..., None], thread: threading.Thread) -> None:
        """Hook `Thread.start`, to learn the line that starts a thread and the error that ends it.

        A library's thread has no other line of the user's that a report could show.
        """
        vars(thread)["_distrepro_started_at"] = self.sites.at(sys._getframe())
        excepthook = vars(thread).get("_invoke_excepthook", id)  # Absent before `__init__`.

        def report_and_invoke(dying: threading.Thread) -> None:
            self.report_earlier(sys.exception(), "thread")
            excepthook(dying)

        vars(thread)["_invoke_excepthook"] = report_and_invoke
        start(thread)

    def open_batch(self, check: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        check(*args, **kwargs)
        self._thread.opens_batch = True

    def start_batch(self, start_coalescing: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        start_coalescing(*args, **kwargs)
        self._thread.batch, self._thread.opens_batch = [], True

    def end_batch(self, end_coalescing: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        batch, self._thread.batch = tuple(self._thread.batch or ()), None
        if not batch:
            return end_coalescing(*args, **kwargs)
        work = self._launch_batch(batch, partial(end_coalescing, *args, **kwargs))
        if work is not None:
            self.waiting.track(work, batch)
        return work
