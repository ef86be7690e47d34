"""What a rank's Python reads that could differ between ranks, and how a rerun changes it.

A *read* is a moment at which something reaches Python that the program may branch on: a tensor's
value, the clock, a file's existence. A possible event, such as a signal or an error, counts too.

A read is changed at its *source*. For the clock, that is the read itself. For `if loss.isnan():`
it is the operator that computed `loss`. All that the program derives from the loss, and all that
it sends to other ranks, then agrees with the changed answer.
"""

from __future__ import annotations

from enum import Enum, StrEnum, auto
from typing import NamedTuple

from .records import Frame, Stack

TOPIC = "reads"  # The topic of the notes that hold a `ReadLogPart`.
PRAGMA = "distrepro: no explore"  # In a comment, it keeps a line's reads from being changed.
MOST_COMPARED = 256  # A site's origins are kept this many times, and only those can be changed.


class ReadKind(StrEnum):
    VALUE = auto()  # A tensor's values reach Python or numpy.
    SIZE = auto()  # An operator's result has a size that follows from values.
    CLOCK = auto()
    FILE = auto()
    MEMORY = auto()
    RANDOM = auto()
    LOADER = auto()  # A stream gives another batch.
    SIGNAL = auto()  # A handler is installed, and could run now.
    ALLOCATION = auto()  # A large operator could run out of memory.
    IO = auto()  # A call could fail to read, write or parse.


POSSIBLE_EVENTS = frozenset({ReadKind.SIGNAL, ReadKind.ALLOCATION, ReadKind.IO})


class Answer(StrEnum):
    """What a source may be made to give instead."""

    NAN = auto()
    LARGE = auto()
    LOW = auto()  # Zero, or far below it if the value can be negative.
    LOWEST = auto()  # The low end of the range that it is drawn or chosen from.
    HIGHEST = auto()
    DOUBLED = auto()  # Twice the highest, for a quantity such as a length.
    ALL_EQUAL = auto()  # This and the next are for a comparison, as of predictions with labels.
    NONE_EQUAL = auto()
    LATER = auto()
    OPPOSITE = auto()
    SCARCE = auto()
    HALVED = auto()
    HAPPENS = auto()  # The stream ends, the signal comes, or the error is raised.
    MISSING = auto()  # The error is that a file does not exist.


class Point(NamedTuple):
    """Names one moment of a rank, in the same way in every run and on every rank."""

    site: int  # A hash of the call stack and of what is called.
    visit: int  # How often the rank has been at this site, counted from 1.


class Source(NamedTuple):
    point: Point
    stack: Stack
    # A number among these is one that the program compares the source with.
    answers: tuple[Answer | float, ...]
    is_exchanged: bool = False  # It reaches the read through a collective.


class Read(NamedTuple):
    kind: ReadKind
    point: Point
    stack: Stack
    sources: tuple[Source, ...]  # There are none if it follows from constants and received data.
    # A hash of how the answer came about, which is equal on ranks that are sure to agree on it.
    # None is equal to nothing: no two ranks have the same clock.
    origin: int | None = None
    name: str = ""  # The function, file or signal.


class Change(NamedTuple):
    """Asks some ranks to give another answer at a source."""

    ranks: tuple[int, ...]
    site: int
    visits: range
    answer: Answer | float


class Applied(NamedTuple):
    """A rank has carried out a change for the first time."""

    change: Change
    value: float | None = None  # What it wrote into a tensor.


class Line(NamedTuple):
    """The main thread starts a line of the user's own code."""

    file: str
    line: int
    function: str


class Mark(Enum):
    ENTER = auto()  # The main thread enters or resumes a function of the user's.
    LEAVE = auto()
    CALL = auto()  # The rank issues a collective or a transfer.


Step = Read | Applied | Line | Mark


class ReadLogPart(NamedTuple):
    """What a rank has logged since it last sent a part."""

    steps: list[Step]
    origins: dict[Point, int]  # The origin of each source. See `Read.origin`.


class Branch(NamedTuple):
    """What one rank did after a line at which two ranks went different ways."""

    next_line: Frame | None  # None if it left the function.
