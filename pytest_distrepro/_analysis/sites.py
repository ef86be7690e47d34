"""Says where each rank was, and claims no more than its records and threads show.

A `Site` becomes a row of a report's table, and a `Section` becomes the table.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from .._model.findings import Section, Site, State, Topic
from .._model.records import TRANSFERS, Stack
from .._model.run import RankLog, Status
from .ledger import Ledger
from .waits import Waits


def call_site(ledger: Ledger, rank: int, index: int) -> Site:
    """Return the site of a call. Only a collective in a paired group has a number to show."""
    record = ledger.record(rank, index)
    number = None
    if record.op not in TRANSFERS and ledger.run.groups[record.group].paired:
        number = ledger.number(rank, index)
    return Site(rank, record, record.stack, index, number)


def call_sites(ledger: Ledger, calls: Iterable[tuple[int, int]]) -> tuple[Site, ...]:
    return tuple(call_site(ledger, rank, index) for rank, index in calls)


def seen_waiting(ledger: Ledger) -> tuple[Site, ...]:
    """Return a site for every call that a rank was seen in, even if it cannot be paired."""
    sites = []
    for log in ledger.run.ranks:
        for index in log.waits_in:
            sites.append(call_site(ledger, log.rank, index))
    return tuple(sites)


def positions(
    ledger: Ledger, waits: Waits, ranks: Iterable[int], group: str | None = None
) -> tuple[Site, ...]:
    """Return a site for each of `ranks`.

    For a rank that does not wait, the site says how far it had come in `group`.
    """
    sites = []
    for rank in sorted(ranks):
        wait = waits.get(rank)
        if wait and wait.meeting:
            sites.append(Site(rank, wait.meeting, wait.meeting.stack))
        elif wait and wait.resource:
            sites.append(Site(rank, wait.resource, wait.stack))
        elif wait and wait.index is not None:
            sites.append(call_site(ledger, rank, wait.index))
        else:
            sites.append(_site_outside(ledger, ledger.run.ranks[rank], group))
    return tuple(sites)


def _site_outside(ledger: Ledger, log: RankLog, group: str | None) -> Site:
    """Return the site of a rank that is not known to wait for anything.

    Only a run that was recorded whole can show that a rank is outside any call. Logs and dumps have
    gaps, so there such a rank is only called idle, or unknown if they say nothing of it in `group`.
    """
    if log.status is Status.UNHEARD:
        return Site(log.rank, State.UNHEARD)
    if log.status is Status.STARTING:
        return Site(log.rank, State.STARTING)
    number = None if group is None else ledger.issued(group, log.rank)
    stack = _last_stack(ledger, log, group)
    if log.failure:
        state, stack = State.FAILED, log.failure.stack
    elif log.status is Status.DEAD:
        state, stack = State.DIED, log.exit_stack or stack
    elif log.status is Status.FINISHED:
        state = State.FINISHED
    elif group and group in log.destroyed:
        state, stack = State.DESTROYED_GROUP, log.destroyed[group]
    elif not ledger.run.is_partial:
        state = State.OUTSIDE
        if log.threads:
            stack = log.threads[0].stack
    elif log.waits_in:
        return call_site(ledger, log.rank, log.waits_in[0])
    elif group and not ledger.run.knows(log.rank, group):
        return Site(log.rank, State.UNKNOWN)
    else:
        state = State.IDLE
    return Site(log.rank, state, stack, number=number)


def _last_stack(ledger: Ledger, log: RankLog, group: str | None) -> Stack:
    """Return the stack of the rank's last call, or of its last collective in `group`."""
    if group is None:
        return log.records[-1].stack if log.records else ()
    lane = ledger.lanes[group].get(log.rank)
    if lane is None or not lane.indices:
        return ()
    return log.records[lane.indices[-1]].stack


def bystanders(ledger: Ledger, waits: Waits, shown: Collection[int]) -> list[Section]:
    """Return a section for the ranks that wait and are not shown yet, if there are any."""
    if others := waits.keys() - set(shown):
        return [Section(positions(ledger, waits, others), topic=Topic.HELD_UP)]
    return []


def blocked_hosts(ledger: Ledger, shown: Iterable[Site]) -> list[Section]:
    """Return a section for hosts that wait for their GPUs away from the stuck call's line.

    On NCCL a host goes on once its call is queued, and blocks later, at a sync such as
    `loss.item()`. A debugger would show that later line, so the report shows both.
    """
    issued_at = {site.rank: site.stack for site in shown if site.record is not None}
    sites = []
    for rank, stack in sorted(issued_at.items()):
        threads = ledger.run.ranks[rank].threads
        syncing = [thread for thread in threads if thread.gpu == "syncing" and thread.stack]
        if syncing and syncing[0].stack != stack:
            sites.append(Site(rank, State.SYNCING, syncing[0].stack))
    if not sites:
        return []
    return [Section(tuple(sites), topic=Topic.HOSTS)]


def survivors(ledger: Ledger, waits: Waits, causes: Collection[int]) -> list[Section]:
    """Return sections for what the other ranks were doing when these ranks failed.

    A rank that only gave up on a peer counts as a survivor. One with a failure of its own is left
    out, since it gets a finding of its own.
    """
    waiting, running = [], []
    for log in ledger.run.ranks:
        if log.rank in causes or (log.failure and not log.failure.is_peer_failure):
            continue
        if log.rank in waits:
            waiting.append(log.rank)
        elif not log.over and not log.failure:
            running.append(log.rank)

    sections = []
    if waiting:
        sections.append(Section(positions(ledger, waits, waiting), topic=Topic.WAITING_ON_CAUSE))
    if any(ledger.run.ranks[rank].status is not Status.UNHEARD for rank in running):
        sections.append(Section(positions(ledger, waits, running), topic=Topic.STILL_RUNNING))
    return sections
