"""Ranks that each wait for the next can never go on."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from ..._model.findings import Caveat, Finding, Kind, Remark, Section, Topic
from ..._model.records import Collective
from ..._model.run import Ending
from ..analysis import Analysis
from ..blame import minority
from ..ledger import Ledger
from ..sites import positions
from ..standstill import Absence, Cycle, follow
from ..waits import Wait, waits_of_gpus


@dataclass(frozen=True, kw_only=True)
class WaitCycle(Finding):
    waits: tuple[Wait, ...]  # Those in the cycle.


def explain(analysis: Analysis, cycle: Cycle) -> WaitCycle:
    """Describe the cycle, and blame the ranks that skipped a call which other groups got through.

    That comparison counts calls from the start of the run, so it needs a live run's records.
    """
    found = describe(analysis, cycle)
    skipped: set[int] = set()
    for wait in found.waits:
        if _is_usual(analysis.ledger, wait):
            skipped |= wait.absent
    if skipped and skipped < set(cycle.ranks):
        return replace(found, culprits=tuple(sorted(skipped)))
    return found


def suspect_behind_late_ranks(analysis: Analysis, absence: Absence) -> WaitCycle | None:
    """Suspect a cycle through ranks that seem slow, while their GPUs wait for those who wait.

    A host can block behind its GPU where nothing shows it: in a launch once CUDA's queue is full,
    or in the first launch of a kernel that has yet to be loaded.
    """
    if analysis.run.ending is not Ending.TIMEOUT:
        return None
    unseen = waits_of_gpus(analysis.ledger, absence.late)
    standstill = follow(analysis.ledger, {**analysis.waits, **unseen})
    if not isinstance(standstill, Cycle):
        return None
    cycle = explain(analysis, standstill)
    doubt = Remark(Caveat.HOST_MAY_BE_BLOCKED, tuple(sorted(unseen)))
    return replace(cycle, doubts=(*cycle.doubts, doubt))


def describe(analysis: Analysis, cycle: Cycle) -> WaitCycle:
    """Describe the cycle, and blame the ranks that are out of step with the rest."""
    waits = tuple(cycle.blocked[rank] for rank in cycle.ranks)
    kind = Kind.GROUP_CYCLE
    if any(wait.meeting and not wait.is_destroy for wait in waits):
        kind = Kind.GROUP_CREATION
    elif any(wait.is_transfer for wait in waits):
        kind = Kind.P2P_DEADLOCK
    sites = positions(analysis.ledger, cycle.blocked, cycle.blocked)
    return WaitCycle(
        kind=kind,
        culprits=_out_of_step(analysis.ledger, waits),
        sections=(Section(sites, topic=Topic.CYCLE),),
        cycle=cycle.ranks,
        waits=waits,
    )


def _out_of_step(ledger: Ledger, cycle: Sequence[Wait]) -> tuple[int, ...]:
    """Return the ranks that are in the minority at every call of the cycle that has a majority."""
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
    """Return whether another group has got through the same line as often, as on a mesh.

    The call is then part of the program's pattern, and those who skipped it are at fault.
    """
    record = wait.record
    if record is None or wait.index is None or wait.is_transfer or not record.stack:
        return False
    line = record.op, record.unit, record.stack

    def calls(rank: int) -> list[int]:
        records = enumerate(ledger.run.ranks[rank].records)
        return [index for index, each in records if (each.op, each.unit, each.stack) == line]

    members = set(ledger.members(record.group))
    outsiders = [log.rank for log in ledger.run.ranks if log.rank not in members]
    if not outsiders:
        return False
    outsider = outsiders[0]
    position = calls(wait.rank).index(wait.index)
    theirs = calls(outsider)
    if position >= len(theirs):
        return False
    paired = ledger.run.groups[ledger.record(outsider, theirs[position]).group].paired
    return paired and not ledger.absent(outsider, theirs[position])
