"""What one log file says, before it is sorted into runs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from ..._model.events import Event
from ..._model.records import UNKNOWN_OP, Stack
from .speakers import Speaker

UNNUMBERED = 2  # Stands for the number that torch 1 leaves out. The first op of a group is special.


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
    completed: int | None = None
    timeout: float = 0
    ran: int | None = None  # Milliseconds. Repeats of a message have the same; other runs not.
    timed_out: bool = False  # The watchdog's own message, as opposed to a status.
    interrupted: bool = False  # That message tells of an error in the op, and not of a timeout.
    numbered: bool = True
    echo: bool = False  # Quoted in a later message.
    witness: Report | None = None  # For a desync report, a rank of the group that it is about.
    group_size: int | None = None
    stack: Stack = ()
    time: int | None = None  # Seconds into the year.
    launch: int = 0  # How many starts and ends of a job the file had shown by then.
    file: str = ""  # These three are as for `Said`.
    position: int = 0
    attempt: int = 0

    @property
    def work(self) -> tuple[object, ...]:
        return self.local, self.stuck, self.op, self.sizes, self.ran


@dataclass(slots=True)
class Said:
    """An event as it stood in its file. Who is behind it may only show in other lines."""

    event: Event
    speaker: Speaker
    place: int | None = None  # The speaker's rank in the group that the message is about.
    void: bool = False  # It ended nothing, or another event stands for it.
    repeated: bool = False  # Several processes may have said it.
    went_on: bool = False  # The job printed its progress afterwards.
    file: str = ""
    position: int = 0  # How many reports came before it.
    attempt: int = 0  # How often the file had shown the job start again by then.


class Warned(NamedTuple):
    host: str
    text: str
    position: int
    launch: int


@dataclass
class StartUp:
    """What a job printed as it started."""

    settings: dict[str, dict[str, None]] = field(default_factory=dict)
    group_sizes: dict[str, int] = field(default_factory=dict)
    largest_group: int = 0
    highest_rank: int = 0
    workers: set[int] = field(default_factory=set)  # The pids of ranks that a launcher stopped.
    ranks: dict[int, int] = field(default_factory=dict)  # By pid.
    one_node: bool = False
    attempt: int = 0


@dataclass
class Log:
    name: str
    binary: bool
    blank: bool = True
    reports: list[Report] = field(default_factory=list)
    said: list[Said] = field(default_factory=list)
    # By the number of reports before them, and by attempt.
    launches: dict[tuple[int, int], StartUp] = field(default_factory=dict)
    warnings: dict[tuple[int, int], Warned] = field(default_factory=dict)  # By position and launch.
    attempt: int = 0  # So far, while it is being read.

    def launch(self) -> StartUp:
        """Where to note what the job says about itself at this point."""
        key = len(self.reports), self.attempt
        if key not in self.launches:
            self.launches[key] = StartUp(attempt=self.attempt)
        return self.launches[key]

    def note(self, said: Said) -> Said:
        said.file, said.position, said.attempt = self.name, len(self.reports), self.attempt
        self.said.append(said)
        return said
