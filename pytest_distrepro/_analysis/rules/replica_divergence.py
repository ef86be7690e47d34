"""Parameters that the program declared as replicas must end equal, however they got there.

The finding is certain if trained, declared replicas differ at their end, and nothing shows that the
program means them to. Anything less is a suspicion, and `Doubt` says what it lacks.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple

from ..._model.findings import Caveat, Finding, Kind, Remark, Section, Site, State
from ..._model.replicas import (
    EARLY_STEPS,
    History,
    ReplicaSet,
    Snapshot,
    Snapshots,
    Standing,
    compared,
    differing,
    digest_at,
    moment_of,
)
from ..._model.run import Ending, Run
from ..analysis import Analysis
from ..blame import minority
from ..drift_causes import Cause, cause_of
from ..replicas import is_current
from ..undeclared import suspects_among


class Doubt(Enum):
    NO_END = auto()  # Nothing shows how they ended.
    EXCHANGED = auto()  # The program brings them together itself.
    MAY_BE_EXCHANGED = auto()  # It sends tensors like them, in steps that have no snapshot.
    FROZEN = auto()
    MAY_BE_SHARDS = auto()
    UNDECLARED = auto()


@dataclass(frozen=True, kw_only=True)
class ReplicaDivergence(Finding):
    kind: Kind = Kind.REPLICA_DIVERGENCE
    replica_set: ReplicaSet  # One of those that show it.
    names: tuple[str, ...]
    step: int | None  # None if only the end shows it.
    equal_after: int  # The latest step after which they were seen to be equal.
    cause: Cause
    doubt: Doubt | None
    snapshots: Snapshots


@dataclass(frozen=True, kw_only=True)
class ReplicasNotRead(Finding):
    kind: Kind = Kind.NOT_CHECKED
    problem: str


class _Drift(NamedTuple):
    """How one replica set's replicas differ."""

    history: History
    first: Snapshots  # The first that show it.
    places: set[int]  # Of the parameters that they show it in.
    cause: Cause
    doubt: Doubt | None

    @property
    def step(self) -> int | None:
        if self.first is self.history.ends and self.cause is not Cause.STEP_SKIPPED:
            return None
        return max(snapshot.step for snapshot in self.first.values())

    @property
    def precedence(self) -> tuple[bool, float, bool, str]:
        """The key that sorts drifts: certain ones first, and then the earliest.

        Within a step, managed parameters come first. If they differ too, the cause is not peculiar
        to the others.
        """
        replica_set = self.history.replica_set
        step = float("inf") if self.step is None else self.step
        return (
            self.doubt is not None,
            step,
            replica_set.standing is not Standing.MANAGED,
            replica_set.group,
        )


def find(analysis: Analysis) -> Iterator[Finding]:
    """Yield a finding for each model whose replicas differ.

    A model has several replica sets, which share the stack at which it was wrapped. Only its first
    divergence is reported, since later ones may only follow from it.
    """
    run = analysis.run
    by_model: dict[Hashable, list[History]] = defaultdict(list)
    for history in run.replicas.values():
        if history.replica_set.standing is not Standing.UNSHARED:
            by_model[history.replica_set.stack].append(history)

    found = []
    for histories in by_model.values():
        if drifts := _drifts_of_model(histories, run):
            found.append(drifts)
    has_copies = False
    for first, *_ in found:
        if first.history.replica_set.stack and _trains_copies(first):
            has_copies = True
    for first, *others in sorted(found, key=lambda drifts: drifts[0].precedence):
        if has_copies and first.history.replica_set.standing is Standing.UNDECLARED:
            continue  # These are the copies.
        symptom = first.step, first.cause, first.doubt
        alike = [each for each in others if (each.step, each.cause, each.doubt) == symptom]
        yield _divergence(first, [first, *alike])
    if not found:
        yield from _not_read(run)


def _drifts_of_model(histories: list[History], run: Run) -> list[_Drift]:
    """Return the drifts of one model's replica sets, with the one to report first."""
    is_exchanged = any(map(_is_exchanged_on_purpose, histories))
    drifts = []
    for history in histories:
        if drift := _drift(history, is_exchanged, run):
            drifts.append(drift)
    return sorted(drifts, key=lambda drift: drift.precedence)


def _drift(history: History, is_exchanged: bool, run: Run) -> _Drift | None:
    """Return how a replica set's replicas differ, unless they do not or clearly are meant to."""
    is_finished = run.ending is Ending.FINISHED
    outcome, has_ended = _outcome(history, run)
    places = differing(outcome.values())
    if not places or _is_local_sgd(history, outcome, places):
        return None
    if is_exchanged and not is_finished:
        return None

    standing = history.replica_set.standing
    doubt = None
    if standing in (Standing.UNDECLARED, Standing.IGNORED) or _parted_unwrapped(history, places):
        places = suspects_among(places, history, outcome)
        doubt = Doubt.UNDECLARED
    elif standing is Standing.ADDED and _in_each_step(outcome, "routes"):
        return None  # They are experts.
    elif is_exchanged:
        doubt = Doubt.EXCHANGED
    elif not has_ended:
        doubt = Doubt.NO_END
    elif not (trained := places - _frozen(outcome)):
        doubt = Doubt.FROZEN
    elif standing is Standing.ADDED and _in_each_step(outcome, "gathers"):
        doubt = Doubt.MAY_BE_SHARDS
    elif _may_be_exchanged_unseen(history, outcome):
        doubt = Doubt.MAY_BE_EXCHANGED
    else:
        places = trained
    if not places:
        return None

    first = outcome
    if is_current(history.apart, history) and (early := places & differing(history.apart.values())):
        first, places = history.apart, early
    return _Drift(history, first, places, cause_of(first, history), doubt)


def _outcome(history: History, run: Run) -> tuple[Snapshots, bool]:
    """Return the snapshots that best show how the replicas ended, and whether they are the last."""
    if compared(history.ends.values()):
        return history.ends, True
    if not is_current(history.apart, history):
        return _left_behind(history, run), False
    settled = history.settled
    if settled and moment_of(settled) > moment_of(history.apart) and compared(settled.values()):
        return settled, False
    if run.ending is not Ending.FINISHED:
        return {}, False  # In a running job, one difference may be undone before the next step.
    return history.apart, False


def _left_behind(history: History, run: Run) -> Snapshots:
    """Return each member's last snapshot, if some stopped stepping and were sent nothing after.

    Such snapshots are of different moments, so they have never been compared.
    """
    if run.ending is not Ending.FINISHED or not history.last or not history.start:
        return {}
    members = run.groups[history.replica_set.group].ranks
    last = {rank: history.last.get(rank, history.start._replace(step=0)) for rank in members}
    steps = {run.ranks[rank].steps for rank in members}
    if None in steps or len(steps) == 1 or len({each.step for each in last.values()}) == 1:
        return {}
    leader = max(last, key=lambda rank: last[rank].moment)
    for record in reversed(run.ranks[leader].records):
        if record.phase == "backward":
            break
        if record.op in ("broadcast", "scatter", "send"):  # As in `join()`.
            return {}
    return last


def _model_steps(snapshots: Snapshots) -> int:
    return max((snapshot.model_steps for snapshot in snapshots.values()), default=0)


def _is_exchanged_on_purpose(history: History) -> bool:
    """Return whether the program has a habit of bringing these replicas together.

    One copy, as by a broadcast, shows no habit. One averaging does if the program asked for local
    steps, or if it has not gone on for longer since than before.
    """
    reunions, latest = history.reunions, history.ends or history.settled
    if reunions.count > 1:
        return True
    if not reunions.averaged:
        return False
    asked = any(snapshot.sync != "always" for snapshot in latest.values())
    return asked or _is_recent(history, latest)


def _is_recent(history: History, outcome: Snapshots) -> bool:
    """Return whether the model has made no more steps since its last reunion than before it."""
    return _model_steps(outcome) <= 2 * history.reunions.latest_step


def _is_local_sgd(history: History, outcome: Snapshots, places: set[int]) -> bool:
    """Return whether all that differs is averaged again and again, and is between two times."""
    if any(snapshot.sync == "local SGD" for snapshot in outcome.values()):
        return True
    averaged = history.reunions.averaged
    return all(averaged.get(place, 0) > 1 for place in places) and _is_recent(history, outcome)


def _may_be_exchanged_unseen(history: History, ends: Snapshots) -> bool:
    has_every_step = 0 < _model_steps(ends) <= EARLY_STEPS
    if has_every_step or history.reunions.count:
        return False
    return sum(snapshot.sent_alike for snapshot in ends.values()) > 1


def _parted_unwrapped(history: History, places: set[int]) -> bool:
    """Return whether these were still equal when DDP, which declared them, was freed."""
    unwrapped = history.unwrapped.values()
    if len(unwrapped) < max(len(history.ends), 2):
        return False
    return places <= compared(unwrapped) - differing(unwrapped)


def _frozen(ends: Snapshots) -> set[int]:
    """Return the places of the parameters that are frozen on every rank."""
    return set.intersection(*(set(snapshot.frozen) for snapshot in ends.values()))


def _in_each_step(snapshots: Snapshots, calls: Literal["gathers", "routes"]) -> bool:
    return any(snapshot.makes_in_each_step(calls) for snapshot in snapshots.values())


def _trains_copies(drift: _Drift) -> bool:
    return any(snapshot.updater == "copies" for snapshot in drift.first.values())


def _odd_ranks(drift: _Drift) -> tuple[int, ...]:
    def values(snapshot: Snapshot) -> bytes:
        return b"".join(digest_at(snapshot, place) for place in drift.places)

    return minority({rank: values(snapshot) for rank, snapshot in drift.first.items()})


def _divergence(first: _Drift, alike: list[_Drift]) -> ReplicaDivergence:
    """Return one finding for all the drifts in `alike`, of which `first` is one.

    On a mesh, each of several groups may show the same fault. The finding names a group only if
    there is just one.
    """
    replica_set = first.history.replica_set
    snapshots: Snapshots = {}
    names: dict[str, None] = {}
    culprits: set[int] = set()
    for drift in alike:
        snapshots |= drift.first
        culprits.update(_odd_ranks(drift))
        for place in sorted(drift.places):
            names[drift.history.replica_set.names[place]] = None
    snapshots = dict(sorted(snapshots.items()))

    sites = []
    if replica_set.stack:
        sites = [Site(rank, State.WRAPPED, replica_set.stack) for rank in snapshots]
    for rank, snapshot in snapshots.items():
        if snapshot.updater == "backward":
            sites.append(Site(rank, State.STEPPED_IN_BACKWARD, snapshot.stack or ()))
        elif snapshot.stack or first.cause is Cause.STEP_SKIPPED:
            sites.append(Site(rank, State.STEPPED, snapshot.stack or (), number=snapshot.step))
    groups = {drift.history.replica_set.group for drift in alike}
    return ReplicaDivergence(
        culprits=tuple(sorted(culprits)),
        sections=(Section(tuple(sites), replica_set.group if len(groups) == 1 else None),),
        doubts=(Remark(Caveat.MAY_BE_MEANT),) if first.doubt else (),
        certain=first.doubt is None,
        replica_set=replica_set,
        names=tuple(names),
        step=first.step,
        equal_after=first.history.equal_after,
        cause=first.cause,
        doubt=first.doubt,
        snapshots=snapshots,
    )


def _not_read(run: Run) -> Iterator[ReplicasNotRead]:
    """Yield a finding if some rank could not take the last snapshot of declared replicas."""
    for history in run.replicas.values():
        replica_set = history.replica_set
        failed = {rank: end.problem for rank, end in history.ends.items() if end.problem}
        if failed and replica_set.declared_by != "nothing":
            sites = tuple(Site(rank, State.WRAPPED, replica_set.stack) for rank in failed)
            yield ReplicasNotRead(sections=(Section(sites),), problem=failed[min(failed)])
            return
