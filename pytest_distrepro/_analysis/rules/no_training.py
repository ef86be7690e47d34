"""An optimizer that steps must change some parameter that the model computes with."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from ..._model.findings import Caveat, Finding, Kind, Remark, Section, Site, State
from ..._model.replicas import (
    DIGEST_SIZE,
    EARLY_STEPS,
    UNREAD,
    History,
    Snapshots,
    Standing,
    digest_at,
)
from ..._model.run import Ending
from ..analysis import Analysis


class Reason(Enum):
    OTHER_TENSORS = auto()  # The optimizer holds tensors that the model does not use.
    NOT_COPIED_BACK = auto()  # It trains master copies, which never reach the model.
    NO_GRADIENTS = auto()
    NO_EFFECT = auto()  # There are gradients, and the step leaves the values as they were.


@dataclass(frozen=True, kw_only=True)
class NoTraining(Finding):
    kind: Kind = Kind.NO_TRAINING
    steps: int
    reason: Reason


def find(analysis: Analysis) -> Iterator[NoTraining]:
    """Yield a finding for each model that has been stepped and has never changed.

    A run that has not finished is judged only once it has made `EARLY_STEPS` steps.
    """
    run = analysis.run
    by_model: dict[Hashable, list[History]] = defaultdict(list)
    for history in run.replicas.values():
        by_model[history.replica_set.stack].append(history)
    unwrapped = by_model.pop((), [])
    # Without any wrapper, nothing tells one model from another.
    for histories in by_model.values() or [unwrapped]:
        last: Snapshots = {}
        for history in histories:
            last |= history.last
        steps = max((snapshot.step for snapshot in last.values()), default=0)
        if run.ending is not Ending.FINISHED and steps < EARLY_STEPS:
            continue
        if not _stands_still(histories, last):
            continue
        reason = _reason(histories, last, unwrapped)
        if reason is None:
            continue

        stack = histories[0].replica_set.stack
        sites = [Site(rank, State.WRAPPED, stack) for rank in sorted(last) if stack]
        for rank, snapshot in sorted(last.items()):
            sites.append(Site(rank, State.STEPPED, snapshot.stack or (), number=snapshot.step))
        for history in histories:
            for end in history.ends.values():
                steps = max(steps, end.step)
        yield NoTraining(
            sections=(Section(tuple(sites)),),
            doubts=(Remark(Caveat.MAY_BE_MEANT),),
            steps=steps,
            reason=reason,
        )


def _has_gradients(histories: list[History]) -> bool:
    for history in histories:
        if any(snapshot.gradients != UNREAD for snapshot in history.last.values()):
            return True
    return False


def _is_readable(history: History) -> bool:
    """Return whether a change would have shown. A quantized or sparse parameter has no digest."""
    if history.start is None:
        return False
    count = len(history.start.digests) // DIGEST_SIZE
    return all(digest_at(history.start, place) != UNREAD for place in range(count))


def _stands_still(histories: list[History], last: Snapshots) -> bool:
    """Return whether a model was run and stepped in earnest, and has never changed."""
    if any(history.has_changed for history in histories):
        return False
    if not any(history.had_rate and _is_readable(history) for history in histories):
        return False
    return _has_gradients(histories) or any(each.traffic.in_passes for each in last.values())


def _reason(histories: list[History], last: Snapshots, unwrapped: list[History]) -> Reason | None:
    """Return why a model stands still, or None if the optimizer was never meant for it."""
    if any(snapshot.updater == "optimizer" for snapshot in last.values()):
        return Reason.NO_EFFECT if _has_gradients(histories) else Reason.NO_GRADIENTS
    trained = [history for history in unwrapped if history.has_changed]
    if not trained:
        return Reason.OTHER_TENSORS
    # Master copies are known by having the same sizes as the model's own parameters.
    sizes = []
    for history in histories:
        if history.replica_set.standing is not Standing.FROZEN:
            sizes.append(history.replica_set.sizes)
    if any(history.replica_set.sizes in sizes for history in trained):
        return Reason.NOT_COPIED_BACK
    return None
