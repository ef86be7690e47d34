"""Trained parameters must stay finite. The finding names the first rank and step that did not."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.findings import Caveat, Finding, Kind, Remark, Section, Site, State
from ..._model.replicas import Snapshot
from ..analysis import Analysis
from ..blame import unless_all


@dataclass(frozen=True, kw_only=True)
class NotFinite(Finding):
    kind: Kind = Kind.NOT_FINITE
    ranks: tuple[int, ...]  # Those on which it showed first.
    name: str  # Of a parameter that is not finite.
    in_gradients: bool  # It showed in the gradients, before their reduction.
    # The steps between which it showed first. They are equal if it is known exactly.
    earliest_step: int
    latest_step: int


def find(analysis: Analysis) -> Iterator[NotFinite]:
    run = analysis.run
    firsts: dict[int, Snapshot] = {}
    for history in run.replicas.values():
        for rank, snapshot in history.overflows.items():
            firsts[rank] = min(firsts.get(rank, snapshot), snapshot, key=_when)
    if not firsts:
        return
    when = min(map(_when, firsts.values()))
    ranks = tuple(sorted(rank for rank, snapshot in firsts.items() if _when(snapshot) == when))
    first = firsts[ranks[0]]
    assert first.overflow is not None
    step, _ = when
    in_gradients = first.overflow.first_gradient is not None
    earliest = step
    if not in_gradients:
        earliest = min(first.overflow.finite_after + 1, step)
    sites = [Site(rank, State.STEPPED, firsts[rank].stack or (), number=step) for rank in ranks]
    yield NotFinite(
        culprits=unless_all(ranks, run.ranks),
        sections=(Section(tuple(sites)),),
        doubts=(Remark(Caveat.MAY_BE_MEANT),),
        ranks=ranks,
        name=first.overflow.name,
        in_gradients=in_gradients,
        earliest_step=earliest,
        latest_step=step,
    )


def _when(snapshot: Snapshot) -> tuple[int, float]:
    """Return the step, and the place in it. A gradient comes before the parameter it spoils."""
    assert snapshot.overflow is not None
    return snapshot.overflow.first_gradient or (snapshot.step, float("inf"))
