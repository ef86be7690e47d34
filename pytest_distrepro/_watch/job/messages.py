"""All that the nodes and the judge say to each other, and the tapes that carry it.

A frame is a 4-byte length and a pickled list of messages. An empty list says "still here".
"""

from __future__ import annotations

import dataclasses
import io
import pickle
import struct
import sys
import time
from enum import Enum, EnumType
from functools import cache
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from ..._attach.tape import Position, TapeReader, TapeWriter
from ..._model.channel import Command, Stream

# Seconds, each by the clock of the one who waits. No node ever reads another's clock.
HEARTBEAT = 1.0
SILENCE = 5.0

_LENGTH = struct.Struct("<I")
_OUR_DATA = tuple(f"pytest_distrepro.{name}." for name in ("_model", "_watch", "_attach"))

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


Report = Hello | Output | Gone | Signalled | Leaving


class Tell(NamedTuple):
    process: int
    command: Command


class AskForStacks(NamedTuple):
    process: int


class Say(NamedTuple):
    text: str


class Found(NamedTuple):
    world: int
    findings: list[dict[str, Any]]  # As in the JSON.


class Resumed(NamedTuple):
    """What was reported as a stall is over."""

    world: int


class Stop(NamedTuple):
    """End the job: at once, or if these processes outlive their launcher's chance to do it."""

    unless_gone: tuple[int, ...] | None = None


class Dismissed(NamedTuple):
    pass


class Resigned(NamedTuple):
    """The judge has saved its state, and is leaving."""


Order = Tell | AskForStacks | Say | Found | Resumed | Stop | Dismissed | Resigned
Message = TypeVar("Message", Report, Order)


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _data_class(module, name)


@cache
def _data_class(module: str, name: str) -> Any:
    if (module, name) == ("builtins", "getattr"):
        return _enum_member  # That is how Python 3.11.0 to 3.11.4 pickle one.
    found = vars(sys.modules[module]).get(name) if module in sys.modules else None
    is_ours = isinstance(found, type) and found.__module__.startswith(_OUR_DATA)
    if is_ours and (issubclass(found, tuple | Enum) or dataclasses.is_dataclass(found)):  # type: ignore[arg-type]
        return found
    raise pickle.UnpicklingError(f"{module}.{name} is not one of distrepro's records")


def _enum_member(enum: EnumType, name: str) -> Any:
    return enum[name]


def load(data: bytes) -> Any:
    """Only our own data classes: a folder may come from anyone, and must not run their code."""
    return _DataUnpickler(io.BytesIO(data)).load()


class Outbox(Generic[Message]):
    def __init__(self, stem: Path) -> None:
        self._tape = TapeWriter(stem)
        self._unsent: list[Message] = []
        self._sent = time.monotonic() - HEARTBEAT

    def put(self, *messages: Message) -> None:
        self._unsent += messages

    def flush(self) -> None:
        if self._unsent or time.monotonic() - self._sent >= HEARTBEAT:
            frame, self._unsent = pickle.dumps(self._unsent), []
            self._tape.write(_LENGTH.pack(len(frame)) + frame)
            self._tape.close()
            self._sent = time.monotonic()


class Bookmark(NamedTuple):
    position: Position = Position()
    partial: bytes = b""  # The start of a frame that has yet to arrive whole.


class Inbox(Generic[Message]):
    def __init__(self, stem: Path, bookmark: Bookmark | None = None) -> None:
        position, self._partial = bookmark or Bookmark()
        self.tape = TapeReader(stem, position)
        self.bytes_read = 0
        self._heard = self._listened = time.monotonic()

    @property
    def bookmark(self) -> Bookmark:
        return Bookmark(self.tape.position, self._partial)

    @property
    def silent(self) -> bool:
        """As of the last read, so that a pause of the reader's own is not held against it."""
        return self._listened - self._heard > SILENCE

    def read(self) -> list[Message]:
        self._listened = time.monotonic()
        if not (new := self.tape.read()):
            return []
        self._heard = time.monotonic()
        self.bytes_read += len(new)
        data, start, messages = self._partial + new, 0, []
        while (body := start + _LENGTH.size) <= len(data):
            end = body + _LENGTH.unpack_from(data, start)[0]
            if end > len(data):
                break
            messages += load(data[body:end])
            start = end
        self._partial = data[start:]
        return messages
