"""What ranks say of the parameters that they train: digests, never values."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple

from .records import Stack

DIGEST_SIZE = 4  # Bytes for each parameter.
UNREAD = bytes(DIGEST_SIZE)  # In place of the digest of a tensor that could not be read.
# A model has a snapshot after each of so many steps, and from then on after one step in so many.
EARLY_STEPS = 32

Declarer = Literal["DDP", "FSDP", "DTensor", "nothing"]
# What was seen to update a model: an optimizer that holds its parameters, one that holds other
# tensors, one that steps within a backward pass, or none.
Updater = Literal["optimizer", "copies", "backward", "unseen"]
# Whether the program has asked DDP for steps on local gradients: never, by stepping after a pass
# under `no_sync()`, or with torch's post-local SGD hook.
Sync = Literal["always", "no_sync", "local SGD"]


class Standing(StrEnum):
    """How a parameter stands to the wrapper around its module."""

    MANAGED = "managed"  # Its gradient is the wrapper's to reduce.
    FROZEN = "frozen"  # It was when DDP wrapped it, so DDP never reduces its gradient.
    ADDED = "added"  # It came after the wrapping.
    IGNORED = "ignored"  # The wrapper was told to leave it alone.
    UNDECLARED = "undeclared"  # It is trained, and no wrapper has it.
    UNSHARED = "unshared"  # Each rank has its own, such as a shard, so it is never compared.


@dataclass(frozen=True)
class ReplicaSet:
    """Parameters of one model and standing, which each member of a group has."""

    key: str  # The same on every member.
    group: str
    declared_by: Declarer
    standing: Standing
    names: tuple[str, ...]
    stack: Stack = ()  # Where the model was wrapped.
    sizes: tuple[int, ...] = ()  # The elements of each parameter.
    # The places of those that could be shards made by hand, as a norm's gain could not.
    may_be_shards: tuple[int, ...] = ()


class Moment(NamedTuple):
    """When a snapshot was taken, in terms that all members share.

    The count of optimizer steps would not do: a rank may skip one, or take fewer under `join()`.
    """

    collectives: int  # Issued in the group so far.
    steps: int  # Taken since the last of those.
    after_step: bool


# The model is freed, or its world ends.
THE_END = Moment(sys.maxsize, 0, after_step=False)
# The DDP wrapper is freed. Its module may live on, and be trained further.
UNWRAPPED = Moment(sys.maxsize - 1, 0, after_step=False)


class Traffic(NamedTuple):
    """What a rank has sent since it began to train a model.

    The program's *own* calls are those that neither DDP nor FSDP issued. Of these, a call with a
    single number, such as a loss, counts only under `calls`.
    """

    calls: int = 0  # All but barriers.
    in_passes: int = 0  # Calls from a forward or backward pass.
    by_wrappers: int = 0  # Calls by DDP or FSDP.
    moved: int = 0  # Elements in its own calls.
    pooled: int = 0  # Floats that it put into its own reductions, gathers and sends.
    gathers: int = 0  # Its own calls of the kinds that put a result together from shards.
    routes: int = 0  # Its own all-to-alls and transfers, as experts and pipeline stages make.

    def since(self, earlier: Traffic) -> Traffic:
        return Traffic(*(now - then for now, then in zip(self, earlier, strict=True)))


class Overflow(NamedTuple):
    """The first parameter of a replica set that was found not to be finite any more."""

    name: str
    finite_after: int  # The last optimizer step after which all were seen to be finite.
    # The step in which this rank first gave a reduction a gradient that was not finite, and how
    # many reductions it had issued in that step before.
    first_gradient: tuple[int, int] | None = None


class Snapshot(NamedTuple):
    """One rank's parameters of a replica set, before or after a step, or at the end."""

    replica_set: str
    moment: Moment
    digests: bytes  # In the order of the replica set's names. One for all, if they are unshared.
    step: int = 0  # This optimizer's, from 1.
    stack: Stack | None = None  # Of the step. None: as in the replica set's previous snapshot.
    exchanged: bool = False  # Unused. Stored runs have a snapshot's fields by position.
    reduced: bool = True  # A backward pass has used the group since the last step.
    gradients: bytes = b""  # One digest, of a sample of each. `UNREAD` if there are none.
    writes: int = 0  # In place, to the parameters, since the replica set's previous snapshot.
    rates: str = ""  # The learning rates.
    settings: int = 0  # A digest of the optimizer's other settings.
    model_steps: int = 0  # Taken so far by all of the model's optimizers.
    updater: Updater = "optimizer"
    has_rate: bool = False  # Some learning rate is known not to be zero.
    sync: Sync = "always"
    traffic: Traffic = Traffic()
    overflow: Overflow | None = None  # It is told once.
    # The rest is told only at the end.
    frozen: tuple[int, ...] = ()  # The places of the parameters that this rank never trained.
    sent_alike: bool = False  # It has pooled a tensor of just the size of its parameters.
    problem: str = ""  # Why nothing could be read.

    def makes_in_each_step(self, calls: Literal["gathers", "routes"]) -> bool:
        """Return whether the rank has made at least one such call for each of the model's steps."""
        count: int = getattr(self.traffic, calls)
        return count >= max(self.model_steps, 1)


Snapshots = dict[int, Snapshot]  # Of one moment, by rank.


@dataclass
class Reunions:
    """The times that a program has brought differing replicas together again.

    It *averages* them if several ranks put in their own values, as in local SGD. Otherwise it
    copies them, from one rank or from a checkpoint.
    """

    count: int = 0
    averaged: dict[int, int] = field(default_factory=dict)  # How often, by a parameter's place.
    latest_step: int = 0  # The model's steps by the time of the latest.


@dataclass
class History:
    """All that is kept of one replica set's snapshots, however long the run."""

    replica_set: ReplicaSet
    # The first that differ after a step, and the first that differ before one. Both are out of
    # date if the replicas have rejoined since.
    apart: Snapshots = field(default_factory=dict)
    apart_before: Snapshots = field(default_factory=dict)
    rejoined: Moment | None = None  # The last time that all were found equal after differing.
    start: Snapshot | None = None  # Any member's, before its first step.
    last: Snapshots = field(default_factory=dict)  # Each member's latest from after a step.
    settled: Snapshots = field(default_factory=dict)  # Of the latest moment that all reached.
    equal_after: int = 0  # The latest step after which all were equal.
    unwrapped: Snapshots = field(default_factory=dict)
    ends: Snapshots = field(default_factory=dict)
    reunions: Reunions = field(default_factory=Reunions)
    has_changed: bool = False  # On any member, since its first snapshot.
    had_rate: bool = False  # In any step that has a snapshot.
    overflows: Snapshots = field(default_factory=dict)  # Each member's that tells of one.


def moment_of(snapshots: Snapshots) -> Moment:
    """Return the moment that these snapshots share. There must be at least one."""
    return next(iter(snapshots.values())).moment


def differing(snapshots: Iterable[Snapshot]) -> set[int]:
    """Return the places of the parameters that differ between any two that could read them."""
    distinct = {snapshot.digests for snapshot in snapshots}
    places: set[int] = set()
    if len(distinct) < 2:
        return places
    for start in range(0, min(map(len, distinct)), DIGEST_SIZE):
        seen = {digests[start : start + DIGEST_SIZE] for digests in distinct} - {UNREAD}
        if len(seen) > 1:
            places.add(start // DIGEST_SIZE)
    return places


def compared(snapshots: Iterable[Snapshot]) -> set[int]:
    """Return the places of the parameters that at least two of these snapshots could read."""
    once: set[int] = set()
    twice: set[int] = set()
    for snapshot in snapshots:
        count = len(snapshot.digests) // DIGEST_SIZE
        read = {place for place in range(count) if digest_at(snapshot, place) != UNREAD}
        twice |= once & read
        once |= read
        if len(twice) == count:
            break
    return twice


def digest_at(snapshot: Snapshot, place: int) -> bytes:
    return snapshot.digests[place * DIGEST_SIZE : (place + 1) * DIGEST_SIZE]


class Value(NamedTuple):
    """One tensor or plain value that `assert_replicated` was given."""

    name: str
    form: str  # Its dtype and shape, or its type.
    digest: bytes
    part: tuple[int, ...] = ()  # Which shard of a DTensor. Only like shards are replicas.
