"""Ranks wait for a file lock that a stuck rank holds, or for a key that no rank can still set."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.findings import Finding, Kind, Section
from ..._model.records import Resource
from ..blame import minority
from ..case import Case
from ..sites import positions
from ..standstill import vain_waits


@dataclass(frozen=True, kw_only=True)
class HeldResource(Finding):
    kind: Kind = Kind.MISSING_RANK
    resource: Resource
    waiting: frozenset[int]


def find(case: Case) -> Iterator[HeldResource]:
    for wait in vain_waits(case.standstill):
        if wait.resource is None:
            continue
        waiting = frozenset(r for r, each in case.waits.items() if each.resource == wait.resource)
        everyone = range(len(case.run.ranks))
        culprits = tuple(sorted(wait.absent))
        if wait.resource.kind == "key":  # Any rank could have set it.
            culprits = minority({rank: rank in waiting for rank in everyone})
        shown = {*case.waits, *wait.absent}
        yield HeldResource(
            culprits=culprits,
            sections=(Section(positions(case.ledger, case.waits, shown)),),
            resource=wait.resource,
            waiting=waiting,
        )
