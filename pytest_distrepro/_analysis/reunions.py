"""Tells from two moments in a row whether a program has brought its replicas together.

The evidence is always a change in the parameters themselves. The size of a message only rules an
exchange out: a call cannot have carried more elements than it has.
"""

from __future__ import annotations

from .._model.replicas import History, Snapshot, Snapshots, compared, differing, moment_of


def note_reunion(history: History, now: Snapshots) -> None:
    """Compare the moment that has just been settled with the one that was settled before it."""
    before, reunions = history.settled, history.reunions
    were_apart, are_apart = differing(before.values()), differing(now.values())
    if not were_apart and not reunions.count:
        return
    equal = compared(now.values()) - are_apart
    made_equal = were_apart & equal
    if are_apart and not _could_have_been_sent(made_equal, history, now):
        made_equal = set()  # A few values in low precision may meet by chance.

    averaged: set[int] = set()
    if were_apart:
        averaged = _mixed_between_steps(history, now)
    if made_equal and _count_contributors(made_equal, history, now) > 1:
        averaged |= made_equal
    for place in averaged:
        reunions.averaged[place] = reunions.averaged.get(place, 0) + 1
    if made_equal or averaged:
        reunions.count += 1
    # If the steps in between have no snapshots, being equal again is all that shows of a reunion.
    if made_equal or averaged or equal & reunions.averaged.keys():
        reunions.latest_step = max(snapshot.model_steps for snapshot in now.values())


def _size_of(places: set[int], history: History) -> int:
    sizes = history.replica_set.sizes
    return sum(size for place, size in enumerate(sizes) if place in places)


def _could_have_been_sent(places: set[int], history: History, now: Snapshots) -> bool:
    """Return whether these parameters have several elements, and some rank has moved that many."""
    moved = max(now[rank].traffic.moved - history.settled[rank].traffic.moved for rank in now)
    return 1 < _size_of(places, history) <= moved


def _pooled_between(earlier: Snapshot, later: Snapshot) -> int:
    return later.traffic.pooled - earlier.traffic.pooled


def _count_contributors(places: set[int], history: History, now: Snapshots) -> int:
    """Return how many ranks have put in enough for these parameters since the moment before."""
    size = max(_size_of(places, history), 1)
    return sum(_pooled_between(history.settled[rank], now[rank]) >= size for rank in now)


def _mixed_between_steps(history: History, now: Snapshots) -> set[int]:
    """Return the parameters that several ranks have sent and then rewritten, with no step between.

    Gossip and elastic averaging do so, and never make the replicas equal.
    """
    before = history.settled
    if not moment_of(before).after_step or moment_of(now).after_step:
        return set()
    rewritten: set[int] = set()
    ranks = 0
    for rank, later in now.items():
        earlier = before[rank]
        if earlier.updater != "optimizer" or earlier.model_steps != later.model_steps:
            continue
        changed = differing([earlier, later])
        if 0 < _size_of(changed, history) <= _pooled_between(earlier, later):
            rewritten |= changed
            ranks += 1
    return rewritten if ranks > 1 else set()
