"""Some members of a group are in a collective that others will never join."""

from dataclasses import dataclass

from ..._model.findings import Finding, Kind, Section
from ..._model.records import Collective
from ..analysis import Analysis
from ..blame import minority
from ..parting import parting
from ..sites import bystanders, positions
from ..waits import Wait


@dataclass(frozen=True, kw_only=True)
class MissingRank(Finding):
    kind: Kind = Kind.MISSING_RANK
    record: Collective
    present: frozenset[int]
    absent: frozenset[int]  # These are known not to have joined.
    silent: frozenset[int]  # Nothing says whether these have.


def explain(analysis: Analysis, wait: Wait) -> MissingRank:
    """Describe the collective, and blame the smaller side.

    If one rank of eight is in a barrier, it has most likely made a call too many. If seven are, the
    eighth has most likely skipped one.
    """
    ledger, run, waits = analysis.ledger, analysis.run, analysis.waits
    record = wait.record
    assert record is not None
    assert wait.index is not None
    group = record.group
    number = ledger.number(wait.rank, wait.index)
    members = frozenset(ledger.members(group))
    present = members - wait.absent
    absent = frozenset(rank for rank in wait.absent if run.knows(rank, group))

    # A rank that is held up elsewhere has not chosen to stay away.
    stayed_away = {rank for rank in absent if rank not in waits or run.ranks[rank].over}
    culprits = minority({rank: rank in present for rank in present | stayed_away})
    if record.handling:
        culprits = tuple(sorted(present))

    slot = ledger.slot(group, number)
    inside = {rank: Wait(rank, wait.absent, index) for rank, index in slot.items()}
    here = Section(positions(ledger, {**waits, **inside}, members, group), group, number)
    earlier = parting(ledger, group, number, wait.rank, sorted(stayed_away or wait.absent))
    return MissingRank(
        culprits=culprits,
        sections=(here, *earlier, *bystanders(ledger, waits, members)),
        record=record,
        present=present,
        absent=absent,
        silent=wait.absent - absent,
    )
