"""The evidence about one run of a world, whether watched live or read from what it left."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from . import backends
from .events import LogEvent
from .findings import Kind, Remark
from .parity import Comparison
from .records import TRANSFERS, CardUse, Caught, Collective, Group, Meeting, Race, Resource, Stack
from .replicas import History
from .verdicts import Verdict


class Status(StrEnum):
    """How far a rank's process has come."""

    STARTING = "starting"
    RUNNING = "running"
    FINISHED = "finished"  # Its test is over, well or badly. The process stays until all are.
    DEAD = "dead"
    UNHEARD = "unheard"  # The logs or dumps have nothing from this rank.


class Ending(StrEnum):
    """Why a run's records end where they do."""

    FINISHED = "finished"  # Every rank got to its end.
    STOPPED = "stopped"  # Cut short, because the verdict was already certain.
    TIMEOUT = "timeout"  # No rank made progress for `Run.ending_seconds`.
    DEADLINE = "deadline"  # The whole test took longer than `Run.ending_seconds`.
    POSTMORTEM = "postmortem"  # Read from the logs or dumps of a job that hung.
    UNDER_WAY = "under way"  # A watched job that still runs, or that was ended from outside.


class Role(StrEnum):
    """What a thread was seen to be doing, as far as a proof of deadlock cares."""

    WAITING = "waiting"  # For a collective, a transfer, a meeting or a resource.
    PARKED = "parked"  # On a lock, with no timeout: only another thread here can wake it.
    SERVICE = "service"  # A library's helper that never communicates.
    ACTIVE = "active"  # Anything else. It may yet issue a call.


@dataclass(frozen=True, slots=True)
class ThreadState:
    """One thread of a rank, as a look saw it."""

    name: str
    role: Role
    stack: Stack = ()  # The user's frames.
    inside: Stack = ()  # The library frames below them.
    records: tuple[int, ...] = ()  # It waits for all of these, by index.
    meeting: int | None = None  # The one that it waits in, by its index in the rank's meetings.
    # It is handing its records to NCCL, which may have to connect first; or it waits for its GPU.
    gpu: Literal["issuing", "syncing"] | None = None
    resource: Resource | None = None  # The lock or key that it waits for.
    gives_up_after: float | None = None  # Seconds, if the program catches this wait's timeout.
    destroying: str | None = None  # The NCCL group whose other members it waits for, to destroy it.


@dataclass(frozen=True, slots=True)
class GpuQueue:
    """What a rank has handed to NCCL, and has not seen end. All are indices into its records."""

    behind: dict[int, tuple[int, ...]] = field(default_factory=dict)  # What each must wait for.
    # These might have ended without all their peers, and are still running long after they began.
    overflowing: tuple[int, ...] = ()
    begun: tuple[int, ...] = ()  # Its recent collectives of that kind that began a while ago.
    holding: tuple[int, ...] = ()  # NCCL has long kept their host inside the call that issues them.


@dataclass(frozen=True)
class Failure:
    """An exception that ended a rank's test."""

    type_name: str
    message: str
    # A skip, an xfail and a rejected example end a test without being errors.
    verb: Literal["fail", "skip", "xfail", "reject"] = "fail"
    when: str = "call"  # pytest's phase, or "clean-up" or "thread" for a pending exception.
    traceback: str = ""
    stack: Stack = ()
    issued: int = 0  # How many records the rank had by then.
    is_peer_failure: bool = False  # The backend's own timeout or lost connection: a symptom.
    finding: Verdict | None = None  # Where it is one of our own errors.


@dataclass(frozen=True)
class DDPSetup:
    """How a DDP model that is waiting for gradients was set up.

    DDP reduces the parameters that were trained when it was made, whatever has changed since.
    """

    stack: Stack = ()  # Where it was made.
    dropped: tuple[str, ...] = ()  # It reduces these, which have since been frozen or removed.
    unreduced: tuple[str, ...] = ()  # These are trained now, and it does not reduce them.
    finds_unused: bool = False


@dataclass
class RankLog:
    """All that is known of one rank. The rules read it, and never change it.

    `records` has the rank's collectives and transfers in the order of issue. Any other field that
    names one of them does so by its index in that list.

    `_supervise.builder` fills a log from a live rank's events, and `_postmortem` from a dead job's
    logs and dumps. It is stored through `_storage.run_schema`.
    """

    rank: int
    status: Status = Status.STARTING
    host: str = ""
    records: list[Collective] = field(default_factory=list)
    # By group, the collectives before the first record: a ring buffer or a log lacks them.
    forgotten: dict[str, int] = field(default_factory=dict)
    meetings: list[Meeting] = field(default_factory=list)
    sources: dict[int, int] = field(default_factory=dict)  # Who answered each any-source receive.
    unwaited: set[int] = field(default_factory=set)  # Async records that nobody waited for.
    waited_at: dict[int, int] = field(default_factory=dict)  # How many records it had by then.
    written_early: set[int] = field(default_factory=set)  # Their input changed before the wait.
    synced: int = 0  # A sync of the whole device has waited for the records before this index.
    abandoned: set[int] = field(default_factory=set)  # Records whose wait timed out.
    dropped: set[int] = field(default_factory=set)  # Transfers whose handle died before a wait.
    destroyed: dict[str, Stack] = field(default_factory=dict)  # By group.
    unused_parameters: tuple[str, ...] = ()  # Those that DDP still expects a gradient for.
    ddp: DDPSetup | None = None  # Of the model that has those.
    steps: int | None = None  # Of all its optimizers. It is told at the end.
    race: Race | None = None  # Its first. Only a virtual GPU can tell.
    peak_gpu_bytes: int | None = None  # The most that it had allocated on a virtual card.
    skipped_assertion: Stack = ()  # Its last `assert_replicated`, in a weightless run.
    injected: list[str] = field(default_factory=list)  # The faults that struck it, as shown.
    killed_on_purpose: bool = False  # One of those was a kill.
    threads: tuple[ThreadState, ...] = ()  # As last seen, the main thread first.
    still: bool = False  # No thread that matters has run between the last two looks.
    provides: tuple[Resource, ...] = ()  # The locks that it holds, and the keys it has lately set.
    private_store: str | None = None  # The address of a store that it has let no outsider reach.
    queue: GpuQueue = field(default_factory=GpuQueue)
    streams_unseen: str | None = None  # Why its waits for the GPU are not followed.
    unrecorded: str | None = None  # Why its recorder gave up. Its later calls are missing.
    unfinished: tuple[int, ...] = ()  # What its GPU had yet to finish at the end, oldest first.
    unstarted: tuple[int, ...] = ()  # Those of them that it had not begun, where that is known.
    starts_unknown: bool = False  # It may not have begun the others either.
    cards: list[CardUse] = field(default_factory=list)
    unrecorded_children: bool = False  # A process below it has made a process group.
    silent: bool = False  # Its node's watcher cannot be heard, so it may be further than it seems.
    held: int | None = None  # The record at which an injected stall is to end the run.
    failure: Failure | None = None
    # The latest that was still being handled, or that ended a thread: `when` says which.
    pending_exception: Failure | None = None
    caught: list[Caught] = field(default_factory=list)  # The first of each class at each line.
    exit_code: int | None = None  # Negative for a signal.
    exit_stack: Stack = ()
    stdout: str = ""
    stderr: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # NCCL's log and dump, by name.

    @property
    def over(self) -> bool:
        """Return whether the rank's test can issue nothing more."""
        return self.status in (Status.FINISHED, Status.DEAD)

    @property
    def waits_in(self) -> list[int]:
        """Return the records that its threads were last seen waiting for."""
        indices: list[int] = []
        for thread in self.threads:
            indices += thread.records
        return indices


@dataclass
class Evidence:
    """What a run's records come from, and what they lack.

    The defaults are those of a run whose ranks were recorded, which lacks nothing.
    """

    source: Literal["ranks", "log", "dump"] = "ranks"
    sizes: dict[str, int] = field(default_factory=dict)  # Of the groups whose size is certain.
    least_sizes: dict[str, int] = field(default_factory=dict)  # By the highest place that spoke.
    # By group and rank, when the stuck call began: in seconds, on that rank's own clock.
    began: dict[tuple[str, int], float] = field(default_factory=dict)
    whole: set[int] = field(default_factory=set)  # Ranks whose records go back to the start.
    unfinished: dict[int, list[int]] = field(default_factory=dict)  # By rank, as its dump has them.
    unstarted: set[int] = field(default_factory=set)  # Ranks whose GPU has begun none of those.
    shows_starts: bool = False  # Every rank that has unfinished calls has begun one of them.
    timeout: float = 0  # In seconds, of the watchdog that timed out. It is 0 if the log shows none.
    # These ranks write to a log that was not given or not readable, so their silence means nothing.
    elsewhere: set[int] = field(default_factory=set)
    anonymous: bool = False  # Nothing says which rank spoke, so the numbers are placeholders.
    numbered: bool = True  # Otherwise the numbers of its collectives are placeholders too.
    events: list[LogEvent] = field(default_factory=list)  # In the order in which they were printed.
    doubts: list[Remark] = field(default_factory=list)  # Any of these makes a finding a suspicion.
    remarks: list[Remark] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)


@dataclass
class Run:
    """One world: its ranks' logs, its groups, the options that it ran with, and how it ended.

    A test, a watched job, a stored artifact, and a dead job's logs or dumps all become one.
    """

    ranks: list[RankLog]  # Indexed by rank. A simulation has only rank 0.
    groups: dict[str, Group] = field(default_factory=dict)
    backend: str = "gloo"
    size: int = 0
    ending: Ending = Ending.FINISHED
    ending_seconds: float = 0  # How long it had stalled or run, if it ended for that. Else 0.
    timeout: float = 0  # The seconds without progress that the run was allowed. It never changes.
    seed: int = 0
    unchecked: frozenset[Kind] = frozenset()  # The kinds of finding that are switched off.
    reused: bool = False  # Its ranks had run an earlier world.
    strict: bool = False  # Its warnings are errors.
    virtual: bool = False  # It ran on virtual GPUs. Reports say so, and no rule asks.
    gloo_by_default: bool = False  # Its backend was "auto", and there were too few GPUs for NCCL.
    weightless: bool = False  # Its GPUs skipped large kernels, so tensors had no values.
    replicas: dict[str, History] = field(default_factory=dict)  # By replica set.
    parity: Comparison | None = None  # With reruns of its program, if that was asked for.
    evidence: Evidence = field(default_factory=Evidence)

    def __post_init__(self) -> None:
        self.size = self.size or len(self.ranks)

    @property
    def semantics(self) -> backends.Backend:
        return backends.named(self.backend)

    @property
    def simulated(self) -> bool:
        return self.semantics.simulated

    @property
    def peak_gpu_bytes(self) -> list[int | None]:
        """For each rank, its peak on a virtual card. It is None if the rank died without a word."""
        return [log.peak_gpu_bytes for log in self.ranks]

    @property
    def is_partial(self) -> bool:
        """Return whether it comes from logs or dumps, which may lack ranks, calls and members."""
        return self.evidence.source != "ranks"

    @property
    def environment(self) -> dict[str, str]:
        return self.evidence.environment or self.ranks[0].environment

    def stands_in_for_nccl(self, group: str) -> bool:
        """Return whether a group ran on gloo only for want of GPUs: nobody asked for gloo."""
        if not self.gloo_by_default or self.groups[group].cpu_only:
            return False
        return not any(each.names_gloo for each in self.groups.values())

    def knows(self, rank: int, group: str) -> bool:
        """Return whether the evidence says how far a rank had come in a group.

        A recorded run always does. Logs and dumps do only if they go back to the rank's start, or
        say how many of its collectives in the group came before.
        """
        if not self.is_partial or rank in self.evidence.whole:
            return True
        return group in self.ranks[rank].forgotten

    def size_of(self, group: str) -> int | None:
        """Return how many members a group has, or None if the evidence does not say."""
        if self.is_partial:
            return self.evidence.sizes.get(group)
        return len(self.groups[group].ranks)

    def unlisted(self, group: str) -> int:
        """Return how many members, at least, cannot be named. A group of one never hangs."""
        size = self.size_of(group) or max(self.evidence.least_sizes.get(group, 0), 2)
        return max(0, size - len(self.groups[group].ranks))

    def lacks_peer(self, record: Collective) -> bool:
        """Return whether the evidence leaves out who a transfer was with."""
        return self.is_partial and record.op in TRANSFERS and record.peer is None

    def excuses(self, log: RankLog) -> bool:
        """Return whether the test killed this rank on purpose, to see how the others cope."""
        return log.killed_on_purpose and Kind.RANK_CRASH in self.unchecked
