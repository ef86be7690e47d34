"""The evidence about one run of a world, whether watched live or read from what it left."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from . import backends
from .findings import Finding, Kind
from .records import Collective, Group, Meeting, Stack


class Status(StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    FINISHED = "finished"  # Its test is over, well or badly. The process stays until all are.
    DEAD = "dead"
    UNHEARD = "unheard"  # The logs or dumps have nothing from this rank.


class Ending(StrEnum):
    FINISHED = "finished"  # Every rank got to its end.
    STOPPED = "stopped"  # Cut short, because the verdict was already certain.
    TIMEOUT = "timeout"  # No progress for `Run.timeout` seconds.
    DEADLINE = "deadline"  # The whole test took longer than `Run.timeout` seconds.
    POSTMORTEM = "postmortem"  # Read from the logs or dumps of a job that hung.


class Role(StrEnum):
    WAITING = "waiting"  # In a collective, transfer or meeting.
    PARKED = "parked"  # On a lock, with no timeout: only another thread here can wake it.
    SERVICE = "service"  # A library's helper that never communicates.
    ACTIVE = "active"


@dataclass(frozen=True, slots=True)
class ThreadState:
    name: str
    role: Role
    stack: Stack = ()  # The user's frames.
    inside: Stack = ()  # The library frames below them.
    records: tuple[int, ...] = ()  # It waits for all of these, by index.
    meeting: int | None = None


@dataclass(frozen=True)
class Failure:
    """An exception that ended a rank's test."""

    type_name: str
    message: str
    # A skip, an xfail and a rejected example end a test without being errors.
    verb: Literal["fail", "skip", "xfail", "reject"] = "fail"
    when: str = "call"
    traceback: str = ""
    stack: Stack = ()
    issued: int = 0  # How many records the rank had by then.
    gave_up: bool = False  # The backend's own timeout or lost connection: a symptom.
    finding: Finding | None = None  # Where it is one of our own errors.


@dataclass
class RankLog:
    rank: int
    status: Status = Status.STARTING
    host: str = ""
    records: list[Collective] = field(default_factory=list)
    # By group, the collectives before the first record: a ring buffer or a log lacks them.
    forgotten: dict[str, int] = field(default_factory=dict)
    meetings: list[Meeting] = field(default_factory=list)
    sources: dict[int, int] = field(default_factory=dict)  # Who answered each any-source receive.
    unwaited: set[int] = field(default_factory=set)  # Async records that nobody waited for.
    dropped: set[int] = field(default_factory=set)  # Transfers whose handle died before a wait.
    destroyed: dict[str, Stack] = field(default_factory=dict)  # By group.
    unused_parameters: tuple[str, ...] = ()  # Those that DDP still expects a gradient for.
    injected: list[str] = field(default_factory=list)
    threads: tuple[ThreadState, ...] = ()  # As last seen, the main thread first.
    still: bool = False  # No thread that matters has run between the last two looks.
    unfinished: tuple[int, ...] = ()  # The oldest records that its GPU has yet to finish.
    held: int | None = None  # The record at which an injected stall is to end the run.
    failure: Failure | None = None
    exit_code: int | None = None  # Negative for a signal.
    exit_stack: Stack = ()
    stdout: str = ""
    stderr: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # NCCL's log and dump, by name.

    @property
    def over(self) -> bool:
        """Whether the rank's test can issue nothing more."""
        return self.status in (Status.FINISHED, Status.DEAD)


@dataclass
class Run:
    ranks: list[RankLog]  # Indexed by rank. A simulation has only rank 0.
    groups: dict[str, Group] = field(default_factory=dict)
    backend: str = "gloo"
    size: int = 0
    ending: Ending = Ending.FINISHED
    timeout: float = 0
    seed: int = 0
    unchecked: frozenset[Kind] = frozenset()
    virtual: bool = False  # Its GPUs were. Reports say so, and no rule asks.

    def __post_init__(self) -> None:
        self.size = self.size or len(self.ranks)

    @property
    def semantics(self) -> backends.Backend:
        return backends.named(self.backend)

    @property
    def simulated(self) -> bool:
        return self.semantics.simulated

    def excuses(self, log: RankLog) -> bool:
        """Whether the test killed this rank on purpose, to see how the others cope."""
        killed = any(fault.startswith("faults.kill") for fault in log.injected)
        return killed and Kind.RANK_CRASH in self.unchecked
