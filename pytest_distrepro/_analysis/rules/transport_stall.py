"""Everyone has joined a call and it does not end, so the fault lies below the user's code."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..._model.findings import Caveat, Finding, Kind, Remark, Section
from ..._model.run import Ending
from ..blame import unless_all
from ..case import Case
from ..sites import positions
from ..standstill import Unfinished
from . import nccl_hazard, rank_error

Remarks = tuple[Remark, ...]


@dataclass(frozen=True, kw_only=True)
class NeverFinished(Finding):
    stuck: Unfinished
    op: str = ""
    surely_agreed: bool = True  # Every member's call is known, and they match.
    elsewhere: tuple[int, ...] = ()  # Ranks of a dead job that are stuck in other groups.
    likely_cause: Finding | None = None


@dataclass(frozen=True, kw_only=True)
class NeverStarted(Finding):
    """Every rank has issued the call, and some GPUs are busy with something before it."""

    kind: Kind = Kind.STALL
    behind: tuple[int, ...]


def find(case: Case) -> Iterator[Finding]:
    stuck, ledger, run = case.standstill, case.ledger, case.run
    if not isinstance(stuck, Unfinished):
        return
    sites = positions(ledger, case.waits, case.waits, stuck.group)
    sections = (Section(sites, stuck.group, stuck.number),)
    record = stuck.wait.record
    if record is None:
        yield NeverFinished(kind=Kind.INIT_TIMEOUT, sections=sections, stuck=stuck)
        return
    found = NeverFinished(kind=Kind.TRANSPORT_STALL, sections=sections, stuck=stuck, op=record.op)
    connecting = stuck.number == 1 and run.semantics.connects_on_first_use
    knows_device = run.groups[record.group].has_device or record.names_device
    if record.op == "barrier" and connecting and not knows_device:
        yield replace(found, kind=Kind.BARRIER_DEADLOCK)
    elif not run.is_partial and _broke_off(case):
        yield from rank_error.find_symptoms(case)
    elif not run.is_partial:
        yield _earned(case, found)
    elif stuck.wait.is_transfer:
        yield replace(found, doubts=case.doubts_about(sections))
    elif stuck.is_known_collective(ledger):
        doubts, remarks = gaps(case, stuck)
        surely_agreed = not doubts
        if _may_be_ending(case, stuck):
            doubts = (*doubts, Remark(Caveat.DUMP_MAY_BE_EARLY))
            remarks = (Remark(Caveat.DUMPS_LACK_REDUCE_OP),)
        if connecting:
            remarks = (Remark(Caveat.FIRST_OP_CONNECTS), *remarks)
        waiting = {log.rank for log in run.ranks if log.waits_in}
        yield replace(
            found,
            doubts=doubts,
            remarks=remarks,
            op=min(each.op for each in stuck.described(ledger).values()),
            surely_agreed=surely_agreed,
            elsewhere=tuple(sorted(waiting.difference(ledger.members(record.group)))),
        )


def _broke_off(case: Case) -> bool:
    """The backend raised before anyone had waited in vain, so its own words say the most."""
    logs = case.run.ranks
    timed_out = case.run.ending is Ending.TIMEOUT or any(log.abandoned for log in logs)
    return not timed_out and any(log.failure and log.failure.gave_up for log in logs)


def _may_be_ending(case: Case, stuck: Unfinished) -> bool:
    """Some members' dumps have the call finished, and no log says that the rest waited long."""
    assert stuck.group is not None
    assert stuck.number is not None
    evidence = case.run.evidence
    if evidence.source != "dump" or case.run.timeout:
        return False
    slot = case.ledger.slot(stuck.group, stuck.number)
    return any(index not in evidence.unfinished.get(rank, ()) for rank, index in slot.items())


def _earned(case: Case, found: NeverFinished) -> Finding:
    """The transport is at fault only if every GPU began the call, and its order is sound."""
    ledger, waits = case.ledger, case.waits
    if not case.run.semantics.host_runs_ahead or case.run.ending is not Ending.TIMEOUT:
        return found
    inside = found.stuck.inside
    if behind := tuple(r for r in inside if waits[r].index in case.run.ranks[r].unstarted):
        doubts = (Remark(Caveat.CALL_NOT_STARTED, behind),)
        culprits = unless_all(behind, inside)
        return NeverStarted(
            culprits=culprits, sections=found.sections, doubts=doubts, behind=behind
        )
    if not ledger.has_loose_ends() and (hazard := next(nccl_hazard.jams(case), None)):
        sections = (*found.sections, *hazard.sections)
        doubts = (Remark(Caveat.MAY_NOT_JAM),)
        return replace(
            found, kind=Kind.STALL, sections=sections, doubts=doubts, likely_cause=hazard
        )
    return found


def gaps(case: Case, stuck: Unfinished) -> tuple[Remarks, Remarks]:
    """The doubts and remarks that logs or dumps leave about whether the members' calls agree."""
    assert stuck.group is not None
    described = stuck.described(case.ledger)
    doubts = []
    if unseen := tuple(rank for rank in case.ledger.members(stuck.group) if rank not in described):
        doubts.append(Remark(Caveat.CALL_NOT_DESCRIBED, unseen, (stuck.number,)))
    if case.run.size_of(stuck.group) is None:
        doubts.append(Remark(Caveat.GROUP_SIZE_UNKNOWN))
    if any(record.op == "all_to_all" for record in described.values()):
        doubts.append(Remark(Caveat.SPLITS_UNKNOWN))
    if case.run.evidence.source == "log":
        return tuple(doubts), (Remark(Caveat.LOG_LACKS_DTYPE),)
    remarks = [Remark(Caveat.DUMPS_LACK_REDUCE_OP)]
    if not case.run.timeout:  # Or the job's log shows that it had hung.
        remarks.append(Remark(Caveat.DUMPS_MAY_BE_OF_A_RUNNING_JOB))
    return tuple(doubts), tuple(remarks)
