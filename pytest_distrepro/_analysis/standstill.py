"""Follows the wait graph to its end, which has one of three shapes.

Each rank has an edge to the ranks that have yet to issue their part of the call that it is in:

    0 -> 1 -> 2        `Absence`: rank 2 is in no call. Rank 1's wait matters, and 0 is held up.
    0 -> 1 -> 0        `Cycle`: each waits for the next.
    0 -> 1    2        `Unfinished`: 1 and 2 are in one call that lacks nobody, yet does not end.

`rules.hang` says what each shape means.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from .._model.records import UNKNOWN_OP, Collective
from .ledger import Ledger
from .waits import Wait, Waits


class Absence(NamedTuple):
    """A rank waits for ranks that are in no call themselves."""

    wait: Wait
    late: frozenset[int] = frozenset()  # Absent ranks that were seen running, and may yet come.


class Cycle(NamedTuple):
    """Each of these ranks waits for the next, and the last for the first."""

    ranks: tuple[int, ...]
    blocked: Waits  # These are the ranks in the cycle, and those that it holds up.


class Unfinished(NamedTuple):
    """A call lacks no rank, and yet does not end."""

    wait: Wait
    inside: tuple[int, ...]
    group: str | None  # It is None for a meeting.
    number: int | None  # It is None for a meeting or a transfer.

    def described(self, ledger: Ledger) -> dict[int, Collective]:
        """Return the members' records of the collective, where the evidence says what they are."""
        if self.group is None or self.number is None:
            return {}
        slot = ledger.slot(self.group, self.number)
        records = {}
        for rank, index in slot.items():
            record = ledger.record(rank, index)
            if record.op != UNKNOWN_OP:
                records[rank] = record
        return records

    def is_known_collective(self, ledger: Ledger) -> bool:
        """Return whether the evidence says both what the call is and who must join it."""
        if self.group is None or ledger.run.unlisted(self.group):
            return False
        return bool(self.described(ledger))


Standstill = Absence | Cycle | Unfinished


def vain_waits(standstill: Standstill | None) -> list[Wait]:
    """Return the waits that are the fault itself.

    A wait for a rank that may only be slow is not among them, nor is one that is held up in turn.
    """
    match standstill:
        case Cycle(ranks, blocked):
            return [blocked[rank] for rank in ranks]
        case Absence(wait, late) if not late:
            return [wait]
    return []


def follow(ledger: Ledger, waits: Waits, *, predicted: bool = False) -> Standstill | None:
    """Return where the waits end, or None if no rank waits.

    A prediction replays a run that has finished. So in `predicted` waits, a rank that the run shows
    as over has yet to get to its end.
    """
    if not waits:
        return None
    blocked = {rank: wait for rank, wait in waits.items() if wait.absent}
    if not blocked:
        return _unfinished(ledger, waits)

    # A chain of waits goes on through every blocked rank. It ends at a rank that is over, unless
    # that rank had only given up waiting.
    logs = ledger.run.ranks
    links = set(blocked)
    for rank in blocked:
        failure = logs[rank].failure
        if logs[rank].over and not predicted and not (failure and failure.is_peer_failure):
            links.remove(rank)

    # Ranks in one call share its set of absent ranks, so each set is looked at once.
    sharing = Counter(wait.absent for wait in blocked.values())
    ends = {absent: absent - links for absent in sharing}
    last_waits = [wait for wait in blocked.values() if ends[wait.absent]]
    if not last_waits:
        return _cycle(blocked)

    def weight(wait: Wait) -> tuple[bool, int]:
        """Prefer a wait that lacks only ends of chains, and then one that many ranks share."""
        return len(ends[wait.absent]) == len(wait.absent), sharing[wait.absent]

    wait = max(last_waits, key=weight)
    causes = ends[wait.absent]
    if all(rank in waits and rank not in blocked for rank in causes):
        return _unfinished(ledger, waits)
    group = wait.record.group if wait.record else None
    gone = {rank for rank in causes if logs[rank].over or group in logs[rank].destroyed}
    return Absence(wait, late=causes - gone)


def _cycle(blocked: Waits) -> Cycle | Absence:
    """Return the cycle that the lowest rank's waits lead to. Every awaited rank is blocked too."""
    path: dict[int, None] = {}
    rank = min(blocked)
    while rank not in path:
        path[rank] = None
        rank = min(blocked[rank].absent)
    ranks = tuple(path)[list(path).index(rank) :]
    waits = [blocked[rank] for rank in ranks]
    if {wait.meeting.is_assertion for wait in waits if wait.meeting} == {True}:
        # A rank that is at an assertion has made all its calls, so it is simply absent.
        for wait in waits:
            if not wait.meeting:
                return Absence(wait)
        return Absence(waits[0])
    return Cycle(ranks, blocked)


def _unfinished(ledger: Ledger, waits: Waits) -> Unfinished:
    """Return the likeliest cause among the calls that lack no rank."""
    calls = {rank: _call_of(ledger, wait) for rank, wait in waits.items() if not wait.absent}

    # A call that some members have only queued, behind another, is no cause.
    entered_by_all = []
    for (group, number), count in Counter(calls.values()).items():
        if number and count == len(ledger.members(group)) + ledger.run.unlisted(group):
            entered_by_all.append((group, number))

    # Take the group that holds the most ranks, and its earliest call.
    held = Counter(group for group, _ in calls.values())
    group, number = min(entered_by_all or calls.values(), key=lambda call: (-held[call[0]], call))
    inside = tuple(rank for rank, call in calls.items() if call == (group, number))
    return Unfinished(waits[inside[0]], inside, group or None, number or None)


def _call_of(ledger: Ledger, wait: Wait) -> tuple[str, int]:
    """Return a wait's group and number. A transfer has no number, and a meeting has neither."""
    if wait.record is None or wait.index is None:
        return "", 0
    if wait.is_transfer:
        return wait.record.group, 0
    return wait.record.group, ledger.number(wait.rank, wait.index)
