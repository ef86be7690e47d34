"""Tells which parameters look like forgotten replicas, though nothing declares them to be any.

Having begun equal is not enough, since experts, pipeline stages and shards made by hand often do.
A forgotten replica also drifts while its ranks train together, and takes part in no exchange.
"""

from __future__ import annotations

from .._model.replicas import History, Snapshots, compared, differing, moment_of


def suspects_among(places: set[int], history: History, outcome: Snapshots) -> set[int]:
    """Return those of the differing parameters at `places` that were likely meant to be equal."""
    if not history.start or not history.apart:
        return set()
    snapshots = outcome.values()
    if not any(each.traffic.calls for each in snapshots):
        return set()  # Each rank trains alone.
    if any(each.makes_in_each_step("routes") for each in snapshots):
        return set()  # They are experts or pipeline stages, or they gossip.

    began_apart = _began_apart(history)
    suspects = places - began_apart - history.reunions.averaged.keys()
    if any(each.makes_in_each_step("gathers") for each in snapshots):
        return suspects - set(history.replica_set.may_be_shards)
    if began_apart:
        return set()  # Each rank has a model of its own.
    if history.reunions.count > 1 and not history.reunions.averaged:
        return set()  # They are copied from rank to rank, or reset.
    has_wrapper_traffic = any(each.traffic.by_wrappers for each in snapshots)
    is_beside_replicas = has_wrapper_traffic or _some_stay_equal(history, outcome)
    if not is_beside_replicas and any(each.traffic.pooled for each in snapshots):
        return set()  # Any of them may have been in what was pooled.
    return suspects


def _began_apart(history: History) -> set[int]:
    assert history.start is not None
    before = history.apart_before
    if before and moment_of(before) <= history.start.moment:
        return differing(before.values())
    return set()


def _some_stay_equal(history: History, outcome: Snapshots) -> bool:
    """Return whether some of the parameters are trained, and are kept or made equal."""
    assert history.start is not None
    equal = compared(outcome.values()) - differing(outcome.values())
    changed = differing([history.start, next(iter(outcome.values()))])
    return bool(equal & changed or history.reunions.averaged)
