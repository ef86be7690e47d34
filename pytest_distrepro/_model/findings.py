"""A finding: what a rule has found, as data. `_report.wording` puts it into words."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Literal, NamedTuple, Self

from . import errors
from .events import LogEvent
from .reads import Branch, Read
from .records import Access, Caught, Collective, Meeting, Resource, Stack


class Kind(StrEnum):
    """The public name of a finding, and the error or warning that stands for it."""

    COLLECTIVE_MISMATCH = "collective_mismatch", errors.MismatchError
    P2P_MISMATCH = "p2p_mismatch", errors.MismatchError
    FORWARD_ORDER_VIOLATION = "forward_order_violation", errors.MismatchError
    WRONG_DEVICE = "wrong_device", errors.MismatchError
    MISSING_RANK = "missing_rank", errors.DeadlockError
    P2P_DEADLOCK = "p2p_deadlock", errors.DeadlockError
    P2P_HANG_AFTER_ABORT = "p2p_hang_after_abort", errors.DeadlockError
    GROUP_CYCLE = "group_cycle", errors.DeadlockError
    GROUP_CREATION = "group_creation", errors.DeadlockError
    UNUSED_PARAMETER = "unused_parameter", errors.DeadlockError
    STALL = "stall", errors.StallError
    TRANSPORT_STALL = "transport_stall", errors.StallError
    INIT_TIMEOUT = "init_timeout", errors.StallError
    BARRIER_DEADLOCK = "barrier_deadlock", errors.StallError
    LATENT_HANG = "latent_hang", errors.LatentHangError
    RANK_CRASH = "rank_crash", errors.RankCrashError
    RANK_ERROR = "rank_error", errors.DistReproError
    UNIT_IMBALANCE = "unit_imbalance", errors.ImbalanceError
    STREAM_RACE = "stream_race", errors.RaceError
    PARITY_MISMATCH = "parity_mismatch", errors.ParityError
    NCCL_HAZARD = "nccl_hazard", errors.HazardWarning
    UNWAITED_WORK = "unwaited_work", errors.HazardWarning
    NOT_CHECKED = "not_checked", errors.HazardWarning
    REPLICA_DIVERGENCE = "replica_divergence", errors.DivergenceWarning
    NO_TRAINING = "no_training", errors.HazardWarning
    NOT_FINITE = "not_finite", errors.HazardWarning

    raises: type[Exception]

    def __new__(cls, name: str, raises: type[Exception] = errors.DistReproError) -> Self:
        kind = str.__new__(cls, name)
        kind._value_ = name
        kind.raises = raises
        return kind

    @property
    def severity(self) -> Literal["error", "warning"]:
        return "warning" if issubclass(self.raises, Warning) else "error"

    @property
    def error(self) -> type[errors.DistReproError]:
        """Return the exception with which it fails a test, as even a warning may."""
        if issubclass(self.raises, errors.DistReproError):
            return self.raises
        if self is Kind.REPLICA_DIVERGENCE:
            return errors.DivergenceError
        return errors.DistReproError


MISMATCHES = frozenset(kind for kind in Kind if kind.raises is errors.MismatchError)
DEADLOCKS = frozenset(kind for kind in Kind if kind.raises is errors.DeadlockError)
STALLS = frozenset(kind for kind in Kind if kind.raises is errors.StallError)
WARNINGS = frozenset(kind for kind in Kind if kind.severity == "warning")
# The other kinds say that a rank did not run to its end, which can never be a pass. Switching off
# `rank_crash` excuses an injected kill, and no other.
OPTIONAL = MISMATCHES | DEADLOCKS | WARNINGS | {Kind.RANK_CRASH, Kind.STREAM_RACE}


class State(Enum):
    """What a rank did that is neither a collective, a transfer nor a meeting."""

    UNHEARD = auto()
    STARTING = auto()
    OUTSIDE = auto()  # Seen running, and not communicating.
    SYNCING = auto()  # Its host waits for its GPU.
    IDLE = auto()  # Not seen, and its records show nothing unfinished.
    UNKNOWN = auto()  # Nothing says how far it got in this group.
    BEHIND = auto()  # Its peers have finished a collective that it shows as unfinished.
    UNSTARTED = auto()  # Its GPU has not begun the collective.
    FINISHED = auto()
    FAILED = auto()  # Its log has the exception.
    RAISED_EARLIER = auto()  # And was still cleaning up, or lost a thread to it.
    DIED = auto()
    DIED_AFTER_CALL = auto()  # Only its last call shows where.
    DESTROYED_GROUP = auto()
    TRACE_ENDED = auto()
    WRAPPED = auto()  # A model, in DDP or FSDP.
    RAN_BACKWARD = auto()
    STEPPED = auto()  # An optimizer. The site's number is the step's.
    STEPPED_IN_BACKWARD = auto()


class Site(NamedTuple):
    """Where one rank was, and what it did there."""

    rank: int
    act: Collective | Meeting | Resource | Access | Caught | State | LogEvent | Read | Branch
    stack: Stack = ()
    record: int | None = None  # An index into the rank's records.
    number: int | None = None  # Of this collective in its group; for a state, of the last one.


class Topic(Enum):
    """Why a section's sites belong together."""

    PLACE = auto()  # They are where the fault shows.
    PARTING = auto()
    READ = auto()
    BRANCH = auto()
    LAST_BRANCH = auto()  # It changed no call by itself, and no later one was seen.
    CYCLE = auto()
    HELD_UP = auto()
    HOSTS = auto()
    ON_GRADIENTS = auto()
    WAITING_ON_CAUSE = auto()
    STILL_RUNNING = auto()
    LAST_CALL = auto()
    RAISED_EARLIER = auto()
    CAUGHT = auto()
    FIRST_DIFFERENCE = auto()
    AFTERMATH = auto()
    ALSO_LOGGED = auto()


class Section(NamedTuple):
    """Sites that a report shows as one table. It may be of one group, and of one collective."""

    sites: tuple[Site, ...]
    group: str | None = None
    number: int | None = None
    topic: Topic = Topic.PLACE


class Caveat(Enum):
    """What the evidence lacks, or what else a reader must know to weigh a finding."""

    # Of a run that was watched.
    CHECK_SWITCHED_OFF = auto()
    THREAD_COULD_ACT = auto()
    WAIT_UNPROVEN = auto()
    OUTSIDER_COULD_SET_KEY = auto()
    STREAMS_UNSEEN = auto()
    GAVE_UP_WITH = auto()
    MAY_BE_PROGRESSING = auto()
    MAY_BE_MEANT = auto()
    MAY_NOT_JAM = auto()
    CALL_NOT_STARTED = auto()
    START_UNKNOWN = auto()
    HOST_MAY_BE_BLOCKED = auto()
    HOST_HELD_IN_CALL = auto()
    DEPENDS_ON_BUFFERS = auto()
    DEPENDS_ON_RING = auto()
    EXPLORING_SHOWS_WHY = auto()
    NODE_SILENT = auto()
    UNDER_WAY = auto()
    LAST_SEEN = auto()
    EARLY_CALLS_FORGOTTEN = auto()
    STILL_WATCHED = auto()
    WATCHER_SILENT = auto()
    WATCH_GIVEN_UP = auto()
    # Of any dead job.
    SILENT_RANKS = auto()
    LOGGED_ELSEWHERE = auto()
    FILE_UNREAD = auto()
    CALL_NOT_FOUND = auto()
    CALL_NOT_DESCRIBED = auto()
    GROUP_SIZE_UNKNOWN = auto()
    SPLITS_UNKNOWN = auto()
    FIRST_OP_CONNECTS = auto()
    FEW_SEEN_WAITING = auto()
    SPEAKER_UNKNOWN = auto()
    IDLE_AMONG_UNLISTED = auto()
    # Of logs.
    LOG_SHOWS_ONE_GROUP = auto()
    LOG_LACKS_DTYPE = auto()
    DUMPS_LACK_REDUCE_OP = auto()
    LOG_LACKS_PEERS = auto()
    LOG_LACKS_ERROR = auto()
    OUTPUT_MAY_BE_UNRELATED = auto()
    OTHER_ERRORS = auto()
    SENDER_UNKNOWN = auto()
    SILENCE_MAY_BE_WORK = auto()
    LOG_LACKS_GLOBAL_RANKS = auto()
    GROUPS_GUESSED = auto()
    GROUPS_MIXED = auto()
    TIMES_FAR_APART = auto()
    CLOCKS_MAY_DIFFER = auto()
    NCCL_WARNED = auto()
    LOG_LACKS_NUMBERS = auto()
    NUMBERS_OF_UNNAMED_GROUPS = auto()
    NUMBER_OF_A_TRANSFER = auto()
    RANK_GUESSED = auto()
    RANK_UNKNOWN = auto()
    MAY_HAVE_BEEN_CAUGHT = auto()
    PRINTED_AFTER_TIMEOUTS = auto()
    MAY_BE_THE_WATCHDOGS_ABORT = auto()
    PEER_MAY_HAVE_DIED = auto()
    CAUSE_NOT_IN_LOG = auto()
    STACKS_SHOW_ONE_MOMENT = auto()
    TRACEBACKS_LACK_GROUPS = auto()
    TIMEOUT_LACKS_CALL = auto()
    WATCHDOG_MAY_BE_A_VICTIM = auto()
    # Of dumps.
    DUMPS_WRAPPED = auto()
    DUMPS_LACK_TRANSFERS = auto()
    DUMPS_LACK_STREAMS = auto()
    DUMPS_LACK_MEMBERS = auto()
    DUMPS_LACK_COMPLETION = auto()
    DUMPS_OF_DIFFERENT_MOMENTS = auto()
    DUMPS_MAY_BE_OF_A_RUNNING_JOB = auto()
    DUMPS_OLDER = auto()
    DUMP_MAY_BE_EARLY = auto()
    DUMP_MISSING = auto()
    DUMP_DAMAGED = auto()


class Remark(NamedTuple):
    """A caveat as it applies to one finding or run."""

    caveat: Caveat
    ranks: tuple[int, ...] = ()
    values: tuple[object, ...] = ()  # What its wording fills in: numbers, names and quotations.


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What a rule has found, with no English in it.

    Each rule has a subclass, whose fields are the facts that its wording needs.
    """

    kind: Kind
    culprits: tuple[int, ...] = ()  # The ranks at fault, as against those that wait for them.
    sections: tuple[Section, ...] = ()
    doubts: tuple[Remark, ...] = ()  # Any of these makes it a suspicion.
    remarks: tuple[Remark, ...] = ()
    explains: frozenset[int] = frozenset()  # Ranks whose exception or death only follows from it.
    cycle: tuple[int, ...] = ()  # Each of these ranks waits for the next, the last for the first.
    seconds: float | None = None  # How long the ranks had stood still, if it is a hang.
    fatal: bool = False  # An error, even if its kind is only a warning.
    certain: bool = False  # Its rule has evidence that the program is wrong. See `proven`.

    @property
    def proven(self) -> bool:
        """Return whether the evidence shows a fault, as against suggesting one.

        A mismatch, a deadlock, a race and a failed rank are their own evidence. A stall never is.
        The other kinds are found in right programs too, so their rule has to say `certain`.
        """
        if self.doubts or self.kind in STALLS:
            return False
        return self.certain or self.kind not in WARNINGS

    @property
    def sites(self) -> list[Site]:
        sites: list[Site] = []
        for section in self.sections:
            sites += section.sites
        return sites


@dataclass(frozen=True, kw_only=True)
class Conflict(Finding):
    """Records that contradict each other, which is certain while the ranks still run."""

    awaited: frozenset[int] = frozenset()  # The blame is firm once these have made their call too.
