"""Helpers for the rules that read a dead job's events."""

from __future__ import annotations

import signal
from collections.abc import Collection, Iterable
from dataclasses import replace

from ..._analysis.analysis import Analysis
from ..._analysis.sites import positions
from ..._model.events import DEATHS, OWN_FAULTS, PEER_FAILURES, LogEvent, LogEventKind
from ..._model.findings import Caveat, Finding, Kind, Remark, Section, Site, Topic
from ..._model.run import Run, Status

_WORTH_SHOWING = {*OWN_FAULTS, *DEATHS, LogEventKind.SEEN, LogEventKind.WATCHDOG_STUCK}
# After any hang, the watchdog aborts its rank and the launcher terminates the others.
_ROUTINE_ENDS = (-signal.SIGABRT, -signal.SIGTERM)


def in_time(run: Run, *kinds: LogEventKind) -> list[LogEvent]:
    """Return the events of these kinds from before the job was lost."""
    return [event for event in run.evidence.events if event.kind in kinds and not event.late]


def ranks_of(events: Iterable[LogEvent]) -> tuple[int, ...]:
    return tuple(sorted({event.rank for event in events if event.rank is not None}))


def sites_of(events: Iterable[LogEvent]) -> tuple[Site, ...]:
    """Return a site for each rank. An event with a stack is preferred, then one with a status."""
    by_rank: dict[int, Site] = {}
    for event in sorted(events, key=lambda event: (not event.stack, event.exit_code is None)):
        if event.rank is not None:
            by_rank.setdefault(event.rank, Site(event.rank, event, event.stack))
    return tuple(by_rank[rank] for rank in sorted(by_rank))


def doubts_about_ranks(events: Collection[LogEvent]) -> tuple[Remark, ...]:
    """Return a doubt if none of these events is sure of its rank."""
    named = [event for event in events if event.rank is not None]
    if named and all(event.guessed for event in named):
        return (Remark(Caveat.RANK_GUESSED),)
    return ()


def silent_ranks(run: Run) -> tuple[int, ...]:
    """Return the ranks that should have written to these logs, and left no word of their own.

    A rank is still silent if the logs only say that it exited. A rank whose node logs elsewhere is
    not, because its silence here means nothing.
    """
    spoke = {event.rank for event in run.evidence.events if event.kind is not LogEventKind.EXITED}
    unheard = {log.rank for log in run.ranks if log.status is Status.UNHEARD}
    return tuple(sorted(unheard - spoke - run.evidence.elsewhere))


def aftermath(analysis: Analysis, causes: Collection[int]) -> Section:
    """Return a section for what the other ranks were waiting in, or gave up on."""
    waiting = analysis.waits.keys() - set(causes)
    shown = {*waiting, *causes}
    failures = []
    for event in analysis.run.evidence.events:
        if event.kind in PEER_FAILURES and event.rank not in shown:
            failures.append(event)
    sites = (*positions(analysis.ledger, analysis.waits, waiting), *sites_of(failures))
    return Section(sites, topic=Topic.AFTERMATH)


def with_evidence(finding: Finding, run: Run) -> Finding:
    """Give a finding that rests on recorded calls their doubts, and its culprits' other events.

    The evidence's doubts are about how the calls were inferred, so a finding that rests only on log
    events is returned as it is. The other events are shown because they may say why a culprit never
    came. The aborts and terminations that follow any hang are left out.
    """
    own_sites: list[Site] = []
    for section in finding.sections:
        if section.topic is not Topic.AFTERMATH:
            own_sites += section.sites
    rests_on_events = all(isinstance(site.act, LogEvent) for site in own_sites)
    if rests_on_events and (finding.sites or finding.kind is not Kind.STALL):
        return finding

    culprits = set(finding.culprits)
    shown = {site.act for site in finding.sites if isinstance(site.act, LogEvent)}
    others = []
    for event in run.evidence.events:
        is_routine = event.exit_code in _ROUTINE_ENDS or (event.late and event.outlived)
        is_new = event.kind in _WORTH_SHOWING and event not in shown
        if event.rank in culprits and is_new and not is_routine:
            others.append(event)

    sections = finding.sections
    if others:
        sections = (*sections, Section(sites_of(others), topic=Topic.ALSO_LOGGED))
    return replace(finding, sections=sections, doubts=(*finding.doubts, *run.evidence.doubts))
