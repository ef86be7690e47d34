"""Adds to each look how far this rank's GPU has got, where the order of its calls cannot tell.

Some waits depend on what NCCL does not reveal: the size of its buffers, the order of its ring, and
the algorithm that it picks. So these are observed. A call that goes on for far longer than it would
need by itself is waiting for a peer.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from ..._model import backends
from ..._model.channel import GpuBacklog, StateReply
from ..._model.records import TRANSFERS, UNKNOWN_OP, Collective
from ..._model.run import ThreadState
from ..._postmortem.dumps.unfinished import unfinished_records
from ..._torch_private import nccl
from ..gpu.graphs import Graphs
from ..gpu.polls import Polls
from ..gpu.settings import launches_block
from ..gpu.streams import Launch, Streams
from ..groups import Groups

ASKING_THREAD = "distrepro asking CUDA"

# All in seconds.
_PATIENCE = 1.0  # Asking after an event or a stream can block on CUDA's lock, for ever.
_OVERFLOW = 0.3  # A call that only had to fill NCCL's buffers would have ended long before.
_FRESH = 1.5  # The oldest answer that shows a call to be running now. nccl2 polls every second.
_SETTLED = _FRESH + 0.5  # So a peer's fresh answer is from after this rank's part began.
_LONGEST_CALL = 2.0  # A host that stays longer in NCCL is waiting. Its teardown may sleep for 0.5.
_LONGEST_PAUSE = 5.0

# How many recent calls a peer may still be in. NCCL's buffers let a rank get only 8 ahead.
_MOST_AHEAD = 64

T = TypeVar("T")


def record_at(records: Sequence[Collective], index: int) -> Collective:
    """Return a record from the monitor's thread, or an unknown one if it has been withdrawn.

    The recorder takes its last record back when torch refuses the call, and a look may have seen a
    thread inside that call a moment before.
    """
    try:
        return records[index]
    except IndexError:
        return Collective(UNKNOWN_OP)


class GpuProgress:
    """Follows one rank's GPU from look to look.

    A look must be answered at once, but a question to CUDA can block. So `add_to` only reads what
    is known already, and `prepare_next_look` asks the questions after the answer has been sent.
    """

    def __init__(
        self, records: Sequence[Collective], groups: Groups, streams: Streams, graphs: Graphs
    ) -> None:
        self._records = records
        self._groups = groups
        self._streams = streams
        self._graphs = graphs
        self._asker = Asker()
        self._looked = -math.inf  # When the look before this one was answered.
        self._holding: tuple[int, ...] = ()
        self._drained_at: dict[str, float] = {}  # By group, since when its destroy has no calls.
        # Dumps are costly, so the pause between them doubles for as long as the rank stays still.
        self._next_dump = 0.0
        self._pause = _OVERFLOW

    def add_to(self, seen: StateReply) -> StateReply:
        """Return the answer to a look, with what is known of the GPU. It never blocks."""
        unended = self._streams.unended()
        polls = self._polls(unended)
        overflowing: list[int] = []
        for launch in unended:
            if self._overflows(launch, polls):
                overflowing += launch.records
        begun: list[int] = []
        for launch in self._streams.latest(_MOST_AHEAD):
            if self._has_settled(launch, polls):
                begun += launch.records
        queue = replace(
            seen.queue, overflowing=tuple(overflowing), begun=tuple(begun), holding=self._holding
        )
        threads = tuple(self._in_destroy(thread, unended, polls) for thread in seen.threads)
        self._looked = time.monotonic()
        return seen._replace(threads=threads, queue=queue)

    def _polls(self, unended: Sequence[Launch]) -> Polls:
        def records_start(launch: Launch) -> bool:
            return self._groups.settings(self._first(launch).group).records_starts

        return Polls(unended, self._streams.answers, records_start)

    def _first(self, launch: Launch) -> Collective:
        return record_at(self._records, launch.records[0])

    def _can_finish_alone(self, indices: Sequence[int]) -> bool:
        records = (record_at(self._records, index) for index in indices)
        return any(map(backends.NCCL.can_finish_alone, records))

    def _overflows(self, launch: Launch, polls: Polls) -> bool:
        """Return whether a call that might have ended without its peers is still running."""
        if not self._can_finish_alone(launch.records):
            return False
        polled = polls.of(launch)
        if polled.unended_at is None or polled.ran_for < _OVERFLOW:
            return False
        if self._first(launch).op in TRANSFERS:
            return True
        # Any peer that comes may free a collective, so there an old answer says nothing.
        return time.monotonic() - polled.unended_at < _FRESH

    def _has_settled(self, launch: Launch, polls: Polls) -> bool:
        """Return whether this is a collective in which the peers have had all that it will give."""
        if self._first(launch).op in TRANSFERS or not self._can_finish_alone(launch.records):
            return False
        # The peers' answers to this look all come after our answer to the last one.
        begun_by = polls.of(launch).begun_by
        return begun_by is not None and begun_by < self._looked - _SETTLED

    def _in_destroy(
        self, thread: ThreadState, unended: Sequence[Launch], polls: Polls
    ) -> ThreadState:
        """Say whether a thread that destroys a group waits for its own calls, or for its peers."""
        if thread.destroying is None:
            return thread
        for launch in unended:
            is_own = launch.records[0] in thread.records
            if is_own and polls.of(launch).ended_by is None:
                return replace(thread, destroying=None)
        now = time.monotonic()
        drained_at = self._drained_at.setdefault(thread.destroying, now)
        if now - drained_at < _LONGEST_CALL:
            return replace(thread, destroying=None)
        return replace(thread, records=(), gpu=None)

    def prepare_next_look(self, seen: StateReply) -> None:
        """Ask CUDA what the next look will need. That may take a second, so it follows a look."""
        self._holding = ()
        if not seen.still:
            self._next_dump = 0.0
            self._pause = _OVERFLOW
            return
        if self._graphs.is_capturing:  # Any question would fail the capture.
            return
        self._holding = self._calls_that_hold_their_host()
        is_due = time.monotonic() >= self._next_dump
        if is_due and self._can_finish_alone(tuple(seen.queue.behind)):
            if backends.NCCL.name in self._groups.nccl_backends():
                # Its watchdog skips some start events, and making a dump polls them all.
                self._dump(backends.NCCL.name)
            self._next_dump = time.monotonic() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def _calls_that_hold_their_host(self) -> tuple[int, ...]:
        """Return the records that a thread has long been handing to NCCL, through no backlog.

        With an idle stream, CUDA's launch queue cannot be full. NCCL is then connecting the peers
        for an algorithm that it has not used before. If launches block, there is never a backlog.
        """
        holding: list[int] = []
        for handover in self._streams.handovers():
            if time.monotonic() - handover.since < _LONGEST_CALL:
                continue
            stream = handover.stream
            if launches_block() or (stream and self._asker.ask(partial(nccl.is_idle, *stream))):
                holding += handover.records
        return tuple(holding)

    def flight_recorder(self) -> str:
        """Return torch's own dump as JSON, or "" if there is none to be had."""
        return self._dump(min(self._groups.nccl_backends(), default=backends.NCCL.name))

    def _dump(self, backend: str) -> str:
        if self._graphs.spoil_flight_recorder:
            return ""
        return self._asker.ask(partial(nccl.flight_recorder, backend)) or ""

    def standing(self, dump: str) -> GpuBacklog:
        """Return which calls the GPU has yet to finish. Without the CUDA log, `dump` has to say."""
        if not self._streams.is_following:
            return self._standing_in(dump)
        unended = self._streams.unended()
        polls = self._polls(unended)
        unfinished: set[int] = set()
        unstarted: set[int] = set()
        starts_unknown = False
        for launch in unended:
            polled = polls.of(launch)
            is_queued = not unfinished.isdisjoint(launch.behind)
            if not is_queued and not _is_unfinished(launch, polled.unended_at):
                continue
            unfinished.update(launch.records)
            if is_queued or polled.is_unstarted:
                unstarted.update(launch.records)
            elif polled.begun_by is None:
                starts_unknown = True
        return GpuBacklog(tuple(sorted(unfinished)), tuple(sorted(unstarted)), starts_unknown)

    def _standing_in(self, dump: str) -> GpuBacklog:
        if not dump:
            return GpuBacklog()
        unfinished, started = unfinished_records(dump.encode(), self._records, self._groups.names())
        return GpuBacklog(unfinished, starts_unknown=not started.issuperset(unfinished[:1]))


def _is_unfinished(launch: Launch, unended_at: float | None) -> bool:
    """Return whether a call counts as unfinished, given when it was last found to be so.

    An old answer may count, because torch stops polling a call that has timed out. It does not if
    it came just after the launch, because without a watchdog that may be the only poll.
    """
    if unended_at is None:
        return False
    launched = launch.events[0].time
    return unended_at - launched >= _OVERFLOW or time.monotonic() - unended_at < _OVERFLOW


class Asker:
    """Asks CUDA questions on a thread that may be lost, because they can block for ever."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()  # The monitor may ask just as the main thread ends.

    def ask(self, question: Callable[[], T]) -> T | None:
        """Return the answer, or None if it is late or an earlier question is still unanswered."""
        answers: list[T] = []
        with self._lock:
            if self._thread and self._thread.is_alive():
                return None
            self._thread = threading.Thread(
                target=lambda: answers.append(question()), name=ASKING_THREAD, daemon=True
            )
            self._thread.start()
            self._thread.join(_PATIENCE)
        return answers[0] if answers else None
