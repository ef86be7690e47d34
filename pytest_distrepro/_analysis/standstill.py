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
    wait: Wait
    late: frozenset[int] = frozenset()  # Absent ranks that were seen running, and may yet come.


class Cycle(NamedTuple):
    ranks: tuple[int, ...]
    blocked: Waits  # Those in the cycle, and those that it holds up.


class Unfinished(NamedTuple):
    wait: Wait
    inside: tuple[int, ...]
    group: str | None  # None for a meeting.
    number: int | None  # None for a transfer too.

    def described(self, ledger: Ledger) -> dict[int, Collective]:
        """The members' records of the collective, where the evidence says what they are."""
        if self.group is None or self.number is None:
            return {}
        slot = ledger.slot(self.group, self.number)
        records = {rank: ledger.record(rank, index) for rank, index in slot.items()}
        return {rank: record for rank, record in records.items() if record.op != UNKNOWN_OP}

    def is_known_collective(self, ledger: Ledger) -> bool:
        """Whether the evidence says both what the call is and who must join it."""
        if self.group is None or ledger.run.unlisted(self.group):
            return False
        return bool(self.described(ledger))


Standstill = Absence | Cycle | Unfinished


def vain_waits(standstill: Standstill | None) -> list[Wait]:
    """The waits that are the fault itself: not those held up in turn, or by a slow rank."""
    match standstill:
        case Cycle(ranks, blocked):
            return [blocked[rank] for rank in ranks]
        case Absence(wait, late) if not late:
            return [wait]
    return []


def follow(ledger: Ledger, waits: Waits, *, predicted: bool = False) -> Standstill | None:
    """None if no rank waits. In a `predicted` wait, a rank has yet to get to its end."""
    blocked = {rank: wait for rank, wait in waits.items() if wait.absent}
    if not blocked:
        return _unfinished(ledger, waits) if waits else None
    logs = ledger.run.ranks
    # A rank that is over ends a chain of waits, unless it was only tired of waiting itself.
    left = {
        log.rank for log in logs if log.over and not (log.failure and log.failure.is_peer_failure)
    }
    chained = blocked.keys() if predicted else blocked.keys() - left
    # Ranks in one call share its set of absentees, so each set is looked at once.
    sharing = Counter(wait.absent for wait in blocked.values())
    ends = {absent: absent.difference(chained) for absent in sharing}
    last = [wait for wait in blocked.values() if ends[wait.absent]]
    if not last:
        return _cycle(blocked)

    def weight(wait: Wait) -> tuple[bool, int]:
        return len(ends[wait.absent]) == len(wait.absent), sharing[wait.absent]

    wait = max(last, key=weight)
    causes = ends[wait.absent]
    if all(rank in waits and rank not in blocked for rank in causes):
        return _unfinished(ledger, waits)
    group = wait.record.group if wait.record else None
    gone = {rank for rank in causes if logs[rank].over or group in logs[rank].destroyed}
    return Absence(wait, causes - gone)


def _cycle(blocked: Waits) -> Cycle | Absence:
    path: dict[int, None] = {}
    rank = min(blocked)
    while rank not in path:
        path[rank] = None
        rank = min(blocked[rank].absent)
    ranks = tuple(path)[list(path).index(rank) :]
    waits = [blocked[rank] for rank in ranks]
    if {wait.meeting.is_assertion for wait in waits if wait.meeting} == {True}:
        # A rank that is at an assertion has made all its calls, so it is simply absent.
        return Absence(next((wait for wait in waits if not wait.meeting), waits[0]))
    return Cycle(ranks, blocked)


def _unfinished(ledger: Ledger, waits: Waits) -> Unfinished:
    def place(wait: Wait) -> tuple[str, int]:
        if wait.record is None or wait.index is None:
            return "", 0
        if wait.is_transfer:
            return wait.record.group, 0
        return wait.record.group, ledger.number(wait.rank, wait.index)

    places = {rank: place(wait) for rank, wait in waits.items() if not wait.absent}
    # Within a group the earliest is the cause; between groups, the one that holds the most ranks.
    sharing = Counter(group for group, _ in places.values())
    # A call that some members have only queued, behind another, is no cause.
    inside_each = Counter(places.values())
    whole = [
        (group, number)
        for (group, number), count in inside_each.items()
        if number and count == len(ledger.members(group)) + ledger.run.unlisted(group)
    ]
    group, number = min(whole or places.values(), key=lambda place: (-sharing[place[0]], place))
    inside = tuple(rank for rank, place in places.items() if place == (group, number))
    return Unfinished(waits[inside[0]], inside, group or None, number or None)
