"""Ranks that create a group under one name must mean the same group.

torch names a group by how many the rank has created before, so one skipped `new_group` call makes
all later names mean something else on that rank.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.findings import Conflict, Kind, Section, Site
from ..analysis import Analysis
from ..blame import minority


@dataclass(frozen=True, kw_only=True)
class GroupClash(Conflict):
    kind: Kind = Kind.GROUP_CREATION


def find(analysis: Analysis) -> Iterator[GroupClash]:
    if Kind.GROUP_CREATION in analysis.run.unchecked:
        return
    for name in list(analysis.ledger.unsettled_creations):
        calls = analysis.ledger.creations[name]
        # Only members of groups that connect write under the name, so only they can collide.
        meant = set()
        for rank, meeting in calls.items():
            if rank in meeting.ranks and len(meeting.ranks) > 1:
                meant.add(meeting.ranks)
        if len(meant) > 1:
            sites = tuple(Site(rank, meeting, meeting.stack) for rank, meeting in calls.items())
            yield GroupClash(
                culprits=minority({rank: meeting.ranks for rank, meeting in calls.items()}),
                sections=(Section(sites),),
                awaited=frozenset(range(len(analysis.run.ranks))).difference(calls),
            )
            return
        del analysis.ledger.unsettled_creations[name]
