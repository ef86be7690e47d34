"""Knows which calls each thread is waiting for.

A *handle* is a `Work` or a future. Handles are known only by `id` and weak reference, because
keeping one alive would hide the bugs that come from dropping it.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from threading import get_ident
from typing import Any, Literal, NamedTuple

from .._model.channel import Abandoned, Answered, Dropped, EventWriter
from .._model.records import TRANSFERS, Collective, Resource
from .._torch_private import recording as private
from .calls import Call
from .exceptions import is_peer_failure, waits_for_no_peer
from .owed import OwedWaits
from .sites import Key

# Calls without a handle. A thread waits for recent ones, and forgetting one only costs a proof.
_REMEMBERED = 2048


class Awaited(NamedTuple):
    """What a thread is blocked on, for as long as it is inside one of our hooks."""

    records: tuple[int, ...] = ()
    meeting: int | None = None
    gpu: Literal["issuing", "syncing"] | None = None
    resource: Resource | None = None
    timeout: float | None = None  # Seconds, where it is not that of the records' group.
    destroying: str | None = None  # An NCCL group. Once `records` end, it waits for the members.


class Issued(NamedTuple):
    """One time that a call was made."""

    index: int  # type: ignore[assignment]
    call: Call


class Waiting:
    """Hooks the ways to wait for a call. The monitor reads `threads` when the job falls quiet."""

    def __init__(
        self, events: EventWriter, records: Sequence[Collective], synced: Callable[[], int]
    ) -> None:
        self.threads: dict[int, Awaited] = {}
        self.owed = OwedWaits(records, synced)
        self.callbacks: dict[object, tuple[int, ...]] = {}  # Not run yet, and what each waits for.
        self.blocking_groups: set[str] = set()  # On NCCL, those whose `wait()` blocks the host.
        self._events = events
        self._handles: dict[int, tuple[tuple[Issued, ...], weakref.ref[Any]]] = {}
        self._by_output: OrderedDict[int, Issued] = OrderedDict()
        self._handleless: deque[tuple[int, Issued]] = deque(maxlen=_REMEMBERED)

    @contextmanager
    def on(self, awaited: Awaited) -> Iterator[None]:
        """Note that this thread waits for `awaited` while it is inside the block."""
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

    def track(self, handle: object, calls: tuple[Issued, ...]) -> None:
        """Note that waiting on this handle is waiting for these calls."""
        identity = id(handle)
        self._handles[identity] = calls, weakref.ref(handle, partial(self.forget, identity))

    def track_new_work(self, work: object, issued: Issued, arguments: Sequence[Any]) -> None:
        """Track the `Work` that a `ProcessGroup` method has returned for these arguments."""
        self.track(work, (issued,))
        record = issued.call.record
        if not record.asynchronous or record.issuer != "user" or private.compiled_code_may_wait():
            return
        self.owed.owe(issued.index, record)
        if len(issued.call.group.ranks) > 1:
            self.owed.follow_input(issued.index, record, arguments)

    def forget(self, identity: int, _: object) -> None:
        """Note that the program has dropped a handle. On gloo, that cancels a transfer."""
        calls = self._handles.pop(identity, ((),))[0]
        for index, call in calls:
            if index in self.owed.ops and call.record.op in TRANSFERS:
                self.owed.note_dropped(index)
                if call.backend.dropping_cancels:
                    self._events.send(Dropped(index))

    def never_waited(self) -> set[int]:
        """Return the indices of the asynchronous calls that nobody waited for."""
        held: list[int] = []
        for calls, _ in list(self._handles.values()):
            held += _indices(calls)
        return self.owed.never_waited(held)

    def calls_behind(self, handle: object) -> tuple[Issued, ...]:
        return self._handles.get(id(handle), ((),))[0]

    def track_handleless(self, issued: Issued, outputs: list[int]) -> None:
        """Track a call from C++, whose wait comes in C++ too, or in `wait_tensor` on an output."""
        self._handleless.append((get_ident(), issued))
        for address in outputs:
            self._by_output.pop(address, None)
            self._by_output[address] = issued
        while len(self._by_output) > _REMEMBERED:
            self._by_output.popitem(last=False)

    def issued_below(self, thread: int, key: Key) -> tuple[int, ...]:
        """Return the calls without a handle that a thread made from the stack that it still has.

        DDP's reducer makes such calls, and returns only once they have finished.
        """
        indices = []
        for issuer, (index, call) in list(self._handleless):
            if issuer == thread and call.circumstances.site.key[-len(key) :] == key:
                indices.append(index)
        return tuple(indices)

    def wait_for(self, calls: tuple[Issued, ...], wait: Callable[..., Any], *args: Any) -> Any:
        """Run `wait`, and note that the thread is blocked if it is a wait that blocks the host."""
        __tracebackhide__ = True
        blocking, on_gpu = [], False
        for index, call in calls:
            if index in self.owed.ops:
                self.owed.note_wait(index)
            if not call.backend.host_runs_ahead or self._nccl_blocks_host(call.record):
                blocking.append(index)
                on_gpu = call.backend.on_gpu
        if not blocking:
            return wait(*args)
        return self.block(Awaited(tuple(blocking), gpu="syncing" if on_gpu else None), wait, *args)

    def _nccl_blocks_host(self, record: Collective) -> bool:
        """Return whether `wait()` does. Mostly it holds up only the current stream."""
        if record.group in self.blocking_groups:
            return True
        return record.op == "barrier" and not record.asynchronous

    def block(self, awaited: Awaited, wait: Callable[..., Any], *args: Any) -> Any:
        """Run `wait`, which may block on recorded calls, and report them if it times out."""
        # This does not use `self.on`, which is too slow for every collective to come through.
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

    def wait_on_work(self, wait: Callable[..., Any], work: Any, timeout: Any = None) -> Any:
        __tracebackhide__ = True
        calls = self.calls_behind(work)
        if not timeout:
            result = self.wait_for(calls, wait, work)
        else:  # The user has a plan for when it does not finish, so it proves nothing.
            for index, _ in calls:
                self.owed.note_wait(index)
            result = wait(work, timeout)
        for index, call in calls:
            if call.record.op == "recv" and call.record.peer is None:
                self._events.send(Answered(index, call.group.ranks[private.source_of(work)]))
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
            for index, _ in self.calls_behind(work):
                self.owed.settle(index)
        return completed

    def hand_over(self, method: Callable[..., Any], work: Any) -> Any:
        """Hook `get_future` and its like, after which another object waits, perhaps in C++."""
        result, calls = method(work), self.calls_behind(work)
        for issued in calls:
            self.owed.settle(issued.index)
            if not issued.call.backend.host_runs_ahead:
                self._handleless.append((get_ident(), issued))
        if result is not None:
            self.track(result, calls)
        return result

    def chain(self, then: Callable[..., Any], future: Any, callback: Callable[..., Any]) -> Any:
        """Hook `then` and `add_done_callback`. A callback counts as a thread that waits to run."""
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
        calls: list[Issued] = []
        for future in futures:
            calls += self.calls_behind(future)
        self.track(joint, tuple(calls))
        return joint


@waits_for_no_peer
def _wait_on_other_future(wait: Callable[..., Any], future: Any) -> Any:
    __tracebackhide__ = True
    return wait(future)


def _indices(calls: Sequence[Issued]) -> tuple[int, ...]:
    return tuple(issued.index for issued in calls)


private.hide_from_dynamo(Waiting.forget)  # It runs wherever the user's code drops a handle.
