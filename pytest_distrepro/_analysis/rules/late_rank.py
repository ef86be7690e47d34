"""Some ranks wait for others that are alive and not communicating, and so may only be slow."""

from dataclasses import dataclass

from ..._model.findings import Finding, Kind, Section
from ..analysis import Analysis
from ..blame import minority
from ..sites import call_site, positions
from ..standstill import Absence


@dataclass(frozen=True, kw_only=True)
class LateRanks(Finding):
    late: frozenset[int]
    waiting: frozenset[int]


def explain(analysis: Analysis, absence: Absence) -> LateRanks:
    ledger, waits = analysis.ledger, analysis.waits
    wait, late = absence
    group = wait.record.group if wait.record else None
    number = None
    if wait.index is not None:
        number = call_site(ledger, wait.rank, wait.index).number
    everyone = positions(ledger, waits, range(len(analysis.run.ranks)), group)

    kind = Kind.STALL
    culprits = minority({rank: rank in late for rank in {*waits, *late}})
    if wait.meeting and wait.meeting.call == "init_process_group":
        kind, culprits = Kind.INIT_TIMEOUT, ()
    return LateRanks(
        kind=kind,
        culprits=culprits or tuple(sorted(late)),
        sections=(Section(everyone, group, number),),
        late=late,
        waiting=frozenset(waits),
    )
