"""All that the nodes and the coordinator say to each other, and the tapes that carry it.

A frame is a 4-byte length and a pickled list of messages. An empty list says "still here".
"""

from __future__ import annotations

import pickle
import struct
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from .._attach.tape import Position, SegmentReader, SegmentWriter
from .._model.channel import Look, Stream
from .._storage.schemas import Load
from .._supervise.clock import Clock

# Seconds, each by the clock of the one who waits. No node ever reads another's clock.
HEARTBEAT = 1.0
SILENCE = 5.0

_LENGTH = struct.Struct("<I")

# In place of an exit code.
UNEXPLAINED = 256
STOPPED_RECORDING = 257


class Hello(NamedTuple):
    host: str


class Output(NamedTuple):
    process: int  # Counted on its node. A process gets a new number in each world that it joins.
    stream: Stream
    data: bytes


class Gone(NamedTuple):
    process: int
    code: int  # Negative for a signal.


class Signalled(NamedTuple):
    """The job has been asked to end, so what dies from now on is no fault."""


class Leaving(NamedTuple):
    """The node's command has exited. It waits to be dismissed."""


NodeMessage = Hello | Output | Gone | Signalled | Leaving


class Tell(NamedTuple):
    process: int
    look: Look


class AskForStacks(NamedTuple):
    process: int


class Say(NamedTuple):
    text: str


class Found(NamedTuple):
    world: int
    findings: list[dict[str, Any]]  # As in the JSON.


class Retracted(NamedTuple):
    """What was reported of a world has turned out to be no fault."""

    world: int
    is_divergence: bool  # Otherwise it was a stall, with whatever was reported beside it.


class Stop(NamedTuple):
    """End the job: at once, or if these processes outlive their launcher's chance to do it."""

    unless_gone: tuple[int, ...] | None = None


class Dismissed(NamedTuple):
    pass


class Resigned(NamedTuple):
    """The coordinator has saved its state, and is leaving."""


Order = Tell | AskForStacks | Say | Found | Retracted | Stop | Dismissed | Resigned
Message = TypeVar("Message", NodeMessage, Order)


class Outbox(Generic[Message]):
    def __init__(self, stem: Path, clock: Clock) -> None:
        self._clock = clock
        self._tape = SegmentWriter(stem)
        self._unsent: list[Message] = []
        self._sent = self._clock.now() - HEARTBEAT

    def put(self, *messages: Message) -> None:
        self._unsent += messages

    def flush(self) -> None:
        if self._unsent or self._clock.now() - self._sent >= HEARTBEAT:
            frame, self._unsent = pickle.dumps(self._unsent), []
            self._tape.write(_LENGTH.pack(len(frame)) + frame)
            self._tape.close()
            self._sent = self._clock.now()


class Bookmark(NamedTuple):
    position: Position = Position()
    partial: bytes = b""  # The start of a frame that has yet to arrive whole.


class Inbox(Generic[Message]):
    def __init__(
        self, stem: Path, load: Load, clock: Clock, bookmark: Bookmark | None = None
    ) -> None:
        self._load, self._clock = load, clock
        position, self._partial = bookmark or Bookmark()
        self.tape = SegmentReader(stem, position)
        self.bytes_read = 0
        self._heard = self._listened = self._clock.now()

    @property
    def bookmark(self) -> Bookmark:
        return Bookmark(self.tape.position, self._partial)

    @property
    def silent(self) -> bool:
        """As of the last read, so that a pause of the reader's own is not held against it."""
        return self._listened - self._heard > SILENCE

    def read(self) -> list[Message]:
        self._listened = self._clock.now()
        if not (new := self.tape.read()):
            return []
        self._heard = self._clock.now()
        self.bytes_read += len(new)
        data, start, messages = self._partial + new, 0, []
        while (body := start + _LENGTH.size) <= len(data):
            end = body + _LENGTH.unpack_from(data, start)[0]
            if end > len(data):
                break
            messages += self._load(data[body:end])
            start = end
        self._partial = data[start:]
        return messages
