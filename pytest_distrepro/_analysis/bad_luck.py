"""Adds to a hang the signs that one rank's data or surroundings led it another way.

A rank that skips a step still pairs with the others until one of them runs out of calls. So the
exception that made it skip may lie long before the hang.
"""

from __future__ import annotations

from dataclasses import replace

from .._model.findings import Caveat, Finding, Kind, Remark, Section, Site, Topic
from .._model.run import Run

# In these, the ranks have taken different paths through the program.
_PARTED = (
    Kind.MISSING_RANK,
    Kind.COLLECTIVE_MISMATCH,
    Kind.FORWARD_ORDER_VIOLATION,
    Kind.UNUSED_PARAMETER,
)


def with_clues_to_bad_luck(finding: Finding, run: Run) -> Finding:
    """Show what the odd ranks caught, and suggest exploring if they had kept in step for a time."""
    if finding.kind not in _PARTED:
        return finding
    if caught := _caught_by_odd_ranks(finding, run):
        section = Section(tuple(caught), topic=Topic.CAUGHT)
        finding = replace(finding, sections=(*finding.sections, section))
    if caught or any(_is_repeated_call(site, run) for site in finding.sites):
        finding = replace(finding, remarks=(*finding.remarks, Remark(Caveat.EXPLORING_SHOWS_WHY)))
    return finding


def _caught_by_odd_ranks(finding: Finding, run: Run) -> list[Site]:
    """Return each odd rank's latest exception, among those that not every rank has caught."""
    routine = set.intersection(*(set(log.caught) for log in run.ranks))
    sites = []
    for log in run.ranks:
        unusual = [caught for caught in log.caught if caught not in routine]
        is_odd = log.rank in finding.culprits or not finding.culprits
        if unusual and is_odd:
            sites.append(Site(log.rank, unusual[-1], unusual[-1].stack))
    return sites


def _is_repeated_call(site: Site, run: Run) -> bool:
    """Return whether the rank has made this very call before, as in an earlier step of a loop."""
    if site.record is None:
        return False
    records = run.ranks[site.rank].records
    return records.index(records[site.record]) < site.record
