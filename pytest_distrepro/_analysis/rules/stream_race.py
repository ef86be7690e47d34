"""Reports two accesses to one buffer, of which one writes, that no stream or event orders.

A virtual GPU finds the race itself. This rule only joins the ranks that have the same one.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.findings import Finding, Kind, Section, Site
from ..._model.records import Race
from ..analysis import Analysis
from ..blame import unless_all


@dataclass(frozen=True, kw_only=True)
class StreamRace(Finding):
    kind: Kind = Kind.STREAM_RACE
    race: Race


def find(analysis: Analysis) -> Iterator[StreamRace]:
    logs = analysis.run.ranks
    ranks_of: dict[Race, list[int]] = defaultdict(list)
    for log in logs:
        if log.race:
            ranks_of[log.race].append(log.rank)
    for race, ranks in ranks_of.items():
        sites = []
        for rank in ranks:
            for access in (race.first, race.second):
                sites.append(Site(rank, access, access.stack))
        culprits = unless_all(ranks, logs)
        yield StreamRace(culprits=culprits, sections=(Section(tuple(sites)),), race=race)
