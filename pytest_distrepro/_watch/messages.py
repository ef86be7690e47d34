"""All that the nodes and the coordinator say to each other, and how it is written on a tape.

A tape carries frames. Each is a 4-byte length and a pickled list of messages. A sender that has
nothing to say writes an empty list every second, as its heartbeat.
"""

from __future__ import annotations

import pickle
import struct
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from .._attach.tape import SegmentReader, SegmentWriter, TapePosition
from .._model.channel import StateRequest, StreamName
from .._model.findings import Kind
from .._storage.schemas import Loader
from .._supervise.clock import Clock

# Both are in seconds, by the clock of the node that waits. No node ever reads another's clock.
HEARTBEAT = 1.0
SILENCE = 5.0  # A sender that is not heard for this long is taken to be dead or cut off.

# The watcher is not the parent of the ranks, so it often has one of these in place of an exit code.
UNEXPLAINED = 256
STOPPED_RECORDING = 257

_LENGTH = struct.Struct("<I")


class Hello(NamedTuple):
    """A node's first message."""

    host: str


class Output(NamedTuple):
    """New bytes from a process on the node."""

    process: int  # Counted on its node. A process gets a new number in each world that it joins.
    stream: StreamName
    data: bytes


class Gone(NamedTuple):
    """A process has ended, or will write nothing more for its world."""

    process: int
    code: int  # Negative for a signal.


class Signalled(NamedTuple):
    """The job has been asked to end, so what dies from now on is no fault."""


class Leaving(NamedTuple):
    """The node's command has exited. The node waits to be dismissed."""


NodeMessage = Hello | Output | Gone | Signalled | Leaving


class AskForState(NamedTuple):
    """Pass this request on to a process."""

    process: int
    request: StateRequest


class AskForStacks(NamedTuple):
    """Make a process that does not answer requests dump its stacks."""

    process: int


class Say(NamedTuple):
    """Print this on standard error."""

    text: str


class Found(NamedTuple):
    """Count these findings in the node's exit status and its JSON."""

    world: int
    findings: list[dict[str, Any]]  # As in the JSON.


class Retracted(NamedTuple):
    """The findings of these kinds in a world have turned out to be no fault."""

    world: int
    kinds: frozenset[Kind]


class CardPeaks(NamedTuple):
    """For the JSON: the most that each rank of a closed world had allocated on its virtual card."""

    by_rank: list[int | None]


class Stop(NamedTuple):
    """End the job, as `--stop` asks."""

    headline: str  # Of the finding that it is ended for.
    # None means at once. Otherwise the launcher first gets a chance to end these processes.
    unless_gone: tuple[int, ...] | None = None


class Dismissed(NamedTuple):
    """No verdict is left to wait for, so the node may exit."""


class Resigned(NamedTuple):
    """The coordinator has saved its state, and is leaving."""


Order = (
    AskForState | AskForStacks | Say | Found | Retracted | CardPeaks | Stop | Dismissed | Resigned
)
_Message = TypeVar("_Message", NodeMessage, Order)


class Outbox(Generic[_Message]):
    """Collects messages, and writes them to a tape as one frame."""

    def __init__(self, stem: Path, clock: Clock) -> None:
        self._clock = clock
        self._tape = SegmentWriter(stem)
        self._unsent: list[_Message] = []
        self._sent_at = clock.now() - HEARTBEAT

    def put(self, *messages: _Message) -> None:
        self._unsent += messages

    def flush(self) -> None:
        """Write the messages that have been put in, or else a heartbeat if one is due."""
        if not self._unsent and self._clock.now() - self._sent_at < HEARTBEAT:
            return
        frame = pickle.dumps(self._unsent)
        self._unsent = []
        self._tape.write(_LENGTH.pack(len(frame)) + frame)
        self._tape.close()
        self._sent_at = self._clock.now()


class Bookmark(NamedTuple):
    """How far a tape has been read. It is saved, so that another node can go on from there."""

    position: TapePosition = TapePosition()
    partial: bytes = b""  # The start of a frame that has yet to arrive whole.


class Inbox(Generic[_Message]):
    """Reads the messages on a tape, and notices when their sender falls silent."""

    def __init__(
        self, stem: Path, load: Loader, clock: Clock, bookmark: Bookmark | None = None
    ) -> None:
        bookmark = bookmark or Bookmark()
        self.tape = SegmentReader(stem, bookmark.position)
        self.bytes_read = 0
        self._partial = bookmark.partial
        self._load = load
        self._clock = clock
        self._heard_at = self._read_at = clock.now()

    @property
    def bookmark(self) -> Bookmark:
        return Bookmark(self.tape.position, self._partial)

    @property
    def is_silent(self) -> bool:
        """Return whether the sender had been silent for too long at the last read.

        It does not go by the present time, since the reader may itself have been held up.
        """
        return self._read_at - self._heard_at > SILENCE

    def read(self) -> list[_Message]:
        """Return the messages of the frames that have arrived whole since the last read."""
        self._read_at = self._clock.now()
        new = self.tape.read()
        if not new:
            return []
        self._heard_at = self._clock.now()
        self.bytes_read += len(new)

        data = self._partial + new
        messages = []
        start = 0
        while (body := start + _LENGTH.size) <= len(data):
            (length,) = _LENGTH.unpack_from(data, start)
            if body + length > len(data):
                break
            start = body + length
            messages += self._load(data[body:start])
        self._partial = data[start:]
        return messages
