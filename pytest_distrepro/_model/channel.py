"""All that a rank and its supervisor say to each other.

A rank appends events to a file: that never blocks, wakes nobody, and survives the rank. An event
is a 4-byte number. If that is negative, a pickle of that length follows; otherwise the rank has
issued again the record that it defined under that number. Commands come back through a FIFO.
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
from .records import CardUse, Collective, Group, Meeting, Resource, Stack
from .replicas import Roster, Snapshot, Value
from .run import GpuQueue, ThreadState
from .spec import WorldSpec

Stream = Literal["events", "stdout", "stderr", "faults"]
STREAMS: tuple[Stream, ...] = ("events", "stdout", "stderr", "faults")
MONITOR_FUNCTION = "_answer_commands"  # How a dump shows which thread is ours.
MONITOR_THREAD = "distrepro monitor"
CANNOT_WRITE = 114  # The exit status of a rank whose events do not fit on the disk.
# Distinct records that a rank may repeat by number. Past this, keeping them would be a leak.
MOST_REPEATABLE = 20_000
_NUMBER = struct.Struct("<i")


def stream_path(folder: Path, rank: int, stream: Stream | Literal["commands"]) -> Path:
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
    """New bytes from a rank. Its "exit" has the code in decimal, and follows all else."""

    rank: int
    stream: Stream | Literal["exit"]
    data: bytes


class Identity(NamedTuple):
    """Which rank a process is. It is an event only from those that we did not start."""

    rank: int
    size: int


class Unrepeated(NamedTuple):
    """A record that gets no number, because its tag makes it unlikely to be issued again."""

    record: Collective


class Withdrawn(NamedTuple):
    """The backend refused the last record's arguments, so it was never issued."""


class Changed(NamedTuple):
    """New values for fields of the rank's log."""

    fields: dict[str, Any]


class Answered(NamedTuple):
    record: int
    source: int


class Dropped(NamedTuple):
    record: int


class Abandoned(NamedTuple):
    records: tuple[int, ...]


class Destroyed(NamedTuple):
    group: str
    stack: Stack


class Injected(NamedTuple):
    fault: str


class Compared(NamedTuple):
    """The rank's side of `assert_same_on_all_ranks`."""

    records: list[Collective]


class Asserted(NamedTuple):
    """The rank's side of `assert_replicated`."""

    meeting: Meeting
    values: list[Value]


class Seen(NamedTuple):
    """The answer to a `Look`."""

    threads: tuple[ThreadState, ...]
    still: bool
    queue: GpuQueue = GpuQueue()
    provides: tuple[Resource, ...] = ()
    private_store: str | None = None


class Note(NamedTuple):
    """From the body to whoever launched it. The supervisor only passes it on."""

    topic: str
    content: Any


LEFTOVERS = "leftovers"  # The topic of a reusable rank's last note.


class Leftovers(NamedTuple):
    """What a body has left behind in its process."""

    obstacle: str | None  # Why the process can run no other world, if so.
    changed_groups: bool


Event = (
    Collective
    | Group
    | Meeting
    | Identity
    | Unrepeated
    | Withdrawn
    | Changed
    | Answered
    | Dropped
    | Abandoned
    | CardUse
    | Destroyed
    | Injected
    | Compared
    | Asserted
    | Roster
    | Snapshot
    | Seen
    | Note
)


class Look(NamedTuple):
    last: bool = False  # The rank is about to be ended, so looking may disturb it.


class ReplicaCheck(NamedTuple):
    finding: Finding | None


class Again(NamedTuple):
    """Become a rank of the next world."""

    start: RankStart
    number: int  # How many worlds the process has run.
    rejoin: bool  # Destroy every group first. Otherwise the default one serves again.
    preload: bytes | None  # A pickled function that does the imports which this world adds.


class Release(NamedTuple):
    """Tells a finished rank to let go of NCCL groups that its peers are destroying."""

    groups: frozenset[str]


Command = Look | ReplicaCheck | Release | Again


def framed(pickled: bytes) -> bytes:
    return _NUMBER.pack(-len(pickled)) + pickled


@cache
def _nowhere() -> int:
    return os.open(os.devnull, os.O_WRONLY)


class EventWriter:
    def __init__(self, path: Path) -> None:
        self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        # A rank's own children, such as a DataLoader's workers, are not that rank.
        os.register_at_fork(after_in_child=self._mute)

    def _mute(self) -> None:
        self._fd = _nowhere()

    def close(self) -> None:
        """What is sent after this is dropped."""
        descriptor = self._fd
        self._mute()
        os.close(descriptor)

    def send(self, event: Event) -> None:
        self._write(framed(pickle.dumps(event)))

    def repeat(self, number: int) -> None:
        """Issue again the nth record sent, counted from 0."""
        self._write(_NUMBER.pack(number))

    def _write(self, data: bytes) -> None:
        os.write(self._fd, data)


class EventReader:
    def __init__(
        self,
        shared: dict[Any, Any],
        load: Callable[[bytes], Any] = pickle.loads,
        defined: dict[int, Collective] | None = None,
        buffer: bytearray | None = None,
    ) -> None:
        """With the `defined` and the `buffer` of another reader, it goes on from there."""
        self._load = load
        self._shared = shared  # Equal records of all ranks become one object, and so do stacks.
        self._defined = {} if defined is None else defined
        self._buffer = bytearray() if buffer is None else buffer

    def feed(self, data: bytes) -> Iterator[Event]:
        buffer, position = self._buffer, 0
        buffer += data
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

    def _share(self, event: Event) -> Event:
        if isinstance(event, Unrepeated):
            self._share_fields(event.record)
            return event.record
        if not isinstance(event, Collective):
            return event
        self._share_fields(event)
        record: Collective = self._shared.setdefault(event, event)
        number = next(reversed(self._defined), -1) + 1
        self._defined[number] = record
        self._defined.pop(number - 2 * MOST_REPEATABLE, None)
        return record

    def _share_fields(self, record: Collective) -> None:
        for name in ("op", "group", "dtype", "phase", "stack", "params", "device", "issuer"):
            value = getattr(record, name)
            object.__setattr__(record, name, self._shared.setdefault(value, value))
