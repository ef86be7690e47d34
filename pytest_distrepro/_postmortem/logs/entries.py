"""What one log file says, in the order in which it says it."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from ..._model.events import OWN_FAULTS, PEER_FAILURES, FinalOutput, LogEvent, LogEventKind
from ..._model.records import UNKNOWN_OP, Stack
from .speakers import Speaker

# This stands for the number that torch 1 leaves out. It is not 1, as a group's first op is special.
UNNUMBERED = 2
_ERRORS = OWN_FAULTS | PEER_FAILURES | {LogEventKind.FATAL}


@dataclass(slots=True)
class GroupProgress:
    """How far one rank had come in one group, according to an NCCL watchdog."""

    rank: int | None = None  # This is from the `[rank3]:` prefix, which counts over the whole job.
    place: int | None = None  # This is from `[Rank 3]`, which counts within the group.
    group: str | None = None
    label: str = ""
    stuck: int | None = None  # The number of the op that it had not finished.
    op: str = UNKNOWN_OP
    sizes: tuple[int | None, int | None] = (None, None)
    issued: int | None = None
    completed: int | None = None
    timeout: float = 0
    ran: int | None = None  # In milliseconds. Only a repeat of the message has the same.
    timed_out: bool = False  # This is the watchdog's own message, and not a status.
    interrupted: bool = False  # That message tells of an error in the op, and not of a timeout.
    numbered: bool = True
    echo: bool = False  # It is quoted in a later message.
    # If it comes from another rank's desync report, this is that rank's own progress.
    witness: GroupProgress | None = None
    group_size: int | None = None
    stack: Stack = ()
    time: int | None = None
    file: str = ""
    position: int = 0  # It grows along the file.

    @property
    def work(self) -> tuple[object, ...]:
        """A value that is equal for repeats of one timeout message, and for nothing else."""
        return self.place, self.stuck, self.op, self.sizes, self.ran

    @property
    def speaker(self) -> int | None:
        """The rank if it is known, and otherwise the place in the group."""
        return self.place if self.rank is None else self.rank


class ErrorOrigin(Enum):
    """Where an error came from. For a traceback, its outermost frames tell."""

    # It reaches the script's top level, which the traceback of a caught exception seldom does.
    SCRIPT = auto()
    # It begins further in. It was caught there, unless its outer frames have been cut off.
    INNER = auto()
    HELPER = auto()  # It comes from a process that `multiprocessing` has started.
    LAUNCHER = auto()
    NATIVE = auto()  # It is no traceback. C++ or a library printed it.


class LaterProgress(Enum):
    """How much training progress the log shows after an error."""

    NONE = auto()
    BRIEF = auto()  # It could be buffered output, which a process writes as it exits.
    LONG = auto()


@dataclass(eq=False, slots=True)
class LogEntry:
    """An event as it stood in its file. Only other lines may show whose it is."""

    event: LogEvent
    speaker: Speaker
    place: int | None = None  # The speaker's rank in the group that the message is about.
    origin: ErrorOrigin = ErrorOrigin.NATIVE
    launcher: int | None = None  # The process id of the torchrun that reports this end.
    progress: LaterProgress = LaterProgress.NONE
    own_progress: bool = False  # Some of that progress is labelled as this speaker's.
    void: bool = False  # It ended nothing, or another entry stands for it.
    file: str = ""
    position: int = 0

    @property
    def is_error(self) -> bool:
        return self.event.kind in _ERRORS

    @property
    def is_ending(self) -> bool:
        """Whether a launcher or a scheduler says that a process has ended, or has to."""
        kinds = LogEventKind.EXITED, LogEventKind.HOST_OUT_OF_MEMORY, LogEventKind.STOPPED
        return self.event.kind in kinds

    @property
    def is_from_torchrun(self) -> bool:
        """Whether this is torchrun's report of a failed rank, in its log line or its summary."""
        speaker = self.speaker
        return self.event.kind is LogEventKind.EXITED and None not in (speaker.local, speaker.pid)


class NcclWarning(NamedTuple):
    host: str
    text: str


@dataclass(slots=True)
class LaunchNotes:
    """What a stretch of the log says about the job, apart from its failures.

    Such lines can be very many, so all that stand between two other items share one object.
    """

    settings: dict[str, dict[str, None]] = field(default_factory=dict)  # The values, in order.
    group_sizes: dict[str, int] = field(default_factory=dict)
    largest_group: int = 0
    highest_rank: int = 0
    heard: set[int] = field(default_factory=set)  # These ranks or places printed start-up lines.
    stopped: set[int] = field(default_factory=set)  # torchrun sent these processes a signal.
    ranks: dict[int, int] = field(default_factory=dict)  # By process id.
    final_outputs: dict[Speaker, FinalOutput] = field(default_factory=dict)
    warning: NcclWarning | None = None  # Only the first is kept.
    starts: int = 0  # So many torchruns began here.
    one_node: bool = False
    all_nodes: bool = False  # srun or mpirun wrote here, and they gather every node's output.
    uses_gloo: bool = False


class LaunchBoundary(Enum):
    """A place in a log that may part two launches."""

    START = auto()  # A launcher starts.
    SUMMARY = auto()  # A launcher is about to list its failed ranks.
    PROGRESS = auto()  # Training goes on, though a launcher has seen the job end.


Item = GroupProgress | LogEntry | LaunchNotes | LaunchBoundary


@dataclass
class Log:
    name: str
    binary: bool = False
    blank: bool = True
    items: list[Item] = field(default_factory=list)
    boundaries: int = 0  # How many of the items are boundaries.
    _position: int = 0

    @property
    def shows_failure(self) -> bool:
        return any(isinstance(item, GroupProgress | LogEntry) for item in self.items)

    def add(self, item: GroupProgress | LogEntry) -> None:
        self._position += 1
        item.file, item.position = self.name, self._position
        self.items.append(item)

    def add_boundary(self, boundary: LaunchBoundary) -> None:
        if not self.items or self.items[-1] is not boundary:
            self.items.append(boundary)
            self.boundaries += 1

    def notes(self) -> LaunchNotes:
        """Return where to note what the job says about itself at this point."""
        if self.items and isinstance(latest := self.items[-1], LaunchNotes):
            return latest
        notes = LaunchNotes()
        self.items.append(notes)
        return notes
