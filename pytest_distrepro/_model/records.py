"""What a rank did: its collectives and transfers, and the groups they ran on."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Literal, NamedTuple

DEFAULT_GROUP = "default"
TRANSFERS = frozenset({"send", "recv"})
# A group with both NCCL and gloo has a sequence of calls for each. This ends the name of gloo's.
CPU_LANE = "@cpu"
UNKNOWN_OP = "unknown"  # Known to have been issued, and nothing more. It conflicts with nothing.
CONTIGUOUS, SPARSE, WITH_GAPS = "contiguous", "sparse", "with gaps"
# One character for each op, for showing a sequence of calls in a line.
LETTERS = {
    "all_gather": "A",
    "reduce_scatter": "R",
    "all_reduce": "L",
    "all_to_all": "T",
    "broadcast": "B",
    "reduce": "D",
    "gather": "G",
    "scatter": "C",
    "barrier": "|",
    "monitored_barrier": "|",
    "send": ">",
    "recv": "<",
}

Phase = Literal["forward", "backward", "other"]
WholeForm = Literal["list", "tensor"]


def same_group(one: str, other: str) -> bool:
    """Return whether two names are of one group, on whichever of its backends."""
    return one.removesuffix(CPU_LANE) == other.removesuffix(CPU_LANE)


class Frame(NamedTuple):
    """One line of a stack. `code` is its source text, where that could be read."""

    file: str
    line: int
    function: str = ""
    code: str = ""


Stack = tuple[Frame, ...]  # Innermost last.


class Splits(NamedTuple):
    """Elements exchanged with each member of the group, in the group's order."""

    sent: tuple[int, ...]
    received: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Collective:
    """One collective or transfer, as one rank issued it. Ranks are always global ranks.

    A record does not know its position, so a loop's million calls share one object. `None` means
    that a field does not apply, or that the source of the record did not say.
    """

    op: str
    group: str = DEFAULT_GROUP
    numel_in: int | None = None
    numel_out: int | None = None
    dtype: str | None = None
    unit: str | None = None
    phase: Phase = "other"
    stack: Stack = ()
    reduce_op: str | None = None
    root: int | None = None
    peer: int | None = None  # None on a receive from any source.
    tag: int | None = None
    splits: Splits | None = None  # Only where the parts are given one by one.
    device: str | None = None
    asynchronous: bool = False
    batched: bool = False  # Part of a `batch_isend_irecv`.
    issuer: Literal["user", "ddp", "torch"] = "user"
    thread: str | None = None  # None on the main thread.
    handling: str | None = None  # The exception in flight, as in a `finally` block.
    names_device: bool = False  # A barrier that was given `device_ids`.
    model: int = 0  # Tells apart units of the same name in different FSDP models.
    fsdp1: bool = False  # Its unit is FSDP1's, not FSDP2's.
    params: tuple[str, ...] = ()  # The tensors packed into the message, in order.
    # On a unit's backward all-gather: whether a reduce-scatter should follow.
    gradients: Literal["synced", "unsynced", "frozen"] | None = None
    # Its unit's first in a backward pass. Numbering the passes would keep records from repeating.
    opens_pass: bool = False
    opens_batch: bool = False  # Tells two batches in a row from one.
    pairwise: bool = False  # A transfer on a communicator that only its two ranks have.
    through_host: bool = False  # On CUDA tensors, in a group that has no NCCL.
    parts: tuple[int, ...] = ()  # The elements of each tensor, if it coalesces several.
    layout: str | None = None  # Only where the backend takes the tensor's memory as it lies.
    shape: tuple[int, ...] = ()  # Of the one tensor of a transfer or an in-place collective.
    misguesses_card: bool = False  # A barrier for which torch guesses a GPU that is not current.
    form: WholeForm | None = None  # How a gathered or scattered whole is given.


@dataclass(frozen=True, slots=True)
class Group:
    """A process group. `name` is the same on all its members, and `ranks` are global ranks."""

    name: str
    ranks: tuple[int, ...]
    label: str = ""  # What the user or a device mesh called it.
    cpu_only: bool = False  # Asked for gloo by name, so it would not be NCCL on a cluster either.
    names_gloo: bool = False  # The program made this world itself, and named gloo as a backend.
    has_device: bool = True  # It is bound to a device, or a launcher has set the device.
    paired: bool = True  # False where its members are not this world's ranks, as when simulated.
    eager: bool = False  # NCCL set up its communicator as the group was made.
    nccl: str = ""  # Which of torch's NCCL backends carries its CUDA tensors, if any does.

    @property
    def is_default(self) -> bool:
        return self.name.partition("@")[0] == DEFAULT_GROUP


@dataclass(frozen=True, slots=True)
class Meeting:
    """A call that is no collective, yet returns only once all of `ranks` make it under `name`."""

    call: Literal[
        "init_process_group",
        "new_group",
        "split_group",
        "destroy_process_group",
        "assert_same_on_all_ranks",
        "assert_replicated",
    ]
    name: str
    ranks: tuple[int, ...]
    stack: Stack = ()
    splits: bool = False  # It splits a communicator, so `ranks` are those of the parent group.

    @property
    def is_assertion(self) -> bool:
        return self.call in ("assert_same_on_all_ranks", "assert_replicated")


class AccessRunner(StrEnum):
    """What carries out an access to a tensor: the host, or one of the GPU's streams."""

    HOST = auto()
    DEFAULT_STREAM = auto()
    SIDE_STREAM = auto()
    NCCL_STREAM = auto()  # A process group's own, for asynchronous calls.


class Memory(StrEnum):
    """Why the two accesses of a race are to the same bytes."""

    SAME_TENSOR = auto()
    REUSED = auto()  # The first tensor was freed, after a use on the stream that allocated it.
    FREED_EARLY = auto()  # After a use on another stream, which the allocator was not told of.


@dataclass(frozen=True, slots=True)
class Access:
    """One operator's read or write of a tensor on a virtual GPU."""

    op: str  # Empty outside any operator.
    writes: bool
    runner: AccessRunner
    stack: Stack = ()


@dataclass(frozen=True, slots=True)
class Race:
    """Two accesses to the same bytes, in the order of issue, that nothing orders on the device."""

    first: Access
    second: Access
    memory: Memory = Memory.SAME_TENSOR


@dataclass(frozen=True, slots=True)
class Caught:
    """An exception that the program has caught, and gone on from."""

    type_name: str
    stack: Stack  # It ends at the line within the `try`.


class Resource(NamedTuple):
    """Something outside torch's groups that a rank can wait for, and another rank provide."""

    kind: Literal["lock", "key"]
    name: str  # A file's path, or a key of a store.
    store: str = ""  # Of a key: the address and the prefixes of its store.


@dataclass(frozen=True, slots=True)
class CardUse:
    """A rank's first use of a GPU for a communicator."""

    group: str
    peer: int | None  # Of a pair's own communicator.
    index: int  # As in "cuda:1".
    card: str  # The same on all ranks that NCCL takes to be on one GPU.
    local_rank: int | None
    # Either a call, with its index, or the making of a group. A stored field can have one type.
    call: Collective | None = None
    record: int | None = None
    meeting: Meeting | None = None

    @property
    def act(self) -> Collective | Meeting:
        """Return the call or the meeting that used the GPU."""
        act = self.call or self.meeting
        assert act is not None
        return act
