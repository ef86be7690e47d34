"""Ranks wait for a file lock that a stuck rank holds, or for a key that no rank can still set."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.findings import Finding, Kind, Section
from ..._model.records import Resource
from ..analysis import Analysis
from ..blame import minority
from ..sites import positions
from ..standstill import vain_waits


@dataclass(frozen=True, kw_only=True)
class HeldResource(Finding):
    kind: Kind = Kind.MISSING_RANK
    resource: Resource
    waiting: frozenset[int]


def find(analysis: Analysis) -> Iterator[HeldResource]:
    for wait in vain_waits(analysis.standstill):
        if wait.resource is None:
            continue
        waits = analysis.waits.values()
        waiting = frozenset(each.rank for each in waits if each.resource == wait.resource)
        everyone = range(len(analysis.run.ranks))
        culprits = tuple(sorted(wait.absent))
        if wait.resource.kind == "key":  # Any rank could have set it.
            culprits = minority({rank: rank in waiting for rank in everyone})
        shown = {*analysis.waits, *wait.absent}
        yield HeldResource(
            culprits=culprits,
            sections=(Section(positions(analysis.ledger, analysis.waits, shown)),),
            resource=wait.resource,
            waiting=waiting,
        )
