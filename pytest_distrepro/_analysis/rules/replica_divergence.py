"""Parameters that the program declared as replicas must be equal after each optimizer step."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from ..._model.findings import Caveat, Finding, Kind, Remark, Section, Site, State
from ..._model.replicas import DIGEST_SIZE, History, Roster, Snapshots, Standing
from ..._model.run import RankLog, Run
from ..blame import minority
from ..case import Case
from ..replicas import moment_of

_COPIES = ("broadcast", "scatter", "send")
_MOST_METRICS = 4  # Elements. Any other call with more may carry a parameter.


class Cause(Enum):
    ADDED = auto()
    IGNORED = auto()
    STARTED_APART = auto()
    STEP_SKIPPED = auto()
    LEARNING_RATE = auto()
    SETTINGS = auto()
    WRITTEN = auto()  # By something other than the optimizer.
    UNFROZEN = auto()
    NOT_REDUCED = auto()
    GRADIENTS = auto()  # They differ although something was reduced.
    STATE = auto()  # All else that goes into the step agrees.


@dataclass(frozen=True, kw_only=True)
class ReplicaDivergence(Finding):
    kind: Kind = Kind.REPLICA_DIVERGENCE
    roster: Roster  # One of those that show it.
    names: tuple[str, ...]
    step: int
    cause: Cause
    snapshots: Snapshots


def find(case: Case) -> Iterator[ReplicaDivergence]:
    """One for each wrapped model: what comes after its first divergence may only follow from it."""
    by_model: dict[Hashable, list[History]] = defaultdict(list)
    for seen in case.run.replicas.values():
        history = seen if seen.apart else replace(seen, apart=_left_behind(seen, case))
        if history.apart and not _is_meant(history, case.run):
            by_model[history.roster.stack].append(history)
    for histories in sorted(by_model.values(), key=lambda some: min(map(_precedence, some))):
        first = min(histories, key=_precedence)
        symptom = _step(first), _cause(first)
        yield _divergence(first, [h for h in histories if (_step(h), _cause(h)) == symptom])


def _left_behind(history: History, case: Case) -> Snapshots:
    """A member that stops stepping has no snapshot to pair with the others', so take its last."""
    if not history.last or not history.start:
        return {}
    logs, never_stepped = case.run.ranks, history.start._replace(step=0)
    members = case.ledger.members(history.roster.group)
    last = {rank: history.last.get(rank, never_stepped) for rank in members}
    leader = max(last, key=lambda rank: last[rank].moment)
    latest = last[leader]
    behind = (
        snapshot.step < latest.step and snapshot.digests != latest.digests
        for rank, snapshot in last.items()
        if _took_fewer_steps(logs[rank], logs[leader])
    )
    if not any(behind) or _may_have_passed_them_on(leader, history, case):
        return {}
    return {leader: latest} | last


def _took_fewer_steps(log: RankLog, other: RankLog) -> bool:
    """By their own word, since a step may go without a snapshot."""
    return log.steps is not None and other.steps is not None and log.steps < other.steps


def _may_have_passed_them_on(rank: int, history: History, case: Case) -> bool:
    """After its last step, as `join()` and a parameter server do."""
    number = history.last[rank].moment.collectives
    before = case.ledger.slot(history.roster.group, number).get(rank)
    if before is None:
        return True
    after = case.run.ranks[rank].records[before + 1 :]
    return any(each.op in _COPIES or (each.numel_in or 0) > _MOST_METRICS for each in after)


def _step(history: History) -> int:
    return max(snapshot.step for snapshot in history.apart.values())


def _precedence(history: History) -> tuple[int, bool, str]:
    """If the managed parameters differ too, the cause is not peculiar to the others."""
    return _step(history), history.roster.standing is not Standing.MANAGED, history.roster.group


def _differed_before(history: History) -> bool:
    before = history.apart_before
    return bool(before) and moment_of(before) < moment_of(history.apart)


def _is_meant(history: History, run: Run) -> bool:
    """Local SGD brings its replicas together again. Experts and shards never were replicas."""
    if history.rejoined and history.rejoined > moment_of(history.apart):
        return True
    roster = history.roster
    if roster.standing is Standing.IGNORED:
        return _differed_before(history) or bool(_forward_exchanges(run, history))
    if roster.standing is Standing.ADDED:
        return "all_to_all" in _forward_exchanges(run, history)
    return False


def _forward_exchanges(run: Run, history: History) -> set[str]:
    """The ops by which the model's own forward code talks among the holders of the replicas."""
    holders = set(history.apart)
    shared = {name for name, group in run.groups.items() if len(holders & {*group.ranks}) > 1}
    return {
        record.op
        for record in run.ranks[min(holders)].records
        if record.phase == "forward" and record.group in shared
        if record.unit is None and record.issuer != "ddp"
    }


def _cause(history: History) -> Cause:
    snapshots, standing = history.apart.values(), history.roster.standing

    def differ_in(field: str) -> bool:
        return len({getattr(snapshot, field) for snapshot in snapshots}) > 1

    if standing is Standing.ADDED:
        return Cause.ADDED
    if standing is Standing.IGNORED:
        return Cause.IGNORED
    if _differed_before(history) and _step(history) == 1:
        return Cause.STARTED_APART
    if differ_in("step"):
        return Cause.STEP_SKIPPED
    if differ_in("rates"):
        return Cause.LEARNING_RATE
    if differ_in("settings"):
        return Cause.SETTINGS
    if differ_in("writes") or _differed_before(history):
        return Cause.WRITTEN
    if standing is Standing.FROZEN:
        return Cause.UNFROZEN if differ_in("gradients") else Cause.WRITTEN
    if not differ_in("gradients"):
        return Cause.STATE
    return Cause.GRADIENTS if all(each.reduced for each in snapshots) else Cause.NOT_REDUCED


def _differing(history: History) -> Iterator[str]:
    distinct = {snapshot.digests for snapshot in history.apart.values()}
    for place, name in enumerate(history.roster.names):
        start = place * DIGEST_SIZE
        if len({digests[start : start + DIGEST_SIZE] for digests in distinct}) > 1:
            yield name


def _odd_ranks(snapshots: Snapshots) -> tuple[int, ...]:
    return minority({rank: snapshot.digests for rank, snapshot in snapshots.items()})


def _divergence(first: History, alike: list[History]) -> ReplicaDivergence:
    """On a mesh, each of several groups may show the same fault."""
    roster, cause = first.roster, _cause(first)
    snapshots = dict(sorted(pair for history in alike for pair in history.apart.items()))
    steps = [Site(r, State.STEPPED, s.stack or (), number=s.step) for r, s in snapshots.items()]
    wraps = [Site(rank, State.WRAPPED, roster.stack) for rank in snapshots if roster.stack]
    groups = {history.roster.group for history in alike}
    return ReplicaDivergence(
        culprits=tuple(sorted({rank for history in alike for rank in _odd_ranks(history.apart)})),
        sections=(Section((*wraps, *steps), roster.group if len(groups) == 1 else None),),
        doubts=(Remark(Caveat.MAY_BE_PER_RANK),) if cause is Cause.IGNORED else (),
        roster=roster,
        names=tuple(dict.fromkeys(name for history in alike for name in _differing(history))),
        step=_step(first),
        cause=cause,
        snapshots=snapshots,
    )
