"""What one log file says, before it is sorted into runs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from ..._model.records import UNKNOWN_OP, Stack


@dataclass(slots=True)
class Report:
    """How far one rank had come in one group."""

    rank: int | None = None  # From the `[rank3]:` prefix, which is global.
    local: int | None = None  # From `[Rank 3]`, which counts within the group.
    group: str | None = None
    label: str = ""
    stuck: int | None = None  # The number of the op that it had not finished.
    op: str = UNKNOWN_OP
    sizes: tuple[int | None, int | None] = (None, None)
    issued: int | None = None
    timeout: float = 0
    ran: int | None = None  # Milliseconds. Repeats of a message have the same; other runs not.
    timed_out: bool = False  # The watchdog's own message, as opposed to a status.
    echo: bool = False  # Quoted in a later message.
    witness: Report | None = None  # For a desync report, a rank of the group that it is about.
    group_size: int | None = None
    stack: Stack = ()
    time: int | None = None  # Seconds into the year.
    launch: int = 0  # How many starts and ends of a job the file had shown by then.

    @property
    def work(self) -> tuple[object, ...]:
        return self.local, self.stuck, self.op, self.sizes, self.ran


class Raised(NamedTuple):
    rank: int
    type_name: str
    message: str
    position: int  # How many reports came before it.
    launch: int


class Warned(NamedTuple):
    host: str
    text: str
    position: int
    launch: int


class Death(NamedTuple):
    """The rank that torchrun's summary gives as the root cause."""

    rank: int
    exit_code: int
    host: str
    time: int


@dataclass
class Launch:
    """What a job printed as it started."""

    settings: dict[str, dict[str, None]] = field(default_factory=dict)
    group_sizes: dict[str, int] = field(default_factory=dict)
    largest_group: int = 0
    highest_rank: int = 0


@dataclass
class Log:
    name: str
    binary: bool
    length: int = 0
    reports: list[Report] = field(default_factory=list)
    raised: dict[tuple[int, int], Raised] = field(default_factory=dict)  # By rank and launch.
    launches: dict[int, Launch] = field(default_factory=dict)  # By the reports before them.
    warnings: dict[tuple[int, int], Warned] = field(default_factory=dict)  # By position and launch.
    deaths: list[Death] = field(default_factory=list)
    signs: set[str] = field(default_factory=set)  # Of a hang whose messages name no call.
