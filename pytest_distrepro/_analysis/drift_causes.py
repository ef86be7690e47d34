"""Infers why replicas differ, from the first snapshots that show it."""

from __future__ import annotations

from enum import Enum, auto

from .._model.replicas import EARLY_STEPS, THE_END, History, Snapshots, Standing, moment_of
from .replicas import is_current


class Cause(Enum):
    ADDED = auto()
    IGNORED = auto()
    UNDECLARED = auto()
    STARTED_APART = auto()
    STEP_SKIPPED = auto()
    LEARNING_RATE = auto()
    SETTINGS = auto()
    WRITTEN = auto()  # By something other than the optimizer.
    WRITTEN_AT_THE_END = auto()
    UNFROZEN = auto()
    NOT_REDUCED = auto()
    GRADIENTS = auto()  # They differ although something was reduced.
    STATE = auto()  # All else that goes into the step agrees.
    COPIES = auto()
    IN_BACKWARD = auto()
    UNSEEN = auto()  # No snapshot is of the step in which they parted.


_BY_STANDING = {
    Standing.ADDED: Cause.ADDED,
    Standing.IGNORED: Cause.IGNORED,
    Standing.UNDECLARED: Cause.UNDECLARED,
}


def cause_of(first: Snapshots, history: History) -> Cause:
    """Return the likeliest reason why the replicas differ in the snapshots `first`."""
    if history.replica_set.standing in _BY_STANDING:
        return _BY_STANDING[history.replica_set.standing]
    if moment_of(first) == THE_END:
        return _cause_at_the_end(first, history)
    return _cause_in_a_step(first, history)


def _differ_in(snapshots: Snapshots, field: str) -> bool:
    return len({getattr(snapshot, field) for snapshot in snapshots.values()}) > 1


def _cause_at_the_end(ends: Snapshots, history: History) -> Cause:
    """Return the cause of a difference that only the ranks' last snapshots show."""
    any_end = next(iter(ends.values()))
    if _differ_in(ends, "step"):
        return Cause.STEP_SKIPPED
    if any_end.updater == "backward":
        return Cause.IN_BACKWARD
    if any_end.updater == "optimizer" and history.equal_after == any_end.step:
        return Cause.WRITTEN_AT_THE_END
    if history.replica_set.standing is Standing.FROZEN:
        return Cause.WRITTEN
    if not any_end.reduced and any_end.updater != "unseen":
        return Cause.NOT_REDUCED
    if any_end.updater == "copies":
        return Cause.COPIES
    return Cause.UNSEEN


def _cause_in_a_step(first: Snapshots, history: History) -> Cause:
    """Return the cause of a difference that showed in a step.

    The order of the tests matters, because one fault makes several things differ. A rank that has
    skipped a step, for example, may have another learning rate and other gradients too. The
    optimizer's state is blamed last, when all else agrees.
    """
    step = max(snapshot.step for snapshot in first.values())
    before = history.apart_before
    differed_before = is_current(before, history) and moment_of(before) < moment_of(first)
    are_reduced = all(snapshot.reduced for snapshot in first.values())

    if differed_before and step == 1:
        return Cause.STARTED_APART
    if _differ_in(first, "step"):
        return Cause.STEP_SKIPPED
    if _differ_in(first, "rates"):
        return Cause.LEARNING_RATE
    if _differ_in(first, "settings"):
        return Cause.SETTINGS
    if any(snapshot.updater == "copies" for snapshot in first.values()):
        return Cause.COPIES if are_reduced else Cause.NOT_REDUCED
    if _differ_in(first, "writes") or differed_before:
        return Cause.WRITTEN
    gradients_differ = _differ_in(first, "gradients")
    if history.replica_set.standing is Standing.FROZEN:
        return Cause.UNFROZEN if gradients_differ else Cause.WRITTEN
    if gradients_differ:
        return Cause.GRADIENTS if are_reduced else Cause.NOT_REDUCED
    has_gap = any(snapshot.model_steps > EARLY_STEPS for snapshot in first.values())
    if has_gap and history.equal_after < step - 1:
        return Cause.UNSEEN
    return Cause.STATE
