"""Knows what each thread waits for, and which async work nobody has waited for.

Handles are known by `id` and weak reference only: keeping a `Work` alive would hide the bugs that
come from dropping one.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from threading import get_ident
from typing import Any, Literal, NamedTuple

from .._model import backends
from .._model.channel import Abandoned, Answered, Dropped, EventWriter
from .._model.records import TRANSFERS, Collective, Resource
from .._torch_private import recording as private
from .exceptions import is_peer_failure, waits_for_no_peer
from .inputs import InputVersions
from .sites import CallSite, Key

_REMEMBERED = 2048  # Handle-less ops. A thread waits for recent ones, and forgetting costs a proof.
_MOST_WAITS = 100_000  # That are owed, and whose places are kept to predict what NCCL would do.


class Awaited(NamedTuple):
    records: tuple[int, ...] = ()
    meeting: int | None = None
    gpu: Literal["issuing", "syncing"] | None = None
    resource: Resource | None = None
    timeout: float | None = None  # Seconds, where it is not that of the records' group.
    destroying: str | None = None  # An NCCL group. Once `records` end, it waits for the members.


class Issued(NamedTuple):
    """One call of an operator."""

    index: int  # type: ignore[assignment]
    record: Collective
    site: CallSite
    members: tuple[int, ...]


class Waiting:
    def __init__(
        self, events: EventWriter, records: Sequence[Collective], synced: Callable[[], int]
    ) -> None:
        """`synced` returns the index before which a sync of the device has ended every call."""
        self.threads: dict[int, Awaited] = {}
        self.unwaited: dict[int, str] = {}  # The op of each.
        self.waited_at: dict[int, int] = {}
        self.written_early: set[int] = set()
        self.callbacks: dict[object, tuple[int, ...]] = {}  # Not run yet, and what each waits for.
        self.blocking_groups: set[str] = set()  # On NCCL, those whose `wait()` blocks the host.
        self._events, self._records = events, records
        self._synced = synced
        self._inputs = InputVersions()
        self._outlived: set[int] = set()
        self._handles: dict[int, tuple[tuple[Issued, ...], weakref.ref[Any]]] = {}
        self._by_output: OrderedDict[int, Issued] = OrderedDict()
        self._handleless: deque[tuple[int, Issued]] = deque(maxlen=_REMEMBERED)

    @contextmanager
    def on(self, awaited: Awaited) -> Iterator[None]:
        thread = get_ident()
        outer, self.threads[thread] = self.threads.get(thread), awaited
        try:
            yield
        finally:
            self.threads.pop(thread, None)
            if outer:
                self.threads[thread] = outer

    def is_waiting(self) -> bool:
        return get_ident() in self.threads

    def track(self, handle: object, issued: tuple[Issued, ...]) -> None:
        """Waiting on this `Work` or future is waiting for those calls."""
        identity = id(handle)
        self._handles[identity] = issued, weakref.ref(handle, partial(self.forget, identity))

    def track_new_work(self, work: object, issued: Issued, arguments: Sequence[Any]) -> None:
        """Track the `Work` that a `ProcessGroup` method has returned for these arguments."""
        self.track(work, (issued,))
        record = issued.record
        if not record.asynchronous or record.issuer != "user" or private.compiled_code_may_wait():
            return
        if len(self.unwaited) < _MOST_WAITS:
            self.unwaited[issued.index] = record.op
        if len(issued.members) > 1:
            self._inputs.note(issued.index, record, arguments)

    def _settle(self, index: int) -> bool:
        """Note that the program has waited for a call. Return whether that wait was still owed."""
        if self.unwaited.pop(index, None) is None:
            return False
        if self._inputs.was_written(index) and not self._may_have_ended(index):
            self.written_early.add(index)
        return True

    def _may_have_ended(self, index: int) -> bool:
        """Return whether the program has waited for a later call, or for the whole device."""
        for later in range(index + 1, len(self._records)):
            if later not in self.unwaited:
                return True
        return index < self._synced()

    def forget(self, identity: int, _: object) -> None:
        for index, record, _, _ in self._handles.pop(identity, ((),))[0]:
            if index not in self.unwaited or record.op not in TRANSFERS:
                continue
            if index < len(self._records) - 1:
                self._outlived.add(index)
            if backends.carrying(record).dropping_cancels:
                self._events.send(Dropped(index))

    def never_waited(self) -> set[int]:
        """Return the indices of the asynchronous calls that nobody waited for.

        A send is excused if its handle was still alive at a later call, such as a barrier, because
        the send may have finished by then.
        """
        latest = len(self._records) - 1
        outlived = set(self._outlived)
        for calls, _ in list(self._handles.values()):
            outlived.update(call.index for call in calls if call.index < latest)

        unwaited = set()
        for index, op in list(self.unwaited.items()):
            if op != "send" or index not in outlived:
                unwaited.add(index)
        return unwaited

    def calls_behind(self, handle: object) -> tuple[Issued, ...]:
        return self._handles.get(id(handle), ((),))[0]

    def track_handleless(self, issued: Issued, outputs: list[int]) -> None:
        """A call from C++, which will wait there or in `wait_tensor`."""
        self._handleless.append((get_ident(), issued))
        for address in outputs:
            self._by_output.pop(address, None)
            self._by_output[address] = issued
        while len(self._by_output) > _REMEMBERED:
            self._by_output.popitem(last=False)

    def issued_below(self, thread: int, key: Key) -> tuple[int, ...]:
        """The handle-less calls made from within the very call that a thread is still in.

        That is how DDP's reducer and its like show: they return only once those have finished.
        """
        return tuple(
            issued.index
            for issuer, issued in list(self._handleless)
            if issuer == thread and issued.site.key[-len(key) :] == key
        )

    def issue(self, calls: tuple[Issued, ...], issue: Callable[..., Any], *args: Any) -> Any:
        """Handing calls to NCCL blocks while it connects."""
        __tracebackhide__ = True
        return self._block(Awaited(_indices(calls), gpu="issuing"), issue, *args)

    def hold(self, calls: tuple[Issued, ...], stall: Callable[..., Any], *args: Any) -> Any:
        """An injected stall holds the host inside the call, on any backend."""
        __tracebackhide__ = True
        return self._block(Awaited(_indices(calls)), stall, *args) if calls else stall(*args)

    def wait_for(self, calls: tuple[Issued, ...], wait: Callable[..., Any], *args: Any) -> Any:
        __tracebackhide__ = True
        self._note_waited(calls)
        if blocking := [call for call in calls if self._blocks_host(call.record)]:
            on_gpu = backends.carrying(blocking[0].record).on_gpu
            awaited = Awaited(_indices(blocking), gpu="syncing" if on_gpu else None)
            return self._block(awaited, wait, *args)
        return wait(*args)

    def _blocks_host(self, record: Collective) -> bool:
        """Return whether `wait()` does. On NCCL it mostly holds up the current stream alone."""
        if not backends.carrying(record).host_runs_ahead or record.group in self.blocking_groups:
            return True
        return record.op == "barrier" and not record.asynchronous

    def _block(self, awaited: Awaited, wait: Callable[..., Any], *args: Any) -> Any:
        # Spelled out rather than `with self.on(...)`, as every collective comes through here.
        __tracebackhide__ = True
        thread = get_ident()
        self.threads[thread] = awaited
        try:
            return wait(*args)
        except RuntimeError as error:
            if "imed out" in str(error) and is_peer_failure(error):
                self._events.send(Abandoned(awaited.records))
            raise
        finally:
            self.threads.pop(thread, None)

    def _note_waited(self, calls: tuple[Issued, ...]) -> None:
        for call in calls:
            if self._settle(call.index) and len(self.waited_at) < _MOST_WAITS:
                self.waited_at[call.index] = len(self._records)

    def wait_on_work(self, wait: Callable[..., Any], work: Any, timeout: Any = None) -> Any:
        __tracebackhide__ = True
        calls = self.calls_behind(work)
        if not timeout:
            result = self.wait_for(calls, wait, work)
        else:  # The user has a plan for when it does not finish, so it proves nothing.
            self._note_waited(calls)
            result = wait(work, timeout)
        for index, record, _, members in calls:
            if record.op == "recv" and record.peer is None:
                self._events.send(Answered(index, members[private.source_of(work)]))
        return result

    def wait_on_future(self, wait: Callable[..., Any], future: Any) -> Any:
        __tracebackhide__ = True
        if calls := self.calls_behind(future):
            return self.wait_for(calls, wait, future)
        return _wait_on_other_future(wait, future)

    def wait_on_tensor(self, wait: Callable[..., Any], keyset: Any, tensor: Any) -> Any:
        __tracebackhide__ = True
        if self._by_output and (issued := self._by_output.pop(tensor.data_ptr(), None)):
            return self.wait_for((issued,), wait, keyset, tensor)
        return wait(keyset, tensor)

    def poll(self, is_completed: Callable[..., bool], work: Any) -> bool:
        if completed := is_completed(work):
            for call in self.calls_behind(work):
                self._settle(call.index)
        return completed

    def hand_over(self, method: Callable[..., Any], work: Any) -> Any:
        """`get_future` and its like: the wait is now another object's, perhaps in C++."""
        result, calls = method(work), self.calls_behind(work)
        for call in calls:
            self._settle(call.index)
            if not backends.carrying(call.record).host_runs_ahead:
                self._handleless.append((get_ident(), call))
        if result is not None:
            self.track(result, calls)
        return result

    def chain(self, then: Callable[..., Any], future: Any, callback: Callable[..., Any]) -> Any:
        """`then` or `add_done_callback`. A callback is as good as a thread that waits to run it."""
        calls, token = self.calls_behind(future), object()

        def run(done: Any) -> Any:
            try:
                return callback(done)
            finally:
                self.callbacks.pop(token, None)

        private.hide_from_dynamo(run)
        if calls:
            self.callbacks[token] = _indices(calls)
        chained = then(future, run)
        if chained is not None:
            self.track(chained, calls)
        return chained

    def collect(self, collect_all: Callable[..., Any], futures: list[Any]) -> Any:
        joint = collect_all(futures)
        self.track(joint, tuple(call for each in futures for call in self.calls_behind(each)))
        return joint


@waits_for_no_peer
def _wait_on_other_future(wait: Callable[..., Any], future: Any) -> Any:
    __tracebackhide__ = True
    return wait(future)


def _indices(calls: Sequence[Issued]) -> tuple[int, ...]:
    return tuple([call.index for call in calls])


private.hide_from_dynamo(Waiting.forget)  # It runs wherever the user's code drops a handle.
