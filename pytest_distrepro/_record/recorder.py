"""Records each collective and transfer, and gets the record out of the process before the call.

It adds no collective, never syncs a device, and keeps no tensor or `Work` alive.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch.distributed as dist

from .._model.channel import EventWriter, Withdrawn
from .._model.findings import Kind
from .._model.records import Collective, Group, Phase
from .._model.spec import WorldSpec
from .._rank import injection
from . import torch_private
from .exceptions import gave_up, in_flight
from .groups import Groups
from .operators import REDUCE_OPS, Message, Operator, flat
from .stacks import CallSite, CallSites
from .units import Purpose, Units
from .waiting import Issued, Waiting

_SHORT_WAIT = 5000  # Milliseconds. A monitored barrier that soon gives up is left to do so.
_MOST_CACHED = 50_000  # Distinct records. Past this, sizes vary so much that a cache is a leak.


class _ThisThread(threading.local):
    in_python_method = False
    last: Issued | None = None

    def __init__(self) -> None:
        self.batch: list[Issued] = []  # NCCL gives one `Work` for a whole batch of transfers.
        thread = threading.current_thread()
        self.started_at: CallSite | None = vars(thread).get("_distrepro_started_at")
        self.is_native = type(thread).__name__ == "_DummyThread"
        self.name = None if self.is_native or thread is threading.main_thread() else thread.name


class Recorder:
    def __init__(self, events: EventWriter, spec: WorldSpec, rank: int) -> None:
        self.records: list[Collective] = []
        self.sites = CallSites()
        self.waiting = Waiting(events, self.records)
        self.groups = Groups(events, self.waiting, rank, spec.size)
        self.units = Units(events)
        self._events = events
        self._injector = injection.Injector(events, spec, rank)
        self._expects_absence = Kind.MISSING_RANK in spec.unchecked
        self._simulated = spec.backend == "fake"
        self._cache: dict[tuple[Any, ...], tuple[int, Collective]] = {}
        self._defined = 0
        self._lock = threading.RLock()  # Keeps an index and its event in the same order.
        self._thread = _ThisThread()

    def dispatch(self, operator: Operator, keyset: Any, args: tuple[Any, ...]) -> Any:
        """The body of each operator's kernel."""
        __tracebackhide__ = True
        assert operator.group is not None
        group = self.groups.of(dist.ProcessGroup.unbox(args[operator.group]))
        message = operator.read(args, len(group.ranks))
        if message.device == "meta" and not self._simulated:
            return operator.carry_on(keyset, *args)  # Being traced, not run.
        issued, stalls = self._issue(message, group, sys._getframe(1).f_back)
        tracked = (issued,) if group.paired else ()
        if stalls:
            self.waiting.wait_for(tracked, self._injector.stall, issued.index)
        if message.op == "monitored_barrier":  # The one operator that waits before it returns.
            expires = self._expects_absence or args[3] <= _SHORT_WAIT
            return self.waiting.wait_for(
                () if expires else tracked, operator.carry_on, keyset, *args
            )
        try:
            if message.device == "cuda":  # NCCL may connect to its peers now, and wait for them.
                result = self.waiting.wait_for(tracked, operator.carry_on, keyset, *args)
            else:
                result = operator.carry_on(keyset, *args)
        except (RuntimeError, ValueError, TypeError) as error:
            if not gave_up(error):
                self._withdraw(issued)
            raise
        if not group.paired:
            return result
        if self._thread.in_python_method:
            self._thread.last = issued
        else:
            outputs = [tensor.data_ptr() for tensor in flat(args[0]) if not tensor.is_sparse]
            self.waiting.track_handleless(issued, outputs)
        if self._injector.is_active:
            self._injector.jitter()
        return result

    def _issue(
        self, message: Message, group: Group, frame: FrameType | None
    ) -> tuple[Issued, bool]:
        thread = self._thread
        in_backward = torch_private.in_backward_task() != -1
        site = self.sites.at(frame)
        if thread.is_native and in_backward and not site.stack:
            # On GPUs, backward runs on torch's own thread, and the user's line is on the main one.
            main = sys._current_frames().get(threading.main_thread().ident or 0)
            caller = self.sites.at(main)
        else:
            caller = site if site.stack else thread.started_at or site
        handling = in_flight(error) if (error := sys.exception()) else None
        purpose = self.units.purpose_of_next(in_backward)
        key = message, group.name, site, caller, in_backward, purpose, thread.name, handling
        number, record = self._cache.get(key) or (
            None,
            _record(message, group, site, caller, in_backward, purpose, thread.name, handling),
        )
        stalls = self._injector.is_active and self._injector.before_joining(record)
        with self._lock:
            if number is None:
                if len(self._cache) >= _MOST_CACHED:
                    self._cache.clear()
                self._cache[key] = self._defined, record
                self._defined += 1
                self._events.send(record)
            else:
                self._events.repeat(number)
            self.records.append(record)
            return Issued(len(self.records) - 1, record, site, group.ranks), stalls

    def _withdraw(self, issued: Issued) -> None:
        with self._lock:
            if issued.index == len(self.records) - 1:
                self.records.pop()
                self._events.send(Withdrawn())

    def call_method(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Around a `ProcessGroup` method: ties the `Work` that Python gets to the record."""
        __tracebackhide__ = True
        thread = self._thread
        thread.in_python_method, thread.last = True, None
        try:
            work = method(*args, **kwargs)
        finally:
            thread.in_python_method = False
        if issued := thread.last:
            if issued.record.batched and issued.record.device == "cuda":
                thread.batch.append(issued)
            elif work is not None:
                self.waiting.track_new_work(work, issued)
        return work

    def start_thread(self, start: Callable[..., None], thread: threading.Thread) -> None:
        """A library's thread has no line of the user's but the one that started it."""
        vars(thread)["_distrepro_started_at"] = self.sites.at(sys._getframe())
        start(thread)

    def end_batch(self, end_coalescing: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        batch, self._thread.batch = tuple(self._thread.batch), []
        work = self.waiting.wait_for(batch, lambda: end_coalescing(*args, **kwargs))
        if work is not None:
            self.waiting.track(work, batch)
        return work


def _record(
    message: Message,
    group: Group,
    site: CallSite,
    caller: CallSite,
    in_backward: bool,
    purpose: Purpose,
    thread: str | None,
    handling: str | None,
) -> Collective:
    def global_rank(rank: int | None) -> int | None:
        return group.ranks[rank] if rank is not None and 0 <= rank < len(group.ranks) else None

    phase: Phase = "forward" if site.in_module or purpose.forward else "other"
    from_backward_alone = caller is not site and not site.codes
    return Collective(
        op=message.op,
        group=group.name,
        numel_in=message.numel_in,
        numel_out=message.numel_out,
        dtype=str(message.dtype).removeprefix("torch.") if message.dtype else None,
        unit=purpose.unit,
        phase="backward" if in_backward else phase,
        stack=caller.stack,
        reduce_op=None if message.reduce_op is None else REDUCE_OPS[message.reduce_op],
        root=global_rank(message.root),
        peer=global_rank(message.peer),
        tag=message.tag,
        splits=message.splits,
        device=message.device,
        asynchronous=message.asynchronous and not site.api & {"send", "recv"},
        batched="batch_isend_irecv" in site.api,
        issuer="ddp" if from_backward_alone else site.issuer,
        thread=thread,
        handling=handling,
        names_device=message.names_device,
        model=purpose.model,
        params=purpose.params,
        gradients=purpose.gradients,
        opens_pass=purpose.opens_pass,
    )
