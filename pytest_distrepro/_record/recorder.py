"""Records each collective and transfer, and gets the record out of the process before the call.

It adds no collective, never syncs a device, and keeps no tensor or `Work` alive.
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
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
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
from .._model.records import TRANSFERS, Collective, Group, Phase
from .._torch_private import recording as private
from .environment import note_plugins
from .exceptions import in_flight, is_peer_failure, report_earlier
from .gpu import cuda_log
from .gpu.cards import Cards
from .gpu.graphs import Graphs
from .gpu.streams import Streams
from .groups import Groups, has_nccl
from .guard import GiveUp, guarding, is_from_signal_handler
from .operators import REDUCE_OPS, Arguments, Operator, backend_arguments, flat
from .recent import RecentRecords
from .replicas.lifetimes import Lifetimes
from .replicas.reader import ModelReader
from .replicas.steps import StepWatcher
from .replicas.wrappers import Wrappers
from .resources import Resources
from .sites import CallSite, CallSites, runs_backward
from .stacks import other_threads
from .tags import UsualTags
from .units import Purpose, UnitTracker
from .waiting import Issued, Waiting

_SHORT_WAIT = 5000  # Milliseconds. A monitored barrier that soon gives up is left to do so.
_CALLBACK_THREAD = "callback"  # A backend's own, which runs a future's callbacks.


class CallIntervention(Protocol):
    """What a launcher may add to `Recorder.interventions`, to disturb the recorded calls."""

    def before_joining(self, record: Collective) -> bool:
        """Return whether the call is to stall, once it has been recorded."""

    def stall(self, index: int) -> NoReturn: ...

    def after_issuing(self) -> None: ...


class _Circumstances(NamedTuple):
    """All that a record is made from, in the form that is quickest to look up."""

    arguments: Arguments
    group_name: str
    site: CallSite
    caller: CallSite  # Where the user's line is, which may be on another thread.
    in_backward: bool
    purpose: Purpose
    thread: str | None
    handling: str | None
    opens_batch: bool
    coalescing: bool


def is_native(thread: threading.Thread) -> bool:
    """Whether something other than Python started it."""
    return type(thread).__name__ == "_DummyThread"


class _ThisThread(threading.local):
    in_python_method = False
    last: Issued | None = None
    opens_batch = False
    batch: list[Issued] | None = None  # While NCCL collects calls, to launch them as one.
    name: str | None = None  # Only of a thread that the program started.

    def __init__(self) -> None:
        thread = threading.current_thread()
        self.started_at: CallSite | None = vars(thread).get("_distrepro_started_at")
        self.is_native = is_native(thread)
        if not self.is_native and thread is not threading.main_thread():
            self.name = thread.name


class Recorder:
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
        self.simulated = False  # So calls on meta tensors are meant.
        self._cache: dict[_Circumstances, tuple[int, Collective]] = {}
        self._defined = 0
        self._tags = UsualTags()
        self._handled: str | None = None  # The last exception that a call was issued under.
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
        """The body of each operator's kernel."""
        __tracebackhide__ = True
        process_group = dist.ProcessGroup.unbox(args[operator.group])
        group = self.groups.of(process_group)
        arguments = operator.read(args, len(group.ranks))
        if arguments.device == "meta" and not self.simulated:
            return carry_on(keyset, *args)  # Being traced, not run.
        call = self._circumstances(arguments, group, caller)
        if _is_being_captured(arguments):
            result = carry_on(keyset, *args)
            record = _record(call, group, process_group)
            self.graphs.capture(partial(self._send, call, record, group, None))
            return result
        if call.in_backward and arguments.op in ("all_reduce", "reduce_scatter"):
            self.models.reductions.note(operator.inputs_of(args))
        issued, stalling = self._issue(call, group, process_group)
        tracked = (issued,) if group.paired else ()
        if stalling:
            self.waiting.hold(tracked, stalling.stall, issued.index)
        if arguments.op == "monitored_barrier":  # The one operator that waits before it returns.
            if self.expects_absence or args[3] <= _SHORT_WAIT:
                tracked = ()
            return self.waiting.wait_for(tracked, carry_on, keyset, *args)
        host_runs_ahead = backends.carrying(issued.record).host_runs_ahead
        try:
            if tracked and host_runs_ahead:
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
        elif not host_runs_ahead:
            outputs = [tensor.data_ptr() for tensor in flat(args[0]) if not tensor.is_sparse]
            self.waiting.track_handleless(issued, outputs)
        for intervention in self.interventions:
            intervention.after_issuing()
        return result

    def _enqueue(self, issued: Issued, issue: Callable[..., Any], *args: Any) -> Any:
        __tracebackhide__ = True
        batch = self._thread.batch
        if batch is None:
            return self._launch((issued,), issue, *args)
        result = self.waiting.issue((issued,), issue, *args)
        batch.append(issued)
        return result

    def _launch(self, calls: tuple[Issued, ...], issue: Callable[..., Any], *args: Any) -> Any:
        __tracebackhide__ = True
        first = calls[0]
        # NCCL drops an empty collective, and has nothing to order in a group of one.
        if len(first.members) == 1 or all(backends.is_empty(call.record) for call in calls):
            return self.waiting.issue(calls, issue, *args)
        indices = tuple([call.index for call in calls if call.record.group == first.record.group])
        return self.waiting.issue(
            calls, self.streams.launching, first.record, indices, issue, *args
        )

    def _issue(
        self, call: _Circumstances, group: Group, process_group: Any
    ) -> tuple[Issued, CallIntervention | None]:
        """Record a call. Also return the intervention that is to stall it, if any is."""
        _, record = self._cache.get(call) or (None, _record(call, group, process_group))
        if record.handling and record.handling != self._handled:
            self._handled = record.handling
            self.report_earlier(sys.exception())
        stalling = None
        for intervention in self.interventions:
            if intervention.before_joining(record):
                stalling = intervention
        return self._send(call, record, group, process_group), stalling

    def _send(
        self, call: _Circumstances, record: Collective, group: Group, process_group: Any
    ) -> Issued:
        with self._lock:
            if known := self._cache.get(call):
                self.events.repeat(known[0])
            else:
                self._define(call, record, group, process_group)
            self.records.append(record)
            return Issued(len(self.records) - 1, record, call.site, group.ranks)

    def _define(
        self, call: _Circumstances, record: Collective, group: Group, process_group: Any
    ) -> None:
        on_gpu, card = backends.carrying(record).on_gpu, call.arguments.card
        sent = (
            record if on_gpu else replace(record, group=self.groups.cpu_lane(group, process_group))
        )
        if self._tags.admit(record.tag):
            if len(self._cache) >= MOST_REPEATABLE:
                self._cache.clear()
            self._cache[call] = self._defined, record
            self._defined += 1
            self.events.send(sent)
        else:
            self.events.send(Unrepeated(sent))
        if on_gpu and group.paired and card is not None:
            self._follow_streams()
            self.cards.note_call(record, len(self.records), card)

    def _follow_streams(self) -> None:
        folder, self._cuda_log_folder = self._cuda_log_folder, None
        if folder is None:
            return
        try:
            self.streams.follow(cuda_log.start(folder))
        except cuda_log.UnavailableError as problem:
            self.events.send(StreamsUnseen(str(problem)))

    def _circumstances(
        self, arguments: Arguments, group: Group, frame: FrameType | None
    ) -> _Circumstances:
        thread = self._thread
        in_backward = private.in_backward_task() != -1
        site = caller = self.sites.at(frame)
        if thread.is_native and in_backward:
            caller = self.sites.at(_frame_that_ran_backward())
        elif not site.stack and thread.started_at:
            caller = thread.started_at
        purpose = self.units.purpose_of_next(in_backward)
        handling = in_flight(sys.exception())
        opens_batch, thread.opens_batch = thread.opens_batch, False
        return _Circumstances(
            arguments,
            group.name,
            site,
            caller,
            in_backward,
            purpose,
            _CALLBACK_THREAD if thread.is_native and not in_backward else thread.name,
            handling,
            opens_batch,
            thread.batch is not None,
        )

    def _withdraw(self, issued: Issued) -> None:
        with self._lock:
            if issued.index == len(self.records) - 1:
                self.records.pop()
                self.events.send(Withdrawn())

    def call_method(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Around a `ProcessGroup` method: ties the `Work` that Python gets to the record."""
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
        if (process_group := private.group_of_backend(backend)) is not None:
            is_nccl = backends.NCCL.name in backend.name()
            device = backends.NCCL.device if is_nccl else backends.GLOO.device
            group = self.groups.of(process_group)
            arguments = backend_arguments(inspect.unwrap(method).__name__, device, args, kw)
            call = self._circumstances(arguments, group, sys._getframe())
            send = partial(self._send, call, _record(call, group, process_group), group)
            if _is_being_captured(arguments):
                self.graphs.capture(partial(send, None))
            else:
                send(process_group)
        return work

    def report_earlier(self, error: BaseException | None, when: str = "clean-up") -> None:
        with guarding(self.give_up):
            report_earlier(self.events, error, len(self.records), when)

    def before_leaving(self, leave: Callable[..., Any], *args: Any) -> Any:
        """If a rank destroys its group in a handler, the only errors may be its peers'."""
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
        """A library's thread has no line of the user's but the one that started it."""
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
        work = self._launch(batch, lambda: end_coalescing(*args, **kwargs))
        if work is not None:
            self.waiting.track(work, batch)
        return work


def _is_being_captured(arguments: Arguments) -> bool:
    return arguments.device == backends.NCCL.device and private.is_capturing()


def _frame_that_ran_backward() -> FrameType | None:
    """On GPUs, backward runs on torch's own thread, and the user's line is on another."""
    frames = other_threads()
    main = frames.get(threading.main_thread().ident or 0)
    in_backward = (frame for frame in (main, *frames.values()) if runs_backward(frame))
    return next(in_backward, main)


def _misguesses_card(arguments: Arguments) -> bool:
    """A barrier that is told no GPU takes the rank's number, modulo the number of GPUs."""
    if arguments.op != "barrier" or arguments.names_device:
        return False
    return dist.get_rank() % torch.cuda.device_count() != arguments.card


def _phase(call: _Circumstances) -> Phase:
    if call.in_backward:
        return "backward"
    if call.site.in_module or call.purpose.forward:
        return "forward"
    return "other"


def _record(call: _Circumstances, group: Group, process_group: Any) -> Collective:
    arguments, site, purpose = call.arguments, call.site, call.purpose
    global_ranks: dict[int | None, int] = dict(enumerate(group.ranks))
    # Only DDP's reducer calls from a thread that runs no Python.
    from_backward_alone = call.caller is not site and not site.codes
    is_transfer, on_card = arguments.op in TRANSFERS, arguments.device == backends.NCCL.device
    on_nccl = on_card and has_nccl(process_group)
    has_pairs = backends.named(group.nccl).has_pairs(eager=group.eager)
    batched = is_transfer and (call.coalescing or "batch_isend_irecv" in site.api)
    return Collective(
        op=arguments.op,
        group=group.name,
        numel_in=arguments.numel_in,
        numel_out=arguments.numel_out,
        dtype=str(arguments.dtype).removeprefix("torch.") if arguments.dtype else None,
        unit=purpose.unit,
        phase=_phase(call),
        stack=site.stack if call.caller is site else call.caller.stack + site.stack,
        reduce_op=REDUCE_OPS.get(arguments.reduce_op),
        root=global_ranks.get(arguments.root),
        peer=global_ranks.get(arguments.peer),
        tag=arguments.tag,
        splits=arguments.splits,
        device=arguments.device,
        asynchronous=arguments.asynchronous and not site.api & TRANSFERS,
        batched=batched,
        issuer="ddp" if from_backward_alone else site.issuer,
        thread=call.thread,
        handling=call.handling,
        names_device=arguments.names_device,
        model=purpose.model,
        fsdp1=purpose.fsdp1,
        params=purpose.params,
        gradients=purpose.gradients,
        opens_pass=purpose.opens_pass,
        opens_batch=batched and call.opens_batch,
        pairwise=is_transfer and on_nccl and not batched and has_pairs,
        through_host=on_card and not on_nccl,
        parts=arguments.parts,
        layout=arguments.layout,
        shape=tuple(arguments.shape),
        misguesses_card=on_nccl and _misguesses_card(arguments),
    )
