"""A send that nobody will receive, or a receive that nobody will send to."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.findings import Finding, Kind, Section
from ..._model.records import TRANSFERS, Collective
from ..case import Case
from ..ledger import Ledger
from ..sites import bystanders, positions
from ..standstill import Absence
from ..waits import Wait


@dataclass(frozen=True, kw_only=True)
class MissedTransfer(Finding):
    rank: int
    record: Collective
    absent: frozenset[int]
    left: bool  # The rank finished without waiting for it.


def find(case: Case) -> Iterator[MissedTransfer]:
    match case.standstill:
        case Absence(Wait(rank, absent, record=Collective() as record)) if record.op in TRANSFERS:
            ledger, log = case.ledger, case.run.ranks[rank]
        case _:
            return
    left = log.over and not log.failure
    shown = {rank, *absent}
    here = Section(positions(ledger, case.waits, shown, record.group), record.group)
    sections = (here, *bystanders(ledger, case.waits, shown))
    yield MissedTransfer(
        kind=Kind.P2P_MISMATCH if left else Kind.P2P_DEADLOCK,
        culprits=tuple(sorted(absent)) if _pairs_up_elsewhere(ledger, rank, record) else (),
        sections=sections,
        doubts=case.doubts_about(sections),
        rank=rank,
        record=record,
        absent=absent,
        left=left,
    )


def _pairs_up_elsewhere(ledger: Ledger, rank: int, record: Collective) -> bool:
    """If so then this line is sound, and the peer's silence is the oddity."""
    if record.peer is None:
        return False
    for log in ledger.run.ranks:
        for index, other in enumerate(log.records):
            same_line = other.op == record.op and other.stack == record.stack
            same_pair = (log.rank, other.peer) == (rank, record.peer)
            if same_line and not same_pair and ledger.counterpart(log.rank, index):
                return True
    return False
