"""A group's first call sets up its communicator, so it needs every member, even as a transfer."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.findings import Finding, Kind, Section
from ..analysis import Analysis
from ..blame import minority
from ..sites import bystanders, positions
from ..standstill import vain_waits


@dataclass(frozen=True, kw_only=True)
class Unconnected(Finding):
    kind: Kind = Kind.MISSING_RANK
    group: str
    batched: bool
    present: frozenset[int]
    absent: frozenset[int]


def find(analysis: Analysis) -> Iterator[Unconnected]:
    for wait in vain_waits(analysis.standstill):
        if not wait.lacks_bystanders or wait.link is None or wait.record is None:
            continue
        group = wait.link.group
        members = analysis.ledger.members(group)
        here = Section(positions(analysis.ledger, analysis.waits, members, group), group)
        yield Unconnected(
            culprits=minority({rank: rank in wait.absent for rank in members}),
            sections=(here, *bystanders(analysis.ledger, analysis.waits, members)),
            group=group,
            batched=wait.record.batched,
            present=frozenset(members) - wait.absent,
            absent=wait.absent,
        )
