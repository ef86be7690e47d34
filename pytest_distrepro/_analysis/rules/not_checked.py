"""A run in which the other rules had nothing to look at has not shown that anything agrees."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.findings import Finding, Kind
from ..analysis import Analysis


@dataclass(frozen=True, kw_only=True)
class NotChecked(Finding):
    kind: Kind = Kind.NOT_CHECKED
    parents: tuple[int, ...]  # Ranks whose children made groups. If none, no rank joined a world.


@dataclass(frozen=True, kw_only=True)
class Unrecorded(Finding):
    """The recorder gave up on some ranks, and their programs went on without it."""

    kind: Kind = Kind.NOT_CHECKED
    fatal: bool = True
    certain: bool = True
    ranks: tuple[int, ...]
    reason: str  # That of the first of them.


def find_unrecorded(analysis: Analysis) -> Iterator[Unrecorded]:
    reasons = {log.rank: log.unrecorded for log in analysis.run.ranks if log.unrecorded}
    if reasons:
        yield Unrecorded(ranks=tuple(reasons), reason=reasons[min(reasons)])


def find(analysis: Analysis) -> Iterator[NotChecked]:
    run = analysis.run
    if run.simulated:
        return
    if parents := tuple(log.rank for log in run.ranks if log.unrecorded_children):
        # A helper, such as one that saves checkpoints, may have a group beside the real work.
        yield NotChecked(parents=parents, certain=not any(log.records for log in run.ranks))
    elif not any(group.paired for group in run.groups.values()):
        yield NotChecked(parents=(), certain=True)
