"""Compares the ranks' snapshots as they arrive, and keeps only what a rule needs of them.

Say that rank 0 has sent its snapshots of steps 1 to 3, and rank 1 those of steps 1 and 2. The
first two moments are *settled*: both ranks have reached them, so they are forgotten, unless they
are the first to differ. The third waits for rank 1. If rank 1 skips that step, the third is settled
with the next moment that both reach, and nothing is compared in it.
"""

from __future__ import annotations

from bisect import insort
from dataclasses import dataclass, field

from .._model.replicas import History, Moment, Roster, Snapshot, Snapshots
from .._model.run import Run

# Moments that wait for a member. Past this many, the middle one is forgotten: the earliest show
# where replicas part, and the latest show that they have.
_MOST_WAITING = 512


@dataclass
class ReplicaLedger:
    """`distrepro watch` saves this, so all that it knows is in the fields of data classes."""

    run: Run
    _comparisons: dict[str, _Comparison] = field(default_factory=dict)  # By roster.

    def __post_init__(self) -> None:
        """Go on from the histories that the run already has."""
        for history in self.run.replicas.values():
            self.declare(history.roster)

    def declare(self, roster: Roster) -> None:
        if roster.key not in self._comparisons:
            history = self.run.replicas.setdefault(roster.key, History(roster))
            members = len(self.run.groups[roster.group].ranks)
            self._comparisons[roster.key] = _Comparison(history, members)

    def add(self, rank: int, snapshot: Snapshot) -> None:
        self._comparisons[snapshot.roster].add(rank, snapshot)


@dataclass
class _Comparison:
    _history: History
    _members: int
    _latest: Snapshots = field(default_factory=dict)
    _waiting: dict[Moment, Snapshots] = field(default_factory=dict)
    _order: list[Moment] = field(default_factory=list)

    def add(self, rank: int, snapshot: Snapshot) -> None:
        if snapshot.stack is None:
            previous = self._latest.get(rank) or self._history.last.get(rank)
            snapshot = snapshot._replace(stack=previous.stack if previous else ())
        self._latest[rank] = snapshot
        moment = snapshot.moment
        if moment.after_step:
            self._history.last[rank] = snapshot
        elif snapshot.step == 1 and self._history.start is None:
            self._history.start = snapshot
        if moment not in self._waiting:
            self._waiting[moment] = {}
            insort(self._order, moment)
        snapshots = self._waiting[moment]
        first = next(iter(snapshots.values()), snapshot)
        if snapshot.digests == first.digests:
            snapshots[rank] = snapshot._replace(digests=first.digests)  # One copy for all ranks.
        else:
            snapshots[rank] = snapshot
            self._note_difference(moment, snapshots)
        if len(snapshots) == self._members:
            self._settle(moment)
        elif len(self._order) > _MOST_WAITING:
            del self._waiting[self._order.pop(_MOST_WAITING // 2)]

    def _note_difference(self, moment: Moment, snapshots: Snapshots) -> None:
        """At once, since the other members may never come. Those that do join the same dict."""
        history = self._history
        known = history.apart if moment.after_step else history.apart_before
        if known and moment_of(known) <= moment:
            return
        if moment.after_step:
            history.apart = snapshots
        else:
            history.apart_before = snapshots

    def _settle(self, moment: Moment) -> None:
        """Every member has reached this moment, so none will come to an earlier one."""
        snapshots = self._waiting[moment].values()
        equal = len({snapshot.digests for snapshot in snapshots}) == 1
        if equal and any(snapshot.exchanged for snapshot in snapshots):
            self._history.rejoined = moment
        while self._order and self._order[0] <= moment:
            del self._waiting[self._order.pop(0)]


def moment_of(snapshots: Snapshots) -> Moment:
    return next(iter(snapshots.values())).moment
