"""What the rules for a dead job's events share."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from ..._analysis.analysis import Analysis
from ..._analysis.sites import positions
from ..._model.events import DEATHS, GAVE_UP, OWN_FAULTS, Event, Sign
from ..._model.findings import Caveat, Finding, Kind, Remark, Section, Site, Topic
from ..._model.run import Run, Status

_TELLING = {*OWN_FAULTS, *DEATHS, Sign.SEEN, Sign.WATCHDOG_STUCK}
_ROUTINE_ENDS = (-6, -15)  # The watchdog's SIGABRT and the launcher's SIGTERM.


def in_time(run: Run, *signs: Sign) -> list[Event]:
    """The events of these kinds from before the job was lost."""
    return [event for event in run.evidence.events if event.sign in signs and not event.late]


def ranks_of(events: Iterable[Event]) -> tuple[int, ...]:
    return tuple(sorted({event.rank for event in events if event.rank is not None}))


def sites_of(events: Iterable[Event]) -> tuple[Site, ...]:
    """One for each rank: of its events, the first that says most."""
    by_rank: dict[int, Site] = {}
    for event in sorted(events, key=lambda event: (not event.stack, event.exit_code is None)):
        if event.rank is not None:
            by_rank.setdefault(event.rank, Site(event.rank, event, event.stack))
    return tuple(by_rank[rank] for rank in sorted(by_rank))


def doubts_about_ranks(events: Collection[Event]) -> tuple[Remark, ...]:
    named = [event for event in events if event.rank is not None]
    if named and all(event.guessed for event in named):
        return (Remark(Caveat.RANK_GUESSED),)
    return ()


def silent_ranks(run: Run) -> tuple[int, ...]:
    """The ranks that neither a report nor a message of their own shows."""
    spoke = {event.rank for event in run.evidence.events if event.sign is not Sign.EXITED}
    return tuple(r.rank for r in run.ranks if r.status is Status.UNHEARD and r.rank not in spoke)


def aftermath(analysis: Analysis, causes: Collection[int]) -> Section:
    """What the other ranks were waiting in, or gave up on."""
    waiting = analysis.waits.keys() - set(causes)
    shown = {*waiting, *causes}
    gave_up = (e for e in analysis.run.evidence.events if e.sign in GAVE_UP and e.rank not in shown)
    sites = (*positions(analysis.ledger, analysis.waits, waiting), *sites_of(gave_up))
    return Section(sites, topic=Topic.AFTERMATH)


def weighed(finding: Finding, run: Run) -> Finding:
    """A finding that rests on a dead job's calls has their doubts, and its culprits' events."""
    own = (section for section in finding.sections if section.topic is not Topic.AFTERMATH)
    rests_on_events = all(isinstance(site.act, Event) for each in own for site in each.sites)
    if rests_on_events and (finding.sites or finding.kind is not Kind.STALL):
        return finding
    culprits = set(finding.culprits)
    telling = (
        event
        for event in run.evidence.events
        if event.rank in culprits and event.sign in _TELLING
        if event.exit_code not in _ROUTINE_ENDS and not (event.late and event.outlived)
    )
    shown = {site.act for site in finding.sites if isinstance(site.act, Event)}
    also = Section(sites_of(e for e in telling if e not in shown), topic=Topic.ALSO_LOGGED)
    sections = (*finding.sections, also) if also.sites else finding.sections
    return replace(finding, sections=sections, doubts=(*finding.doubts, *run.evidence.doubts))
