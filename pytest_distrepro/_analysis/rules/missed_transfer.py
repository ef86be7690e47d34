"""A rank has issued a send that nobody will receive, or a receive that nobody will answer."""

from dataclasses import dataclass

from ..._model.findings import Finding, Kind, Section
from ..._model.records import Collective
from ..analysis import Analysis
from ..ledger import Ledger
from ..sites import bystanders, positions
from ..waits import Wait


@dataclass(frozen=True, kw_only=True)
class MissedTransfer(Finding):
    rank: int
    record: Collective
    absent: frozenset[int]
    left: bool  # The rank finished without waiting for it.


def explain(analysis: Analysis, wait: Wait) -> MissedTransfer:
    """Describe a transfer that lacks its other half.

    Either side could be wrong, so the peer is blamed only if the same line works between other
    ranks.
    """
    ledger, waits = analysis.ledger, analysis.waits
    rank, absent, record = wait.rank, wait.absent, wait.record
    assert record is not None
    log = analysis.run.ranks[rank]
    left = log.over and not log.failure
    shown = {rank, *absent}
    here = Section(positions(ledger, waits, shown, record.group), record.group)
    culprits: tuple[int, ...] = ()
    if _pairs_up_elsewhere(ledger, rank, record):
        culprits = tuple(sorted(absent))
    return MissedTransfer(
        kind=Kind.P2P_MISMATCH if left else Kind.P2P_DEADLOCK,
        culprits=culprits,
        sections=(here, *bystanders(ledger, waits, shown)),
        rank=rank,
        record=record,
        absent=absent,
        left=left,
    )


def _pairs_up_elsewhere(ledger: Ledger, rank: int, record: Collective) -> bool:
    """Return whether this line's transfers have found their other half between other ranks.

    The line is then sound, and the fault lies with the peer that does not answer it.
    """
    if record.peer is None:
        return False
    for log in ledger.run.ranks:
        for index, other in enumerate(log.records):
            same_line = other.op == record.op and other.stack == record.stack
            same_pair = (log.rank, other.peer) == (rank, record.peer)
            if same_line and not same_pair and ledger.counterpart(log.rank, index):
                return True
    return False
