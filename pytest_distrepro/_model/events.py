"""What a dead job's processes and launchers printed, apart from how far their calls had come."""

from __future__ import annotations

import signal
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from .records import Stack


class LogEventKind(Enum):
    """What a message shows. The rules decide whether that is the cause or followed from it."""

    # A process failed by itself.
    RAISED = auto()  # This stands for any exception that is not listed below.
    SYNTAX_ERROR = auto()
    MISSING_MODULE = auto()
    PORT_IN_USE = auto()
    NO_SUCH_DEVICE = auto()
    SHARED_GPU = auto()
    OUT_OF_MEMORY = auto()
    OUT_OF_SHARED_MEMORY = auto()
    DEVICE_ASSERTION = auto()
    DEVICE_ERROR = auto()
    UNUSED_PARAMETERS = auto()
    BACKEND_ERROR = auto()  # NCCL, gloo or the store failed, and not clearly because of a peer.
    INTERRUPTED = auto()  # A signal reached this rank, and the others went on without it.
    # A process ended.
    FATAL = auto()  # Python or the C library printed this as it aborted.
    EXITED = auto()
    HOST_OUT_OF_MEMORY = auto()
    STOPPED = auto()  # A user or a scheduler told the job to end.
    # A rank saw that a peer's call was unlike its own.
    CALLS_DIFFER = auto()
    SIZES_DIFFER = auto()
    # A process gave up on others.
    STORE_UNREACHABLE = auto()
    TOO_FEW_JOINED = auto()
    STORE_TIMEOUT = auto()
    NO_NCCL_ID = auto()
    BARRIER_MISSED = auto()
    TIMED_OUT = auto()
    LOST_PEER = auto()
    NETWORK_ERROR = auto()
    # A rank stood still.
    WATCHDOG_STUCK = auto()
    DUMP_SIGNAL = auto()  # It heard that another rank had timed out.
    SEEN = auto()  # Its stack was taken.


DEVICE_FAULTS = frozenset({LogEventKind.DEVICE_ASSERTION, LogEventKind.DEVICE_ERROR})
OWN_FAULTS = DEVICE_FAULTS | {
    LogEventKind.RAISED,
    LogEventKind.SYNTAX_ERROR,
    LogEventKind.MISSING_MODULE,
    LogEventKind.PORT_IN_USE,
    LogEventKind.NO_SUCH_DEVICE,
    LogEventKind.SHARED_GPU,
    LogEventKind.OUT_OF_MEMORY,
    LogEventKind.OUT_OF_SHARED_MEMORY,
    LogEventKind.UNUSED_PARAMETERS,
    LogEventKind.BACKEND_ERROR,
    LogEventKind.INTERRUPTED,
}
DEATHS = frozenset({LogEventKind.FATAL, LogEventKind.EXITED, LogEventKind.HOST_OUT_OF_MEMORY})
PEER_FAILURES = frozenset(
    {
        LogEventKind.STORE_UNREACHABLE,
        LogEventKind.TOO_FEW_JOINED,
        LogEventKind.STORE_TIMEOUT,
        LogEventKind.NO_NCCL_ID,
        LogEventKind.BARRIER_MISSED,
        LogEventKind.TIMED_OUT,
        LogEventKind.LOST_PEER,
        LogEventKind.NETWORK_ERROR,
    }
)


class Fingerprint(NamedTuple):
    """A call as TORCH_DISTRIBUTED_DEBUG=DETAIL describes it. `None` is what it leaves out."""

    number: int | None
    op: str
    shape: str | None
    dtype: str | None


class FinalOutput(NamedTuple):
    """The line that says the most, of those printed just before a process ended."""

    text: str
    is_error: bool  # It reads like an error message, though of no kind that is known.


@dataclass(eq=False, slots=True)
class LogEvent:
    """One message, once the reader has worked out whose it is and what came after it."""

    kind: LogEventKind
    text: str = ""  # The message's first line.
    context: str = ""  # The exception that it was raised in handling, or a line that says more.
    stack: Stack = ()
    call: str = ""  # The function of torch's in which the stack waits for other ranks.
    exit_code: int | None = None  # It is negative for a signal.
    named: tuple[int, ...] = ()  # The ranks that the message points at.
    values: dict[str, str] = field(default_factory=dict)  # Its other blanks, such as an address.
    fingerprints: dict[int, Fingerprint] = field(default_factory=dict)  # By rank.

    # Whose it is.
    rank: int | None = None
    guessed: bool = False  # The rank is a launcher's number, or was found by elimination.
    process: str = ""  # What else tells the process from the others, such as "pid 7002".
    is_launcher: bool = False  # The launcher itself failed, and not one of its ranks.
    host: str = ""
    copies: int = 1  # How often the log has it without a name, perhaps from several ranks.

    # Where it stands in the job's end.
    time: int | None = None  # In seconds, on its host's clock.
    late: bool = False  # A watchdog had timed out before, or the job had been told to stop.
    outlived: bool = False  # Its rank was still there when its own watchdog timed out.
    noticed_first: bool = False  # torchrun calls it the root cause on its node.
    maybe_caught: bool = False  # The program may have printed this exception and gone on.
    silence: int = 0  # Before a stop, the job had printed nothing for unusually many seconds.
    final_output: FinalOutput | None = None  # This is for an end that no known error explains.

    @property
    def timed_out_after(self) -> float:
        """The seconds for which a call had run, if this is nccl2's watchdog. Otherwise 0."""
        return int(self.values.get("milliseconds", 0)) / 1000

    @property
    def is_explained_stop(self) -> bool:
        """Whether this says who stopped the job, so that it cannot be a failure's clean-up.

        When a task fails, Slurm cancels only its step, and launchers send only SIGTERM.
        """
        if self.kind is not LogEventKind.STOPPED:
            return False
        is_scheduled = "reason" in self.values or self.values.get("cancelled") == "JOB"
        return is_scheduled or self.exit_code in (-signal.SIGINT, -signal.SIGHUP)

    @property
    def likeness(self) -> object:
        """A value that is equal for two ranks' errors if they have the same cause."""
        if self.kind in DEATHS:
            return self.exit_code
        if self.kind is LogEventKind.RAISED:
            return self.text.partition(":")[0], self.stack[-1:]
        return self.kind
