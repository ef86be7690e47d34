"""The wait graph, and the proof of a deadlock.

A rank is *stuck* if its test is over or it waits for ranks that are all stuck, and it has no
thread that could act meanwhile. The proof starts by suspecting every rank that waits or is over,
and clears whoever waits for a rank that is not suspected, until none is left to clear:

    rank 0  waits for 1     suspected, and stays so: 1 is never cleared
    rank 1  waits for 0     suspected, and stays so: 0 is never cleared
    rank 2  waits for 3     cleared, since 3 may yet make its call
    rank 3  computes        never suspected

Ranks 0 and 1 are deadlocked, however long rank 3 takes. Being slow never makes a rank stuck: one
that computes, sleeps or waits for the CPU is not in a wait, or is not `still`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .._model import backends
from .._model.records import TRANSFERS, Collective, Meeting
from .._model.run import RankLog, Role, Status, ThreadState
from .ledger import Ledger


@dataclass(frozen=True)
class Wait:
    """A rank in a collective, transfer or meeting. With nobody absent, it ought to finish."""

    rank: int
    absent: frozenset[int]
    index: int | None = None
    record: Collective | None = None
    meeting: Meeting | None = None

    @property
    def is_transfer(self) -> bool:
        return self.record is not None and self.record.op in TRANSFERS


Waits = Mapping[int, Wait]  # By rank.


def wait_for_record(ledger: Ledger, rank: int, index: int) -> Wait:
    record = ledger.record(rank, index)
    absent = ledger.absent(rank, index)
    if not absent and (other_half := dropped_half(ledger, rank, index)):
        absent = frozenset({other_half[0]})
    return Wait(rank, absent, index, record)


def dropped_half(ledger: Ledger, rank: int, index: int) -> tuple[int, int] | None:
    """A transfer's other half, if its handle was thrown away: that cancels it."""
    if ledger.record(rank, index).op not in TRANSFERS:
        return None
    half = ledger.counterpart(rank, index)
    return half if half and half[1] in ledger.run.ranks[half[0]].dropped else None


def thread_wait(ledger: Ledger, rank: int, thread: ThreadState) -> Wait | None:
    if thread.meeting is not None:
        meeting = ledger.run.ranks[rank].meetings[thread.meeting]
        return Wait(rank, ledger.absent_from(meeting), meeting=meeting)
    wait = None
    for index in thread.records:
        if ledger.run.lacks_peer(ledger.record(rank, index)):
            continue  # It would pass for a transfer that every peer has joined.
        wait = wait_for_record(ledger, rank, index)
        if wait.absent:
            break
    return wait


def stuck_ranks(ledger: Ledger) -> set[int]:
    """The ranks that will never issue anything again, going by their last seen threads."""
    needs = {log.rank: _needs(ledger, log) for log in ledger.run.ranks}
    stuck = {rank: absent for rank, absent in needs.items() if absent is not None}
    while free := [rank for rank, absent in stuck.items() if not absent <= stuck.keys()]:
        for rank in free:
            del stuck[rank]
    return set(stuck)


def _needs(ledger: Ledger, log: RankLog) -> frozenset[int] | None:
    """The ranks of which one must act before this one can; None if it may act by itself."""
    if log.status is Status.DEAD:
        return None if ledger.run.excuses(log) else frozenset()
    if not log.still or any(thread.role is Role.ACTIVE for thread in log.threads):
        return None
    waits = [thread_wait(ledger, log.rank, t) for t in log.threads if t.role is Role.WAITING]
    if not all(wait and wait.absent for wait in waits):
        return None
    if not waits and log.status is not Status.FINISHED:
        return None  # Parked outside communication, where a signal handler might wake it.
    return frozenset[int]().union(*(wait.absent for wait in waits if wait))


def deadlocked(ledger: Ledger, stuck: set[int]) -> bool:
    """Whether some rank waits in vain."""
    logs = ledger.run.ranks
    if any(t.role is Role.WAITING for rank in stuck for t in logs[rank].threads):
        return True
    return any(
        _waits_unseen(ledger.record(*call)) and ledger.absent(*call) <= stuck
        for call in ledger.unmatched()
    )


def _waits_unseen(record: Collective) -> bool:
    """Where the host runs ahead, nothing shows the wait but the op itself."""
    return backends.carrying(record.device).host_runs_ahead


def held_by_injection(ledger: Ledger) -> bool:
    """Whether every rank is done, or waits for an op that an injected stall keeps unfinished."""
    logs = ledger.run.ranks
    held = {(log.rank, log.held) for log in logs if log.held is not None}

    def cannot_end(wait: Wait | None) -> bool:
        if wait is None or wait.index is None or wait.record is None or wait.absent:
            return bool(wait and wait.absent)
        own = wait.rank, wait.index
        if wait.is_transfer:
            return own in held or ledger.counterpart(*own) in held
        slot = ledger.slot(wait.record.group, ledger.number(*own)).items()
        return not held.isdisjoint(slot)

    def is_held(log: RankLog) -> bool:
        waits = [thread_wait(ledger, log.rank, t) for t in log.threads if t.role is Role.WAITING]
        quiet = log.still and all(thread.role is not Role.ACTIVE for thread in log.threads)
        return quiet and (all(map(cannot_end, waits)) if waits else log.over)

    return bool(held) and all(map(is_held, logs))


def current_waits(ledger: Ledger) -> dict[int, Wait]:
    """What holds up each rank that is held up, at the end of a run."""
    first_unmatched: dict[int, int] = {}
    for rank, index in ledger.unmatched():
        first_unmatched[rank] = min(index, first_unmatched.get(rank, index))
    waits = {}
    for log in ledger.run.ranks:
        seen = [wait for t in log.threads if (wait := thread_wait(ledger, log.rank, t))]
        seen += [wait_for_record(ledger, log.rank, index) for index in log.unfinished]
        if not seen and log.rank in first_unmatched:
            index = first_unmatched[log.rank]
            # A running rank is not held up by an async op that is still in the air.
            if log.over or log.failure or _waits_unseen(log.records[index]):
                seen = [wait_for_record(ledger, log.rank, index)]
        if not seen and log.failure and log.failure.gave_up and log.meetings:
            meeting = log.meetings[-1]
            if log.rank in meeting.ranks and (absent := ledger.absent_from(meeting)):
                seen = [Wait(log.rank, absent, meeting=meeting)]
        if seen:
            # A GPU works in order, so the oldest op that it has not finished holds up the rest.
            oldest = [wait for wait in seen if wait.index in log.unfinished[:1]]
            waits[log.rank] = max(oldest or seen, key=lambda wait: bool(wait.absent))
    return waits
