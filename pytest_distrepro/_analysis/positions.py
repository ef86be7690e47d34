"""Says where each rank was when the run ended."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from .._model.findings import Section, Site
from .._model.records import Stack
from .._model.run import RankLog, Role, Run, Status
from .._model.text import group_text, place_text, ranks_text, record_text, table
from .creation import meeting_site
from .ledger import Ledger
from .parting import record_site
from .waits import Wait

_MOST_PEERS = 4  # Beyond this many transfers, naming each peer would keep rows from folding.
_MOST_STACKS = 6
_MOST_FRAMES = 6


def positions(
    ledger: Ledger, waits: Mapping[int, Wait], ranks: Iterable[int], group: str | None = None
) -> tuple[Site, ...]:
    """A site for each of `ranks`, in a section about `group`."""
    ranks = sorted(ranks)
    with_peer = sum(rank in waits and waits[rank].is_transfer for rank in ranks) <= _MOST_PEERS
    return tuple(
        _wait_site(ledger, waits[rank], group, with_peer)
        if rank in waits
        else _site_outside(ledger, ledger.run.ranks[rank], group)
        for rank in ranks
    )


def _wait_site(ledger: Ledger, wait: Wait, group: str | None, with_peer: bool) -> Site:
    if wait.meeting:
        return meeting_site(wait.rank, wait.meeting)
    assert wait.record is not None
    action = record_text(wait.record, with_peer=with_peer)
    own_group = ledger.run.groups[wait.record.group]
    if own_group.name != group and (group or not own_group.is_default):
        action += f" in {group_text(own_group)}"
    return Site(wait.rank, action, wait.record.stack, wait.index)


def _site_outside(ledger: Ledger, log: RankLog, group: str | None) -> Site:
    if log.status is Status.UNHEARD:
        return Site(log.rank, "nothing was heard")
    if log.status is Status.STARTING:
        return Site(log.rank, "still starting")
    lane = ledger.lanes[group].get(log.rank) if group in ledger.lanes else None
    last = log.records[lane.indices[-1]] if lane and lane.indices else None
    last = last or (log.records[-1] if log.records and group is None else None)
    after = f" after #{lane.last}" if lane and lane.last else ""
    last_stack: Stack = last.stack if last else ()
    if log.failure:
        verb = "raised" if log.failure.verb == "fail" else "left by"
        return Site(log.rank, f"{verb} {log.failure.type_name}{after}", log.failure.stack)
    if log.status is Status.DEAD:
        return Site(log.rank, f"died{after}", log.exit_stack or last_stack)
    if log.status is Status.FINISHED:
        return Site(log.rank, f"finished{after}", last_stack)
    stack = log.threads[0].stack if log.threads else last_stack
    return Site(log.rank, f"outside communication{after}", stack)


def last_issued(ledger: Ledger, waits: Mapping[int, Wait]) -> Section:
    """How far the ranks got that are still running, and wait for nothing."""
    logs = (log for log in ledger.run.ranks if log.records and not log.over)
    last = [(log.rank, len(log.records) - 1) for log in logs if log.rank not in waits]
    return Section("the last call before that", tuple(record_site(ledger, *each) for each in last))


def thread_stacks(run: Run) -> tuple[str, ...]:
    """Every thread's stack, the rarest first, with the ranks that share it."""
    folded: dict[tuple[str, Stack], list[int]] = {}
    for log in run.ranks:
        for place, thread in enumerate(log.threads):
            frames = (*thread.stack[-_MOST_FRAMES:], *thread.inside[-2:])
            if thread.role is Role.SERVICE:
                frames = frames[-1:]
            if frames and not (place == 0 and log.over):
                name = f"thread {thread.name}" if place else "main thread"
                folded.setdefault((name, frames), []).append(log.rank)
    stacks = []
    order = sorted(folded, key=lambda key: (key[0] != "main thread", len(folded[key])))
    for name, frames in order[:_MOST_STACKS]:
        rows = [(place_text(frame), frame.function, frame.code) for frame in frames]
        stacks.append("\n  ".join([f"{ranks_text(folded[name, frames])}, {name}", *table(rows)]))
    if hidden := len(order) - len(stacks):
        stacks.append(f"... and {hidden} more stacks, which --dist-artifacts keeps")
    return tuple(stacks)
