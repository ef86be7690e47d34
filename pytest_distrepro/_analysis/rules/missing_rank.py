"""Some members of a group are in a collective that others will never join."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.findings import Caveat, Finding, Kind, Remark, Section
from ..._model.records import Collective
from ..blame import minority
from ..case import Case
from ..parting import parting
from ..sites import bystanders, positions
from ..standstill import Absence
from ..waits import Wait


@dataclass(frozen=True, kw_only=True)
class MissingRank(Finding):
    kind: Kind = Kind.MISSING_RANK
    record: Collective
    present: frozenset[int]
    absent: frozenset[int]  # Known not to have joined.
    silent: frozenset[int]  # Nothing says whether these have.


def find(case: Case) -> Iterator[MissingRank]:
    match case.standstill:
        case Absence(Wait(index=int(index), record=Collective() as record) as wait):
            ledger, run, group = case.ledger, case.run, record.group
        case _:
            return
    number = ledger.number(wait.rank, index)
    members = frozenset(ledger.members(group))
    present = members - wait.absent
    silent = frozenset(rank for rank in wait.absent if not run.knows(rank, group))
    absent = wait.absent - silent
    alone = len(present) == 1 and run.size_of(group) is None
    if not absent and (alone or len(silent) > len(present)):
        return  # Too few have spoken for the silence of the rest to mean anything.

    # A rank that is held up elsewhere has not chosen to stay away.
    chose = {rank for rank in absent if rank not in case.waits or run.ranks[rank].over}
    culprits = minority({rank: rank in present for rank in present | chose})
    if record.handling:
        culprits = tuple(sorted(present))
    remarks, doubts = [], []
    if silent and absent:
        remarks.append(Remark(Caveat.SILENT_RANKS, tuple(sorted(silent))))
    elif silent:
        culprits = tuple(sorted(silent))
        doubts.append(Remark(Caveat.SILENT_RANKS, culprits))
    if absent and run.evidence.source == "dump" and not run.semantics.dumps_transfers:
        remarks.append(Remark(Caveat.DUMPS_LACK_TRANSFERS))

    slot = ledger.slot(group, number)
    inside = {rank: Wait(rank, wait.absent, index) for rank, index in slot.items()}
    here = Section(positions(ledger, {**case.waits, **inside}, members, group), group, number)
    earlier = parting(ledger, group, number, wait.rank, sorted(chose or wait.absent))
    yield MissingRank(
        culprits=culprits,
        sections=(here, *earlier, *bystanders(ledger, case.waits, members)),
        doubts=tuple(doubts),
        remarks=tuple(remarks),
        record=record,
        present=present,
        absent=absent,
        silent=silent,
    )
