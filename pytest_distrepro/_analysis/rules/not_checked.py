"""A run in which the other rules had nothing to look at has not shown that anything agrees."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.findings import Finding, Kind, Section
from ..._model.records import Stack
from ..._model.run import Run
from ..analysis import Analysis
from ..sites import call_sites


@dataclass(frozen=True, kw_only=True)
class NotChecked(Finding):
    kind: Kind = Kind.NOT_CHECKED
    parents: tuple[int, ...]  # Ranks whose children made groups. If none, no rank joined a world.


@dataclass(frozen=True, kw_only=True)
class Unpaired(Finding):
    """Ranks made calls in a group whose members are not known to be ranks of this world."""

    kind: Kind = Kind.NOT_CHECKED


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


def find(analysis: Analysis) -> Iterator[Finding]:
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
    elif calls := _first_unpaired_calls(run):
        yield Unpaired(sections=(Section(call_sites(analysis.ledger, calls)),))


def _first_unpaired_calls(run: Run) -> list[tuple[int, int]]:
    """Return each rank's first call in a group of several members whose calls are not paired."""
    groups = {name for name, group in run.groups.items() if not group.paired and group.ranks[1:]}
    if not groups:
        return []
    calls = []
    for log in run.ranks:
        for index, record in enumerate(log.records):
            if record.group in groups:
                calls.append((log.rank, index))
                break
    return calls
