"""All members are in one call, but one of them is also stuck in a group whose others are not.

A GPU works in order, so the call that lacks members can hold up the one that lacks none.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.findings import Caveat, Finding, Kind, Remark, Section, Topic
from ..._model.records import TRANSFERS, UNKNOWN_OP, Collective
from ..case import Case
from ..sites import call_sites
from ..standstill import Unfinished


@dataclass(frozen=True, kw_only=True)
class QueuedBehind(Finding):
    kind: Kind = Kind.MISSING_RANK
    waiting: tuple[int, ...]
    record: Collective  # The call that lacks members.
    queued: str  # The group whose call lacks none.


def find(case: Case) -> Iterator[QueuedBehind]:
    run, ledger = case.run, case.ledger
    match case.standstill:
        case Unfinished(group=str(group), number=int(number)) if run.evidence.source == "log":
            members = ledger.members(group)
        case _:
            return
    calls = [
        (rank, index)
        for rank in members
        for index in run.ranks[rank].waits_in
        if (record := ledger.record(rank, index)).group != group
        if run.unlisted(record.group) and record.op not in (*TRANSFERS, UNKNOWN_OP)
    ]
    if calls and not run.unlisted(group):
        record = ledger.record(*calls[0])
        behind = call_sites(ledger, ledger.slot(group, number).items())
        yield QueuedBehind(
            sections=(Section(call_sites(ledger, calls)), Section(behind, topic=Topic.HELD_UP)),
            doubts=(Remark(Caveat.LOG_SHOWS_ONE_GROUP),),
            waiting=tuple(r for r, index in calls if ledger.record(r, index).group == record.group),
            record=record,
            queued=group,
        )
