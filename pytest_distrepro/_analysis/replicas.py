"""Compares the ranks' snapshots as they arrive, and keeps only what a rule needs of them.

Say that rank 0 has sent its snapshots of steps 1 to 3, and rank 1 those of steps 1 and 2. The
first two moments are *settled*: both ranks have reached them, so they are forgotten, unless they
are the first to differ or the latest. The third waits for rank 1. If rank 1 skips that step, the
third is settled with the next moment that both reach, and nothing is compared in it.
"""

from __future__ import annotations

from bisect import insort
from dataclasses import dataclass, field

from .._model.replicas import (
    THE_END,
    UNWRAPPED,
    History,
    Moment,
    ReplicaSet,
    Snapshot,
    Snapshots,
    Standing,
    differing,
    moment_of,
)
from .._model.run import Run
from .reunions import note_reunion

# Moments that wait for a member. Past this many, the middle one is forgotten: the earliest show
# where replicas part, and the latest show that they have.
_MOST_WAITING = 512


@dataclass
class ReplicaLedger:
    """Compares the snapshots of each replica set, and writes the results to `run.replicas`.

    `distrepro watch` saves this, so all that it knows is in the fields of data classes.
    """

    run: Run
    _comparisons: dict[str, _Comparison] = field(default_factory=dict)  # By replica set.

    def __post_init__(self) -> None:
        """Go on from the histories that the run already has."""
        for history in self.run.replicas.values():
            self.declare(history.replica_set)

    def declare(self, replica_set: ReplicaSet) -> None:
        if replica_set.key not in self._comparisons:
            history = self.run.replicas.setdefault(replica_set.key, History(replica_set))
            members = len(self.run.groups[replica_set.group].ranks)
            self._comparisons[replica_set.key] = _Comparison(history, members)

    def add(self, rank: int, snapshot: Snapshot) -> None:
        self._comparisons[snapshot.replica_set].add(rank, snapshot)


@dataclass
class _Comparison:
    """Pairs the snapshots of one replica set by their moment, and keeps its `History` up to date.

    `_waiting` has the moments that some member has yet to reach, and `_order` has the same moments,
    sorted. `_latest` has each rank's last snapshot, which supplies the stack if the next comes
    without one.
    """

    _history: History
    _members: int
    _latest: Snapshots = field(default_factory=dict)
    _waiting: dict[Moment, Snapshots] = field(default_factory=dict)
    _order: list[Moment] = field(default_factory=list)

    def add(self, rank: int, snapshot: Snapshot) -> None:
        history = self._history
        previous = self._latest.get(rank) or history.last.get(rank)
        if snapshot.stack is None:
            snapshot = snapshot._replace(stack=previous.stack if previous else ())
        if previous and not history.has_changed:
            history.has_changed = bool(differing([previous, snapshot]))
        history.had_rate |= snapshot.has_rate
        if snapshot.overflow:
            history.overflows.setdefault(rank, snapshot)

        if snapshot.moment != UNWRAPPED and history.replica_set.standing is not Standing.UNSHARED:
            snapshot = self._pair(rank, snapshot)
        self._latest[rank] = snapshot
        if snapshot.moment == THE_END:
            history.ends[rank] = snapshot
        elif snapshot.moment == UNWRAPPED:
            history.unwrapped[rank] = snapshot
        elif snapshot.moment.after_step:
            history.last[rank] = snapshot
        elif not history.start and not history.last:
            history.start = snapshot

    def _pair(self, rank: int, snapshot: Snapshot) -> Snapshot:
        """Put a snapshot beside the other members' of its moment, and return it as it is kept."""
        moment = snapshot.moment
        if moment not in self._waiting:
            self._waiting[moment] = {}
            insort(self._order, moment)
        snapshots = self._waiting[moment]
        first = next(iter(snapshots.values()), snapshot)
        if snapshot.digests == first.digests:
            snapshot = snapshot._replace(digests=first.digests)  # One copy for all ranks.
        snapshots[rank] = snapshot
        if differing([first, snapshot]):
            self._note_difference(moment, snapshots)
        if len(snapshots) == self._members:
            self._settle(moment)
        elif len(self._order) > _MOST_WAITING:
            del self._waiting[self._order.pop(_MOST_WAITING // 2)]
        return snapshot

    def _note_difference(self, moment: Moment, snapshots: Snapshots) -> None:
        """Keep these at once, since other members may never come. Those that do join the dict."""
        history = self._history
        known = history.apart if moment.after_step else history.apart_before
        if moment == THE_END or (is_current(known, history) and moment_of(known) <= moment):
            return
        if moment.after_step:
            history.apart = snapshots
        else:
            history.apart_before = snapshots

    def _settle(self, moment: Moment) -> None:
        """Every member has reached this moment, so none will come to an earlier one."""
        history, snapshots = self._history, self._waiting[moment]
        if history.settled:
            note_reunion(history, snapshots)
        history.settled = snapshots
        if differing(snapshots.values()):
            self._note_difference(moment, snapshots)
        elif moment != THE_END:
            if history.apart or history.apart_before:
                history.rejoined = moment
            if moment.after_step:
                history.equal_after = max(snapshot.step for snapshot in snapshots.values())
        while self._order and self._order[0] <= moment:
            del self._waiting[self._order.pop(0)]


def is_current(difference: Snapshots, history: History) -> bool:
    """Return whether these snapshots exist, and the replicas have not been equal since."""
    if not difference:
        return False
    return history.rejoined is None or history.rejoined < moment_of(difference)
