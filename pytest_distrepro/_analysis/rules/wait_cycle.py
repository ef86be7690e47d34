"""Ranks that each wait for the next can never go on."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..._model.findings import Caveat, Finding, Kind, Remark, Section, Topic
from ..._model.records import TRANSFERS, Collective
from ..._model.run import RankLog
from ..blame import minority
from ..case import Case
from ..ledger import Ledger
from ..sites import positions
from ..standstill import Cycle, Unfinished
from ..waits import Wait


@dataclass(frozen=True, kw_only=True)
class WaitCycle(Finding):
    waits: tuple[Wait, ...]  # Those in the cycle.


def find(case: Case) -> Iterator[WaitCycle]:
    if isinstance(case.standstill, Cycle):
        yield _cycle(case, case.standstill)
    elif isinstance(case.standstill, Unfinished) and _may_hide_a_cycle(case):
        reached = Case(Ledger(replace(case.run, ranks=list(map(_as_reached, case.run.ranks)))))
        if isinstance(reached.standstill, Cycle):
            cycle = _cycle(reached, reached.standstill)
            yield replace(cycle, doubts=(*cycle.doubts, Remark(Caveat.DUMPS_LACK_STREAMS)))


def _may_hide_a_cycle(case: Case) -> bool:
    """A host that runs ahead seems, in a dump, to have joined calls that its GPU never reached."""
    if case.run.evidence.source != "dump" or not case.run.semantics.host_runs_ahead:
        return False
    records = [log.records[index] for log in case.run.ranks for index in log.waits_in]
    groups = {record.group for record in records}
    return len(groups) > 1 or any(record.op in TRANSFERS for record in records)


def _as_reached(log: RankLog) -> RankLog:
    if not log.waits_in:
        return log
    return replace(log, records=log.records[: max(log.waits_in) + 1])


def _cycle(case: Case, cycle: Cycle) -> WaitCycle:
    waits = tuple(cycle.blocked[rank] for rank in cycle.ranks)
    kind = Kind.GROUP_CYCLE
    if any(wait.meeting for wait in waits):
        kind = Kind.GROUP_CREATION
    elif any(wait.is_transfer for wait in waits):
        kind = Kind.P2P_DEADLOCK
    sections = (Section(positions(case.ledger, cycle.blocked, cycle.blocked), topic=Topic.CYCLE),)
    return WaitCycle(
        kind=kind,
        culprits=_out_of_step(case.ledger, waits),
        sections=sections,
        doubts=case.doubts_about(sections),
        cycle=cycle.ranks,
        waits=waits,
    )


def _out_of_step(ledger: Ledger, cycle: Sequence[Wait]) -> tuple[int, ...]:
    """The ranks that are outvoted wherever the cycle has a majority, present or absent."""
    skipped = frozenset[int]().union(*(wait.absent for wait in cycle if _is_usual(ledger, wait)))
    if skipped and skipped < {wait.rank for wait in cycle}:
        return tuple(sorted(skipped))
    votes = []
    for wait in cycle:
        if wait.meeting:
            members = wait.meeting.ranks
        elif wait.record and not wait.is_transfer:
            members = ledger.members(wait.record.group)
        else:
            continue
        if outvoted := minority({rank: rank in wait.absent for rank in members}):
            votes.append(set(outvoted))
    if votes:
        return tuple(sorted(set.intersection(*votes)))

    # Among pairs there is no majority, but one rank may wait in another kind of call than the rest.
    def kind_of_call(record: Collective | None) -> Hashable:
        return record and (record.op, ledger.run.groups[record.group].label)

    return minority({wait.rank: kind_of_call(wait.record) for wait in cycle})


def _is_usual(ledger: Ledger, wait: Wait) -> bool:
    """Whether a group beside this one has got through the same line as often, as on a mesh."""
    record = wait.record
    if record is None or wait.index is None or wait.is_transfer or not record.stack:
        return False
    if ledger.run.is_partial:  # Its ranks' records may begin at different places.
        return False
    line = record.op, record.unit, record.stack

    def calls(rank: int) -> list[int]:
        records = enumerate(ledger.run.ranks[rank].records)
        return [index for index, each in records if (each.op, each.unit, each.stack) == line]

    members = set(ledger.members(record.group))
    outsider = next((log.rank for log in ledger.run.ranks if log.rank not in members), None)
    if outsider is None:
        return False
    position, theirs = calls(wait.rank).index(wait.index), calls(outsider)
    if position >= len(theirs):
        return False
    paired = ledger.run.groups[ledger.record(outsider, theirs[position]).group].paired
    return paired and not ledger.absent(outsider, theirs[position])
