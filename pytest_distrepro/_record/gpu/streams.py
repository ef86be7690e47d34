"""Follows which NCCL calls each stream, event and sync has to wait for.

torch says when it records an event, makes a stream wait for one, and syncs. So each stream has a
*frontier*: for each communicator, the last launch that must end before the stream gets further.

    work = all_reduce(x, async_op=True)    NCCL's stream: {default: the all_reduce}
    work.wait()                            this stream waits for its event, and gets that frontier
    x.item()                               the host waits for this stream, so for the all_reduce

None of this asks the GPU anything.
"""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ..._model import backends
from ..._model.backends import Communicator
from ..._model.records import Collective
from ..._torch_private import recording as private

_REMEMBERED = 2048  # Launches on each communicator. CUDA lets a host get only half as far ahead.

Stream = tuple[int, int]  # A card and a handle: every card's default stream has the handle 0.


class Launch(NamedTuple):
    records: tuple[int, ...]  # One call, or a batch.
    behind: tuple[int, ...]
    card: int


Frontier = Mapping[Communicator, Launch]


class Sync(NamedTuple):
    """A thread's latest wait for its GPU. torch does not say when one ends."""

    frontier: Frontier
    place: tuple[CodeType, int] | None  # None on a thread that runs no Python.
    native_id: int

    @property
    def records(self) -> tuple[int, ...]:
        return _records_of(self.frontier)


class _Issuing(threading.local):
    def __init__(self) -> None:
        self.calls: tuple[Collective, tuple[int, ...]] | None = None
        self.events: list[tuple[int, Stream]] = []  # Recorded since it began, or last waited.


def place_of(frame: FrameType | None) -> tuple[CodeType, int] | None:
    return (frame.f_code, frame.f_lasti) if frame else None


_following: Streams | None = None


@cache
def _trace() -> None:
    def forward(method: Callable[..., None], *, syncs: bool) -> Callable[..., None]:
        def callback(*handles: int) -> None:
            if _following is not None and syncs:
                method(_following, *handles, sys._getframe(1).f_back)
            elif _following is not None:
                method(_following, *handles)

        return callback

    orders = Streams.event_record, Streams.event_wait
    syncs = (
        Streams.event_synchronization,
        Streams.stream_synchronization,
        Streams.device_synchronization,
    )
    private.trace_gpu(
        {each.__name__: forward(each, syncs=each in syncs) for each in orders + syncs}
    )


class Streams:
    def __init__(self) -> None:
        self.syncs: dict[int, Sync] = {}  # By thread.
        self._streams: dict[Stream, Frontier] = {}
        self._events: dict[int, Frontier] = {}
        self._launches: dict[Communicator, deque[Launch]] = {}
        self._ended: dict[Communicator, int] = {}  # The last record that a sync has seen end.
        self._issuing = _Issuing()

    def follow(self) -> None:
        """Only once NCCL is used: from then on, torch calls Python at each allocation."""
        global _following
        _trace()
        _following = self

    def launching(
        self, record: Collective, indices: tuple[int, ...], issue: Callable[..., Any], *args: Any
    ) -> Any:
        """Around the call that hands records to NCCL."""
        __tracebackhide__ = True
        self.end_sync()
        issuing = self._issuing
        issuing.calls, issuing.events = (record, indices), []
        try:
            result = issue(*args)
            self._launch()
        finally:
            issuing.calls = None
        return result

    def _launch(self) -> None:
        """torch records the work's end on the stream where it has launched it."""
        issuing = self._issuing
        calls, issuing.calls = issuing.calls, None
        if calls is None or not issuing.events:
            return
        communicator, stream = backends.communicator(calls[0]), issuing.events[-1][1]
        events = [event for event, where in issuing.events if where == stream]
        launches = self._launches.setdefault(communicator, deque(maxlen=_REMEMBERED))
        earlier = dict(self._unended(self._events[events[0]]))
        if launches:
            earlier[communicator] = launches[-1]
        launch = Launch(calls[1], _records_of(earlier), stream[0])
        launches.append(launch)
        self._streams[stream] = frontier = {**earlier, communicator: launch}
        self._events.update(dict.fromkeys(events, frontier))

    def _unended(self, frontier: Frontier) -> Iterator[tuple[Communicator, Launch]]:
        for communicator, launch in frontier.items():
            if launch.records[-1] > self._ended.get(communicator, -1):
                yield communicator, launch

    def event_record(self, event: int, handle: int) -> None:
        stream = private.current_card(), handle
        self._events[event] = self._streams.get(stream, {})
        if self._issuing.calls:
            self._issuing.events.append((event, stream))

    def event_wait(self, event: int, handle: int) -> None:
        self._issuing.events.clear()
        if awaited := self._events.get(event):
            stream = private.current_card(), handle
            frontier = dict(self._unended(self._streams.get(stream, {})))
            for communicator, launch in self._unended(awaited):
                frontier[communicator] = max(launch, frontier.get(communicator, launch))
            self._streams[stream] = frontier

    def event_synchronization(self, event: int, caller: FrameType | None) -> None:
        self._begin_sync(self._events.get(event, {}), caller)

    def stream_synchronization(self, handle: int, caller: FrameType | None) -> None:
        if (calls := self._issuing.calls) and calls[0].op == "barrier":
            self._launch()  # A barrier waits for itself before it returns.
        self._begin_sync(self._streams.get((private.current_card(), handle), {}), caller)

    def device_synchronization(self, caller: FrameType | None) -> None:
        card = private.current_card()
        on_card = {key: launch for key, launch in self._latest().items() if launch.card == card}
        self._begin_sync(on_card, caller)

    def _latest(self) -> Frontier:
        return {key: launches[-1] for key, launches in list(self._launches.items()) if launches}

    def _begin_sync(self, frontier: Frontier, caller: FrameType | None) -> None:
        self.end_sync()
        if unended := dict(self._unended(frontier)):
            sync = Sync(unended, place_of(caller), threading.get_native_id())
            self.syncs[threading.get_ident()] = sync

    def end_sync(self) -> None:
        """This thread has got past its last sync, so what that waited for has ended."""
        if sync := self.syncs.pop(threading.get_ident(), None):
            for communicator, launch in self._unended(sync.frontier):
                self._ended[communicator] = launch.records[-1]

    def last_in(self, group: str) -> tuple[int, ...]:
        return _records_of({key: each for key, each in self._latest().items() if key[0] == group})

    def forget(self, group: str) -> None:
        """Its calls have ended, or been aborted."""
        for communicator, launch in self._latest().items():
            if communicator[0] == group:
                self._ended[communicator] = launch.records[-1]

    def cards(self) -> set[int]:
        return {launch.card for launch in self._latest().values()}

    def behind(self) -> dict[int, tuple[int, ...]]:
        """For each record that no sync has seen end, those that it is queued behind."""
        return {
            index: launch.behind
            for communicator, launches in list(self._launches.items())
            for launch in list(launches)
            if launch.records[-1] > self._ended.get(communicator, -1)
            for index in launch.records
        }


def _records_of(frontier: Frontier) -> tuple[int, ...]:
    return tuple(sorted(index for launch in frontier.values() for index in launch.records))
