"""What ranks say of the tensors that should be the same on all of them: digests, never values."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple

from .records import Stack

DIGEST_SIZE = 4  # Bytes for each parameter.
UNREAD = bytes(DIGEST_SIZE)  # In place of the digest of a tensor that could not be read.


class Standing(StrEnum):
    """How a parameter stands to the wrapper around its module."""

    MANAGED = "managed"  # Its gradient is the wrapper's to reduce.
    FROZEN = "frozen"  # It was when DDP wrapped it, so DDP never reduces its gradient.
    ADDED = "added"  # It came after the wrapping.
    IGNORED = "ignored"  # FSDP was told to leave it alone.


@dataclass(frozen=True)
class Roster:
    """Parameters of one model and standing, of which each member of a group has a replica."""

    key: str  # The same on every member.
    group: str
    declared_by: Literal["DDP", "FSDP", "DTensor"]
    standing: Standing
    names: tuple[str, ...]
    stack: Stack = ()  # Where the model was wrapped.


class Moment(NamedTuple):
    """When a snapshot was taken, in terms that all members share.

    The count of optimizer steps would not do: a rank may skip one, or take fewer under `join()`.
    """

    collectives: int  # Issued in the group so far.
    steps: int  # Taken since the last of those.
    after_step: bool


class Snapshot(NamedTuple):
    """One rank's replicas, just before or after an optimizer step."""

    roster: str
    moment: Moment
    digests: bytes  # In the order of the roster's names.
    step: int = 0  # This optimizer's, from 1.
    stack: Stack | None = None  # None: as in the roster's previous snapshot.
    exchanged: bool = False  # The program has just sent enough to have averaged them itself.
    # The rest only tells one cause from another.
    reduced: bool = True  # A backward pass has used the group since the last step.
    gradients: bytes = b""  # One digest, of a sample of each.
    writes: int = 0  # In place, to the optimizer's parameters, since its last step.
    rates: str = ""  # The learning rates.
    settings: int = 0  # A digest of the optimizer's other settings.


Snapshots = dict[int, Snapshot]  # Of one moment, by rank.


@dataclass
class History:
    """All that is kept of one roster's snapshots, however long the run."""

    roster: Roster
    apart: Snapshots = field(default_factory=dict)  # The first that differ after a step.
    apart_before: Snapshots = field(default_factory=dict)  # The first that differ before one.
    rejoined: Moment | None = None  # The last time that they were equal after an exchange.
    start: Snapshot | None = None  # Any member's, before its first step.
    last: Snapshots = field(default_factory=dict)  # Each member's, after its latest step.


class Value(NamedTuple):
    """One tensor or plain value that `assert_replicated` was given."""

    name: str
    form: str  # Its dtype and shape, or its type.
    digest: bytes
    part: tuple[int, ...] = ()  # Which shard of a DTensor. Only like shards are replicas.
