"""Works out which NCCL calls each stream, event and waiting thread has to wait for.

`cuda_log` says when torch records an event, makes a stream wait for one, and syncs. So each stream
has a *frontier*: for each communicator, the last launch that must end before the stream goes on.

    work = all_reduce(x, async_op=True)    NCCL's stream: {default: the all_reduce}
    work.wait()                            this stream waits for its event, and gets that frontier
    x.item()                               the host waits for this stream, so for the all_reduce

The log is replayed only when somebody asks, which is mostly the monitor's thread. None of this asks
the GPU anything. A frontier may lack a launch, which can cost a proof. It never has one too many.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from ..._model import backends
from ..._model.backends import Communicator
from ..._model.records import Collective
from .cuda_log import CudaEntry, CudaLog, CudaStep, PollAnswers, Recording

# How many launches are kept for each communicator. CUDA lets a host get only half as far ahead.
_REMEMBERED = 2048
# CUDA does not say when a free or an upload waits for the GPU. After these seconds, it does.
_LONGEST_CALL = 2.0

Stream = tuple[int, int]  # A card and a handle: every card's default stream has the handle 0.


class Launch(NamedTuple):
    """A call or a batch that NCCL has put on a stream. Launches sort in the order of issue."""

    records: tuple[int, ...]
    behind: tuple[int, ...]  # The records that must end before it starts.
    card: int
    events: tuple[Recording, ...]  # Those that torch recorded around it, on its stream.


Frontier = Mapping[Communicator, Launch]


class GpuWait(NamedTuple):
    """A thread is inside a CUDA call that returns only once these records have ended."""

    records: tuple[int, ...]
    native_id: int


class _CudaCall(NamedTuple):
    """A call that a thread has entered, and that waits or may wait for the GPU."""

    frontier: Frontier
    native_id: int
    is_device_sync: bool
    unsure_since: float | None  # When it was first seen, if it is one that only may wait.


class _Target(NamedTuple):
    """What the log must know of a call to NCCL. A mark carries its number."""

    communicator: Communicator
    is_barrier: bool


@dataclass
class Handover:
    """A thread is handing records to NCCL."""

    target: _Target
    since: float
    stream: Stream | None = None  # The last one on which it recorded or awaited an event.
    records: list[int] = field(default_factory=list)
    # The events that it has recorded since it began, or since it last made a stream wait.
    events: list[tuple[Recording, Stream]] = field(default_factory=list)


class Streams:
    """The frontiers of one process, kept up to date from its CUDA log.

    The program's threads call only `launching`, which appends marks to the log. Every question
    first replays the entries that are new, under a lock. Without a log, all answers are empty.
    """

    def __init__(self) -> None:
        self._log: CudaLog | None = None
        self._lock = threading.RLock()  # For the replay, and all that follows from it.
        self._targets: list[_Target] = []
        self._target_numbers: dict[tuple[Communicator, bool], int] = {}
        self._streams: dict[Stream, Frontier] = {}
        self._events: dict[int, Frontier] = {}
        self._launches: dict[Communicator, deque[Launch]] = {}
        self._ended: dict[Communicator, int] = {}  # The last record that a sync has seen end.
        self._issuing: dict[int, Handover] = {}  # By thread.
        self._calls: dict[int, _CudaCall] = {}  # By thread.
        self._barriers: dict[int, Frontier] = {}  # By thread, the barrier that it is waiting in.
        self._synced = 0

    @property
    def is_following(self) -> bool:
        return self._log is not None

    def follow(self, log: CudaLog) -> None:
        """Follow the calls from now on. What is in the log already belongs to an earlier world."""
        with self._lock:
            deque(log.read(), maxlen=0)
            self._log = log

    def launching(
        self, record: Collective, indices: tuple[int, ...], issue: Callable[..., Any], *args: Any
    ) -> Any:
        """Call `issue`, which hands the records at `indices` to NCCL, and mark that in the log."""
        __tracebackhide__ = True
        if self._log is None:
            return issue(*args)
        mark, number = self._log.mark, self._target_number(record)
        for index in indices:
            mark(CudaStep.ISSUING, number, index)
        outcome = CudaStep.REFUSED
        try:
            result = issue(*args)
            outcome = CudaStep.ISSUED
        finally:
            mark(outcome, 0, 0)
        return result

    def _target_number(self, record: Collective) -> int:
        """Return the number that stands for a call's communicator in the log."""
        target = backends.communicator(record), record.op == "barrier"
        if target not in self._target_numbers:
            with self._lock:
                self._target_numbers[target] = len(self._targets)
                self._targets.append(_Target(*target))
        return self._target_numbers[target]

    def waits(self) -> dict[int, GpuWait]:
        """Return, by thread, the waits for NCCL calls that are going on inside CUDA."""
        with self._lock:
            self._replay()
            waits = {}
            for thread, call in self._calls.items():
                if call.unsure_since and time.monotonic() - call.unsure_since < _LONGEST_CALL:
                    continue
                if unended := self._unended(call.frontier):
                    waits[thread] = GpuWait(_records_of(unended), call.native_id)
            return waits

    def behind(self) -> dict[int, tuple[int, ...]]:
        """Return, for each record that no sync has seen end, those that it is queued behind."""
        behind = {}
        for launch in self.unended():
            for index in launch.records:
                behind[index] = launch.behind
        return behind

    def unended(self) -> list[Launch]:
        """Return the launches that no sync has seen end, oldest first."""
        with self._lock:
            self._replay()
            unended: list[Launch] = []
            for communicator, launches in self._launches.items():
                for launch in launches:
                    if not self._has_ended(communicator, launch):
                        unended.append(launch)
            return sorted(unended)

    def latest(self, count: int) -> list[Launch]:
        """Return the last `count` launches on each communicator, ended or not."""
        with self._lock:
            self._replay()
            latest: list[Launch] = []
            for launches in self._launches.values():
                latest += islice(reversed(launches), count)
            return latest

    def handovers(self) -> list[Handover]:
        """Return the calls to NCCL that threads are inside."""
        with self._lock:
            self._replay()
            return list(self._issuing.values())

    def answers(self, recording: Recording) -> PollAnswers:
        """Return what torch's polls have found out about one of a launch's events."""
        assert self._log is not None
        return self._log.answers(recording)

    def last_in(self, group: str) -> tuple[int, ...]:
        """Return the records of the last launch on each of a group's communicators."""
        with self._lock:
            self._replay()
            return _records_of(self._latest_in(group))

    def synced(self) -> int:
        """Return the index before which the program's syncs of a whole device have ended calls."""
        with self._lock:
            self._replay()
            return self._synced

    @contextmanager
    def own_syncs(self) -> Iterator[None]:
        """Keep the syncs within the block, which are not the program's, out of `synced`."""
        synced = self.synced()
        yield
        with self._lock:
            self._replay()
            self._synced = synced

    def cards(self) -> set[int]:
        """Return the cards on which each communicator last launched a call."""
        with self._lock:
            self._replay()
            return {launches[-1].card for launches in self._launches.values()}

    def forget(self, group: str) -> None:
        """Note that a group's calls have ended, or have been aborted."""
        with self._lock:
            self._replay()
            self._note_ended(self._latest_in(group))

    def _replay(self) -> None:
        """Apply the entries that the log has gained. The caller holds the lock."""
        if self._log is None:
            return
        for entry in self._log.read():
            match entry.step:
                case CudaStep.RECORD:
                    self._record_event(entry)
                case CudaStep.WAIT:
                    self._wait_for_event(entry)
                case CudaStep.ISSUING:
                    issuing = Handover(self._targets[entry.stream], entry.time)
                    self._issuing.setdefault(entry.thread, issuing).records.append(entry.event)
                case CudaStep.ISSUED:
                    self._launch(entry.thread)
                    self._barriers.pop(entry.thread, None)
                case CudaStep.REFUSED:
                    self._issuing.pop(entry.thread, None)
                    # A barrier may raise after its launch, and its record is then withdrawn.
                    self._note_ended(self._barriers.pop(entry.thread, {}))
                case CudaStep.RETURNED | CudaStep.FAILED:
                    self._leave_call(entry)
                case CudaStep.LOST:
                    self._start_over()
                case _:
                    self._enter_call(entry)

    def _record_event(self, entry: CudaEntry) -> None:
        """Give an event the frontier of the stream that it is recorded on."""
        stream = entry.card, entry.stream
        self._events[entry.event] = self._streams.get(stream, {})
        if issuing := self._issuing.get(entry.thread):
            issuing.events.append((Recording(entry.event, entry.time), stream))
            issuing.stream = stream

    def _wait_for_event(self, entry: CudaEntry) -> None:
        """Merge an event's frontier into that of the stream which waits for it."""
        if issuing := self._issuing.get(entry.thread):
            issuing.events.clear()
            issuing.stream = entry.card, entry.stream
        if awaited := self._events.get(entry.event):
            stream = entry.card, entry.stream
            frontier = self._unended(self._streams.get(stream, {}))
            for communicator, launch in self._unended(awaited).items():
                frontier[communicator] = max(launch, frontier.get(communicator, launch))
            self._streams[stream] = frontier

    def _launch(self, thread: int) -> Frontier:
        """Queue a thread's records on the stream where torch has recorded the end of their work.

        Return a frontier that has only the new launch, or an empty one if nothing was launched.
        """
        issuing = self._issuing.pop(thread, None)
        if issuing is None or not issuing.events:
            return {}
        communicator = issuing.target.communicator
        _, stream = issuing.events[-1]
        recordings = tuple(recording for recording, where in issuing.events if where == stream)
        events = [recording.event for recording in recordings]
        launches = self._launches.setdefault(communicator, deque(maxlen=_REMEMBERED))
        earlier = self._unended(self._events[events[0]])
        if launches:
            earlier[communicator] = launches[-1]
        launch = Launch(tuple(issuing.records), _records_of(earlier), stream[0], recordings)
        launches.append(launch)
        frontier = {**earlier, communicator: launch}
        self._streams[stream] = frontier
        self._events.update(dict.fromkeys(events, frontier))
        return {communicator: launch}

    def _enter_call(self, entry: CudaEntry) -> None:
        """Note which launches a thread waits for in the CUDA call that it has entered."""
        issuing = self._issuing.get(entry.thread)
        if entry.step == CudaStep.STREAM_SYNC and issuing and issuing.target.is_barrier:
            # A barrier waits for itself before it returns.
            self._barriers[entry.thread] = self._launch(entry.thread)
        frontier: Frontier
        if entry.step == CudaStep.EVENT_SYNC:
            frontier = self._events.get(entry.event, {})
        elif entry.step in (CudaStep.STREAM_SYNC, CudaStep.UPLOAD):
            frontier = self._streams.get((entry.card, entry.stream), {})
        else:
            frontier = self._latest_on(entry.card)
        unsure_since = time.monotonic() if entry.step in (CudaStep.UPLOAD, CudaStep.FREE) else None
        is_device_sync = entry.step == CudaStep.DEVICE_SYNC
        self._calls[entry.thread] = _CudaCall(
            frontier, entry.native_id, is_device_sync, unsure_since
        )

    def _leave_call(self, entry: CudaEntry) -> None:
        """Note that a thread has left a CUDA call. If that was a sync, its launches have ended."""
        call = self._calls.pop(entry.thread, None)
        if call and call.unsure_since is None and entry.step == CudaStep.RETURNED:
            self._note_ended(call.frontier)
            if call.is_device_sync and call.frontier:
                self._synced = max(self._synced, _records_of(call.frontier)[-1] + 1)

    def _start_over(self) -> None:
        """Drop all that lost entries may have changed."""
        for known in (self._streams, self._events, self._launches):
            known.clear()
        for by_thread in (self._issuing, self._calls, self._barriers):
            by_thread.clear()

    def _note_ended(self, frontier: Frontier) -> None:
        for communicator, launch in self._unended(frontier).items():
            self._ended[communicator] = launch.records[-1]

    def _has_ended(self, communicator: Communicator, launch: Launch) -> bool:
        return launch.records[-1] <= self._ended.get(communicator, -1)

    def _unended(self, frontier: Frontier) -> dict[Communicator, Launch]:
        return {key: launch for key, launch in frontier.items() if not self._has_ended(key, launch)}

    def _latest_in(self, group: str) -> Frontier:
        latest = {}
        for communicator, launches in self._launches.items():
            if communicator[0] == group:
                latest[communicator] = launches[-1]
        return latest

    def _latest_on(self, card: int) -> Frontier:
        latest = {}
        for communicator, launches in self._launches.items():
            if launches[-1].card == card:
                latest[communicator] = launches[-1]
        return latest


def _records_of(frontier: Frontier) -> tuple[int, ...]:
    records: list[int] = []
    for launch in frontier.values():
        records += launch.records
    return tuple(sorted(records))
