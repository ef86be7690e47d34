"""What a dead job's processes and launchers said, beyond how far each had come in its calls."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from .records import Stack


class Sign(Enum):
    """What a message shows. Whether that is the cause or its aftermath is for the rules."""

    # A process failed by itself.
    RAISED = auto()
    OUT_OF_MEMORY = auto()
    DEVICE_ERROR = auto()
    SHARED_GPU = auto()
    UNUSED_PARAMETERS = auto()
    BACKEND_ERROR = auto()  # Of NCCL, gloo or the store, and not known to be about a peer.
    # It ended.
    FATAL = auto()  # The last words of Python or the C library.
    EXITED = auto()
    HOST_OUT_OF_MEMORY = auto()
    STOPPED = auto()  # The job was told to, by a user or a scheduler.
    # It saw that a peer's call was unlike its own.
    CALLS_DIFFER = auto()
    SIZES_DIFFER = auto()
    # It gave up on others.
    STORE_UNREACHABLE = auto()
    TOO_FEW_JOINED = auto()
    STORE_TIMEOUT = auto()
    NO_NCCL_ID = auto()
    BARRIER_MISSED = auto()
    TIMED_OUT = auto()
    LOST_PEER = auto()
    NETWORK_ERROR = auto()
    # It stood still.
    WATCHDOG_STUCK = auto()
    DUMP_SIGNAL = auto()  # It heard that a rank had timed out.
    SEEN = auto()  # Its stack was taken.


OWN_FAULTS = frozenset(
    {
        Sign.RAISED,
        Sign.OUT_OF_MEMORY,
        Sign.DEVICE_ERROR,
        Sign.SHARED_GPU,
        Sign.UNUSED_PARAMETERS,
        Sign.BACKEND_ERROR,
    }
)
DEATHS = frozenset({Sign.FATAL, Sign.EXITED, Sign.HOST_OUT_OF_MEMORY})
GAVE_UP = frozenset(
    {
        Sign.STORE_UNREACHABLE,
        Sign.TOO_FEW_JOINED,
        Sign.STORE_TIMEOUT,
        Sign.NO_NCCL_ID,
        Sign.BARRIER_MISSED,
        Sign.TIMED_OUT,
        Sign.LOST_PEER,
        Sign.NETWORK_ERROR,
    }
)


class Fingerprint(NamedTuple):
    """A call as TORCH_DISTRIBUTED_DEBUG=DETAIL describes it. It leaves out what it cannot tell."""

    number: int | None
    op: str
    shape: str | None
    dtype: str | None


@dataclass(eq=False, slots=True)
class Event:
    sign: Sign
    text: str = ""  # The message's first line.
    rank: int | None = None
    guessed: bool = False  # The rank is a launcher's number for the process, which may differ.
    process: str = ""  # What else tells it from the others, such as "pid 7002".
    host: str = ""
    time: int | None = None  # Seconds into the year, on its host's clock.
    late: bool = False  # A watchdog had timed out before, or the job had been told to stop.
    outlived: bool = False  # Its rank was still there when its own watchdog timed out.
    noticed_first: bool = False  # torchrun calls it the root cause on its node.
    maybe_caught: bool = False  # An exception that the program may have printed and survived.
    context: str = ""  # The exception that it was raised in handling, or a line that says more.
    stack: Stack = ()
    call: str = ""  # The function of torch's that it waits for others in, if the stack shows one.
    exit_code: int | None = None  # Negative for a signal.
    named: tuple[int, ...] = ()  # The ranks that the message points at.
    values: dict[str, str] = field(default_factory=dict)  # Its other blanks, such as an address.
    fingerprints: dict[int, Fingerprint] = field(default_factory=dict)  # By rank.

    @property
    def timed_out_after(self) -> float:
        """The seconds for which a call had run, if this is nccl2's watchdog. Otherwise 0."""
        return int(self.values.get("milliseconds", 0)) / 1000
