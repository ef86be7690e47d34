"""A run in which the other rules had nothing to look at has not shown that anything agrees."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.findings import Finding, Kind
from ..._model.records import Stack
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


@dataclass(frozen=True, kw_only=True)
class ValuesNotCompared(Finding):
    """The test asked for its tensors to be compared, and a weightless run has no values."""

    kind: Kind = Kind.NOT_CHECKED
    stack: Stack


def find_unrecorded(analysis: Analysis) -> Iterator[Unrecorded]:
    reasons = {log.rank: log.unrecorded for log in analysis.run.ranks if log.unrecorded}
    if reasons:
        yield Unrecorded(ranks=tuple(reasons), reason=reasons[min(reasons)])


def find(analysis: Analysis) -> Iterator[NotChecked | ValuesNotCompared]:
    run = analysis.run
    if run.simulated:
        return
    if skipped := [log.skipped_assertion for log in run.ranks if log.skipped_assertion]:
        yield ValuesNotCompared(stack=skipped[0])
    if parents := tuple(log.rank for log in run.ranks if log.unrecorded_children):
        # A helper, such as one that saves checkpoints, may have a group beside the real work.
        yield NotChecked(parents=parents, certain=not any(log.records for log in run.ranks))
    elif not any(group.paired for group in run.groups.values()):
        yield NotChecked(parents=(), certain=True)
