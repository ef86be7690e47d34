"""All that a rank and its supervisor say to each other.

A rank sends *events* by appending them to a file. That never blocks, wakes nobody, and survives the
rank. The supervisor sends *commands* back through a FIFO.

Each event begins with a 4-byte number. If that is negative, a pickle of that length follows. A
training loop issues the same few records again and again, so each `Collective` that is sent as a
pickle gets the next number, from 0. To issue it again, the rank sends only that number.

To add an event, define it here, list it in `RankEvent`, and apply it in `_supervise/builder.py`. If
it holds the index of a record, also renumber it in `_watch/forgetting.py`.
"""

from __future__ import annotations

import os
import pickle
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .findings import Finding
from .records import CardUse, Caught, Collective, Group, Meeting, Race, Resource, Stack
from .replicas import ReplicaSet, Snapshot, Value
from .run import DDPSetup, Failure, GpuQueue, ThreadState
from .spec import WorldSpec

StreamName = Literal["events", "stdout", "stderr", "faults"]
STREAMS: tuple[StreamName, ...] = ("events", "stdout", "stderr", "faults")
MONITOR_FUNCTION = "_answer_commands"  # How a dump shows which thread is ours.
MONITOR_THREAD = "distrepro monitor"
CANNOT_WRITE = 114  # The exit status of a rank whose events do not fit on the disk.
# Distinct records that a rank may repeat by number. Past this, keeping them would be a leak.
MOST_REPEATABLE = 20_000
_NUMBER = struct.Struct("<i")


def stream_path(folder: Path, rank: int, stream: StreamName | Literal["commands"]) -> Path:
    return folder / f"{rank}.{stream}"


@dataclass(frozen=True)
class RankStart:
    """What a new process needs to become one rank."""

    rank: int
    spec: WorldSpec
    body: bytes  # A pickled function of the `Rank`.
    folder: Path  # Holds the streams.
    cuda_log_folder: Path  # Has the library that follows the rank's streams, if it has GPUs.
    shared_dir: Path
    cwd: Path
    variables: dict[str, str | None]  # Set after the fork. None removes one.
    gpu: int = 0  # The rank's CUDA device index, on NCCL.
    reusable: bool = False  # It may be asked to run another world after this one.


class Chunk(NamedTuple):
    """New bytes from one of a rank's streams. An "exit" holds the exit code, and comes last."""

    rank: int
    stream: StreamName | Literal["exit"]
    data: bytes


class Identity(NamedTuple):
    """Which rank a process is. Only a process that we did not start has to say so."""

    rank: int
    size: int


class Unrepeated(NamedTuple):
    """A record that gets no number, because its tag makes it unlikely to be issued again."""

    record: Collective


class Withdrawn(NamedTuple):
    """The backend refused the last record's arguments, so it was never issued."""


class Answered(NamedTuple):
    """A receive from any source has got its message, from the rank `source`."""

    record: int
    source: int


class Dropped(NamedTuple):
    """The handle of a transfer was freed before anybody waited for it."""

    record: int


class Abandoned(NamedTuple):
    """A wait for these records has timed out."""

    records: tuple[int, ...]


class Destroyed(NamedTuple):
    """The rank is destroying a group."""

    group: str
    stack: Stack


class Injected(NamedTuple):
    """One of the test's faults, or its jitter, has struck this rank."""

    fault: str  # As reports show it.
    kills: bool = False


class Held(NamedTuple):
    """An injected stall holds the rank at this record, and may end the run before its timeout."""

    record: int


class Started(NamedTuple):
    """The rank is about to run the user's code."""

    environment: dict[str, str]  # As in `EnvironmentRead`.


class Finished(NamedTuple):
    """The rank's test or script is over, well or badly."""


class Failed(NamedTuple):
    """An exception has ended the rank's test or script."""

    failure: Failure


class ExceptionPending(NamedTuple):
    """An exception is still being handled, or has ended a thread, and may never reach the top."""

    failure: Failure


class Exiting(NamedTuple):
    """The rank is about to call `os._exit`."""

    stack: Stack


class RecordingStopped(NamedTuple):
    """The recorder has given up, so the rank's later calls will be missing."""

    reason: str


class StreamsUnseen(NamedTuple):
    """The recorder cannot follow what the rank's threads and streams wait for on its GPU."""

    reason: str


class ChildrenUnrecorded(NamedTuple):
    """A process below the rank has made a process group of its own."""


class EnvironmentRead(NamedTuple):
    """The versions, devices and variables that the rank runs with."""

    environment: dict[str, str]


class FilesCollected(NamedTuple):
    """NCCL's log and the flight recorder's dump, by the names under which they are kept."""

    files: dict[str, str]


class ThreadsSeen(NamedTuple):
    """The threads of a last look, sent ahead of its reply in case the rest of that look blocks."""

    threads: tuple[ThreadState, ...]


class StepsCounted(NamedTuple):
    """How many steps all of the rank's optimizers have taken, at its end."""

    steps: int


class PeakMeasured(NamedTuple):
    """The most bytes that the rank has had allocated on a virtual card."""

    size: int


class AssertionSkipped(NamedTuple):
    """The rank called `assert_replicated` here, in a weightless run."""

    stack: Stack


class GradientsMissing(NamedTuple):
    """A DDP model still expects gradients for these parameters."""

    parameters: tuple[str, ...]
    ddp: DDPSetup | None


class WaitsListed(NamedTuple):
    """How the rank has waited for its asynchronous calls, at its end. `RankLog` has the details."""

    unwaited: set[int]
    waited_at: dict[int, int]
    written_early: frozenset[int] = frozenset()
    synced: int = 0


class GpuBacklog(NamedTuple):
    """The records that the rank's GPU had yet to finish at the end. `RankLog` has the details."""

    unfinished: tuple[int, ...] = ()
    unstarted: tuple[int, ...] = ()
    starts_unknown: bool = False


class Compared(NamedTuple):
    """The rank's side of `assert_same_on_all_ranks`."""

    records: list[Collective]


class Asserted(NamedTuple):
    """The rank's side of `assert_replicated`."""

    meeting: Meeting
    values: list[Value]


class StateReply(NamedTuple):
    """The answer to a `StateRequest`. `RankLog` describes the fields."""

    threads: tuple[ThreadState, ...]
    still: bool
    queue: GpuQueue = GpuQueue()
    provides: tuple[Resource, ...] = ()
    private_store: str | None = None


class Note(NamedTuple):
    """A message from a rank's body to whoever launched it. The supervisor only passes it on."""

    topic: str
    content: Any


LEFTOVERS = "leftovers"  # The topic of a reusable rank's last note.


class Leftovers(NamedTuple):
    """What a body has left behind in its process."""

    obstacle: str | None  # Why the process can run no other world, if so.
    changed_groups: bool


RankEvent = (
    Collective
    | Group
    | Meeting
    | Identity
    | Unrepeated
    | Withdrawn
    | Answered
    | Dropped
    | Abandoned
    | CardUse
    | Destroyed
    | Injected
    | Held
    | Started
    | Finished
    | Failed
    | ExceptionPending
    | Exiting
    | RecordingStopped
    | StreamsUnseen
    | ChildrenUnrecorded
    | Race
    | Caught
    | EnvironmentRead
    | FilesCollected
    | ThreadsSeen
    | StepsCounted
    | PeakMeasured
    | AssertionSkipped
    | GradientsMissing
    | WaitsListed
    | GpuBacklog
    | Compared
    | Asserted
    | ReplicaSet
    | Snapshot
    | StateReply
    | Note
)


class StateRequest(NamedTuple):
    """Asks a rank what its threads and its GPU are waiting for."""

    last: bool = False  # The rank is about to be ended, so looking may disturb it.


class ReplicaCheck(NamedTuple):
    """The outcome of an assertion that all ranks have reached. No finding means that it holds."""

    finding: Finding | None


class Again(NamedTuple):
    """Tells a reused process to become a rank of the next world."""

    start: RankStart
    number: int  # How many worlds the process has run.
    rejoin: bool  # Destroy every group first. Otherwise the default one serves again.
    preload: bytes | None  # A pickled function that does the imports which this world adds.


class Release(NamedTuple):
    """Tells a finished rank to let go of NCCL groups that its peers are destroying."""

    groups: frozenset[str]


Command = StateRequest | ReplicaCheck | Release | Again


def framed(pickled: bytes) -> bytes:
    """Return a pickled event with the number that announces it."""
    return _NUMBER.pack(-len(pickled)) + pickled


@cache
def _nowhere() -> int:
    return os.open(os.devnull, os.O_WRONLY)


class EventWriter:
    """A rank's end of the channel. Each event is one write, so threads do not mix them up."""

    def __init__(self, path: Path) -> None:
        self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        # A rank's own children, such as a DataLoader's workers, are not that rank.
        os.register_at_fork(after_in_child=self._mute)

    def _mute(self) -> None:
        self._fd = _nowhere()

    def close(self) -> None:
        """Close the file. Whatever is sent after this is dropped."""
        descriptor = self._fd
        self._mute()
        os.close(descriptor)

    def send(self, event: RankEvent) -> None:
        self._write(framed(pickle.dumps(event)))

    def repeat(self, number: int) -> None:
        """Issue again the nth record sent, counted from 0."""
        self._write(_NUMBER.pack(number))

    def _write(self, data: bytes) -> None:
        os.write(self._fd, data)


class EventReader:
    """The supervisor's end of one rank's channel.

    The readers of a world share one dictionary, through which equal records, stacks and names of
    all ranks become one object. Given the `defined` records and the `buffer` of another reader, a
    reader goes on where that has left off.
    """

    def __init__(
        self,
        shared: dict[Any, Any],
        load: Callable[[bytes], Any] = pickle.loads,
        defined: dict[int, Collective] | None = None,
        buffer: bytearray | None = None,
    ) -> None:
        self._load = load
        self._shared = shared
        self._defined = {} if defined is None else defined
        self._buffer = bytearray() if buffer is None else buffer

    def feed(self, data: bytes) -> Iterator[RankEvent]:
        """Yield the events that these bytes complete. They may end within an event."""
        buffer = self._buffer
        buffer += data
        position = 0
        while position + _NUMBER.size <= len(buffer):
            (number,) = _NUMBER.unpack_from(buffer, position)
            start = position + _NUMBER.size
            if number >= 0:
                position = start
                yield self._defined[number]
            elif start - number <= len(buffer):
                position = start - number
                yield self._share(self._load(bytes(buffer[start:position])))
            else:
                break
        del buffer[:position]

    def _share(self, event: RankEvent) -> RankEvent:
        """Return the one object for a new record, and give it the next number."""
        if isinstance(event, Unrepeated):
            self._share_fields(event.record)
            return event.record
        if not isinstance(event, Collective):
            return event
        self._share_fields(event)
        record: Collective = self._shared.setdefault(event, event)
        number = next(reversed(self._defined), -1) + 1
        self._defined[number] = record
        # The rank has long since emptied its own cache of the oldest, and will not repeat it.
        self._defined.pop(number - 2 * MOST_REPEATABLE, None)
        return record

    def _share_fields(self, record: Collective) -> None:
        for name in ("op", "group", "dtype", "phase", "stack", "params", "device", "issuer"):
            value = getattr(record, name)
            object.__setattr__(record, name, self._shared.setdefault(value, value))
