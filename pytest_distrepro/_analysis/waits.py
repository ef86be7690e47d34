"""The wait graph, which says who waits for whom, and the proof of a deadlock.

A rank is *stuck* if it can never act again. The proof starts from the ranks that can act by
themselves, and frees whoever waits for a free rank, until none is left to free:

    rank 0  waits for 1     stuck: 1 is never freed
    rank 1  waits for 0     stuck: 0 is never freed
    rank 2  waits for 3     freed, since 3 may yet make its call
    rank 3  computes        free from the start

Ranks 0 and 1 are deadlocked, however long rank 3 takes. Being slow never makes a rank stuck. One
that computes, sleeps or waits for the CPU is either not in a wait, or is not `still`, which means
that none of its threads has run between two requests for its state.

On NCCL a host waits for its GPU, and the GPU waits for the peers. `order.queues` adds those steps.

The file has three parts: what one thread waits for, the proof, and the waits that a report shows.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from .._model import backends
from .._model.records import TRANSFERS, Collective, Meeting, Resource, Stack
from .._model.run import Ending, RankLog, Role, Status, ThreadState
from .ledger import Ledger
from .order.playout import DONE, Playout, Step
from .order.queues import Hold, Queues, acts, ends


@dataclass(frozen=True)
class Wait:
    """A rank waits for other ranks, in a call, in a meeting, or for a lock or a key.

    If nobody is `absent`, the wait ought to end.
    """

    rank: int
    absent: frozenset[int]
    index: int | None = None  # The place of `record` among the rank's records.
    record: Collective | None = None
    meeting: Meeting | None = None
    link: backends.Link | None = None  # What NCCL is setting up for the record.
    resource: Resource | None = None
    stack: Stack = ()  # Where the rank waits for the resource.

    @property
    def is_transfer(self) -> bool:
        return self.record is not None and self.record.op in TRANSFERS

    @property
    def is_destroy(self) -> bool:
        return self.meeting is not None and self.meeting.call == "destroy_process_group"

    @property
    def lacks_bystanders(self) -> bool:
        """Whether a transfer waits for ranks other than its peer, to set up their communicator."""
        if self.link is None or self.record is None or not self.is_transfer:
            return False
        return self.link.kind == "communicator" and self.absent != {self.record.peer}


Waits = Mapping[int, Wait]  # By rank.


# What one thread waits for.


def wait_for_record(ledger: Ledger, rank: int, index: int) -> Wait:
    """Return the wait for a call, whose absent ranks are those that have not issued their part."""
    absent = ledger.absent(rank, index)
    if not absent and (other_half := dropped_half(ledger, rank, index)):
        peer, _ = other_half
        absent = frozenset({peer})
    return Wait(rank, absent, index, ledger.record(rank, index))


def wait_in_queue(ledger: Ledger, rank: int, hold: Hold) -> Wait:
    """Return the wait of a rank whose GPU is held up by a call."""
    return Wait(rank, hold.absent, hold.index, ledger.record(rank, hold.index), link=hold.link)


def dropped_half(ledger: Ledger, rank: int, index: int) -> tuple[int, int] | None:
    """Return the rank and index of a transfer's other half, if its handle was thrown away.

    On gloo that cancels the transfer, so this half waits as if the other had never been issued.
    """
    if ledger.record(rank, index).op not in TRANSFERS:
        return None
    other_half = ledger.counterpart(rank, index)
    if other_half is None:
        return None
    peer, theirs = other_half
    if theirs not in ledger.run.ranks[peer].dropped:
        return None
    return other_half


def thread_wait(ledger: Ledger, rank: int, thread: ThreadState) -> Wait | None:
    """Return how a thread waits for other ranks, or None if it does not."""
    if thread.meeting is not None:
        meeting = ledger.run.ranks[rank].meetings[thread.meeting]
        return Wait(rank, ledger.absent_from(meeting), meeting=meeting)
    if thread.destroying is not None:
        return _wait_to_destroy(ledger, rank, thread.destroying)
    if thread.resource:
        providers = _providers(ledger, rank, thread.resource)
        if not providers:
            return None
        return Wait(rank, providers, resource=thread.resource, stack=thread.stack)

    wait = None
    for index in thread.records:
        if ledger.run.lacks_peer(ledger.record(rank, index)):
            continue  # It would pass for a transfer that every peer has joined.
        wait = wait_for_record(ledger, rank, index)
        if wait.absent:
            break
    return wait


def _wait_to_destroy(ledger: Ledger, rank: int, group: str) -> Wait | None:
    """Return the wait for a group's members on the same host, until they destroy it or end."""
    own = ledger.run.ranks[rank]
    on_this_host, absent = [], set()
    for member in ledger.members(group):
        log = ledger.run.ranks[member]
        if log.host == own.host and not log.over:
            on_this_host.append(member)
            if group not in log.destroyed:
                absent.add(member)
    if not absent:
        return None
    stack = own.destroyed.get(group, ())
    meeting = Meeting("destroy_process_group", group, tuple(on_this_host), stack)
    return Wait(rank, frozenset(absent), meeting=meeting)


def _providers(ledger: Ledger, rank: int, resource: Resource) -> frozenset[int]:
    """Return the ranks that hold a lock, or that could yet set a key which nobody has set."""
    others = [log for log in ledger.run.ranks if log.rank != rank]
    having = frozenset(log.rank for log in others if resource in log.provides)
    if resource.kind == "lock":
        return having
    if having:
        return frozenset()
    return frozenset(log.rank for log in others)


def _waiting_threads(log: RankLog) -> list[ThreadState]:
    return [thread for thread in log.threads if thread.role is Role.WAITING]


def _is_at_rest(log: RankLog) -> bool:
    """Return whether none of a rank's threads has run lately, or could go on by itself."""
    return log.still and all(thread.role is not Role.ACTIVE for thread in log.threads)


def _waits_unseen(record: Collective) -> bool:
    """Return whether a GPU can wait in this call while no thread of its host does."""
    return backends.carrying(record).host_runs_ahead


def _enqueue_launched(
    queues: Queues, log: RankLog, *, on_any_link: bool = False, hung: Collection[int] = ()
) -> None:
    """Add the calls that a rank has handed to NCCL. Those in `hung` are taken never to end."""
    for index, behind in log.queue.behind.items():
        overflows = index in log.queue.overflowing and not on_any_link
        queues.add(log.rank, index, behind, overflows=overflows, hangs=index in hung)


def _enqueue_being_issued(queues: Queues, log: RankLog) -> None:
    """Add the calls that a rank's threads are still handing to NCCL, which may have to connect."""
    for thread in log.threads:
        if thread.gpu == "issuing" and thread.records[0] not in log.queue.behind:
            connected = queues.connects(log.rank, thread.records)
            for index in thread.records:
                queues.add(log.rank, index, after=[connected])


# The proof.


def stuck_ranks(ledger: Ledger, *, on_any_link: bool = False) -> set[int]:
    """Return the ranks that can never act again, or whose GPU has a call that can never end.

    With `on_any_link`, they must also be stuck with larger buffers, and on any order of the ring.
    """
    logs = ledger.run.ranks
    playout = Playout()
    queues = Queues(ledger, playout)
    for log in logs:
        _enqueue_launched(queues, log, on_any_link=on_any_link)
        if log.still:
            _enqueue_being_issued(queues, log)
        if _can_act_by_itself(ledger, log):
            continue  # A step that is never defined has happened.
        wakings = []
        if log.status is not Status.DEAD:
            for thread in _waiting_threads(log):
                wakings.append(_wakes(ledger, playout, queues, log, thread))
        playout.any_of(acts(log.rank), wakings)
    queues.close()

    stuck = set()
    for log in logs:
        if not playout.happens(acts(log.rank)):
            stuck.add(log.rank)
        if hold := queues.hold(log.rank):
            stuck.add(log.rank)
            # A rank that has destroyed the group is as good as stuck, whatever else it does.
            group = ledger.record(log.rank, hold.index).group
            stuck.update(rank for rank in hold.absent if group in logs[rank].destroyed)
    return stuck


def _can_act_by_itself(ledger: Ledger, log: RankLog) -> bool:
    """Return whether a rank may go on without any other rank. In doubt, it may."""
    if log.unrecorded:
        return True
    if log.status is Status.DEAD:
        return ledger.run.excuses(log)
    if not _is_at_rest(log):
        return True
    # If it is parked outside communication, a signal handler might wake it.
    return not _waiting_threads(log) and log.status is not Status.FINISHED


def _wakes(
    ledger: Ledger, playout: Playout, queues: Queues, log: RankLog, thread: ThreadState
) -> Step:
    """Return the step in which a waiting thread goes on.

    That is `DONE` wherever the thread might go on without another rank, as when its own timeout is
    shorter than the run's, or an outside process could release its lock. So a doubt never makes a
    rank stuck.
    """
    rank = log.rank
    if thread.gpu == "issuing":
        connected = queues.connects(rank, thread.records)
        if thread.records[0] not in log.queue.holding:
            return connected
        absent: frozenset[int] = frozenset()
        for index in thread.records:
            absent |= ledger.absent(rank, index)
        needs = [connected, _one_acts(playout, absent)]
        return playout.all_of(("returns", rank, thread.records), needs)
    if thread.gpu == "syncing":
        ended = (ends(rank, index) for index in thread.records)
        return playout.all_of(("syncs", rank, thread.records), ended)

    if thread.gives_up_after is not None and thread.gives_up_after < ledger.run.timeout:
        return DONE
    if thread.resource and not _only_ranks_provide(ledger, log, thread.resource):
        return DONE
    wait = thread_wait(ledger, rank, thread)
    if wait is None:
        return DONE
    return _one_acts(playout, wait.absent)


def _one_acts(playout: Playout, ranks: frozenset[int]) -> Step:
    """Return the step in which any of the ranks acts. If there are none, nobody is waited for."""
    if not ranks:
        return DONE
    return playout.any_of(("one acts", ranks), map(acts, ranks))


def _only_ranks_provide(ledger: Ledger, log: RankLog, resource: Resource) -> bool:
    """Return whether no process but a rank could end a wait for this lock or key."""
    logs = ledger.run.ranks
    if resource.kind == "lock":  # On another host, the same path may be another file.
        return any(resource in other.provides and other.host == log.host for other in logs)
    address, _, _ = resource.store.partition("/")
    return all(other.private_store == address for other in logs)


def deadlocked(ledger: Ledger, stuck: set[int]) -> bool:
    """Return whether some rank or its GPU waits in vain.

    Being `stuck` is not enough, because a rank that has finished never acts again either.
    """
    for rank in stuck:
        log = ledger.run.ranks[rank]
        if not log.over or _waiting_threads(log):
            return True
    for rank, index in ledger.unmatched():
        if _waits_unseen(ledger.record(rank, index)) and ledger.absent(rank, index) <= stuck:
            return True
    return False


def held_by_injection(ledger: Ledger) -> bool:
    """Return whether every rank is done, or waits for a call that an injected stall holds.

    Nothing more can happen in such a run, so it need not wait for its timeout.
    """
    held = {(log.rank, log.held) for log in ledger.run.ranks if log.held is not None}
    if not held:
        return False
    for log in ledger.run.ranks:
        threads = _waiting_threads(log)
        if not _is_at_rest(log) or not (threads or log.over):
            return False
        for thread in threads:
            wait = thread_wait(ledger, log.rank, thread)
            if wait is None or not (wait.absent or _needs_held_call(ledger, wait, held)):
                return False
    return True


def _needs_held_call(ledger: Ledger, wait: Wait, held: set[tuple[int, int]]) -> bool:
    """Return whether any rank's record of the awaited call is among the `held` ones."""
    if wait.index is None or wait.record is None:
        return False
    if wait.is_transfer:
        return (wait.rank, wait.index) in held or ledger.counterpart(wait.rank, wait.index) in held
    slot = ledger.slot(wait.record.group, ledger.number(wait.rank, wait.index))
    return not held.isdisjoint(slot.items())


# The waits that a report shows.


def current_waits(ledger: Ledger) -> dict[int, Wait]:
    """Return, by rank, the one wait that best explains why it is held up at the end of a run.

    A rank may have several at once: a call that holds up its GPU, a thread that is blocked, and a
    call that no peer has joined. They are tried in that order. An unjoined call that holds nothing
    up, such as a receive that was posted early, counts only if the ranks that it lacks are not held
    up themselves. Otherwise it would close a cycle that is not there.
    """
    holds = _holds(ledger)
    first_unmatched = _first_unmatched(ledger)
    waits = {}
    loose_calls = {}  # These cannot end, but neither a thread nor another call waits for them.
    for log in ledger.run.ranks:
        rank = log.rank
        hold = holds.get(rank)
        unmatched = first_unmatched.get(rank)
        if hold and (hold.holds_host or hold.holds_calls):
            waits[rank] = wait_in_queue(ledger, rank, hold)
        elif wait := _seen_wait(ledger, log):
            waits[rank] = wait
        elif unmatched is not None and (log.over or log.failure):
            waits[rank] = wait_for_record(ledger, rank, unmatched)
        elif hold:
            loose_calls[rank] = wait_in_queue(ledger, rank, hold)
        elif unmatched is not None and _waits_unseen(log.records[unmatched]):
            loose_calls[rank] = wait_for_record(ledger, rank, unmatched)
        elif wait := _meeting_given_up(ledger, log):
            waits[rank] = wait

    # A call that holds nothing up is no reason for another rank's wait.
    held_up = set(waits)
    for rank, wait in loose_calls.items():
        if wait.absent.isdisjoint(held_up):
            waits[rank] = wait
    for rank in _leaving_too_early(ledger, waits):
        del waits[rank]
    return dict(sorted(waits.items()))


def waits_of_gpus(ledger: Ledger, ranks: Collection[int]) -> dict[int, Wait]:
    """Return what holds up these ranks' GPUs, other than a receive that was posted early."""
    waits = {}
    for rank, hold in _holds(ledger).items():
        if hold.absent and rank in ranks:
            record = ledger.record(rank, hold.index)
            if not (record.op == "recv" and record.asynchronous):
                waits[rank] = wait_in_queue(ledger, rank, hold)
    return waits


def _leaving_too_early(ledger: Ledger, waits: Waits) -> set[int]:
    """Return the ranks that wait to destroy their groups, while a peer waits for them in one.

    That is no cycle. Such a rank has left for good, and the fault is the call that it never made.
    """
    destroying = {rank for rank, wait in waits.items() if wait.is_destroy}
    leaving = set()
    for wait in waits.values():
        for rank in wait.absent & destroying:
            if wait.record and wait.record.group in ledger.run.ranks[rank].destroyed:
                leaving.add(rank)
    return leaving


def _first_unmatched(ledger: Ledger) -> dict[int, int]:
    """Return, by rank, the index of its first call that some peer has not joined.

    A call does not count if the rank has caught its timeout and has got over it.
    """
    first: dict[int, int] = {}
    for rank, index in ledger.unmatched():
        log = ledger.run.ranks[rank]
        if log.failure or index not in log.abandoned:
            first[rank] = min(index, first.get(rank, index))
    return first


def _holds(ledger: Ledger) -> dict[int, Hold]:
    """Return, by rank, the call that would hold up its GPU if no rank acted again."""
    logs = ledger.run.ranks
    timed_out = ledger.run.ending in (Ending.TIMEOUT, Ending.DEADLINE)
    stalled = [log for log in logs if log.held is not None]
    playout = Playout()
    queues = Queues(ledger, playout)
    for log in logs:
        hung: set[int] = set()
        if timed_out:  # Once the time is up, what a GPU has not finished never will be.
            hung.update(log.unfinished, _parts_in_stalled_calls(ledger, log.rank, stalled))
        _enqueue_launched(queues, log, hung=hung)
        _enqueue_being_issued(queues, log)
        playout.any_of(acts(log.rank), ())
    queues.close()

    holds = {}
    for log in logs:
        if hold := queues.hold(log.rank, log.waits_in):
            holds[log.rank] = hold
    return holds


def _parts_in_stalled_calls(ledger: Ledger, rank: int, stalled: list[RankLog]) -> list[int]:
    """Return the rank's NCCL records that need a call which an injected stall holds on a peer.

    Such a run ends at once, and perhaps before torch has polled those calls.
    """
    parts = []
    for peer in stalled:
        assert peer.held is not None
        held = peer.records[peer.held]
        members = ledger.members(held.group)
        participants = (held.peer,) if held.op in TRANSFERS else members
        if rank not in participants or not _waits_unseen(held):
            continue
        index = ledger.part(peer.rank, peer.held, rank)
        if index is None:
            continue
        if peer.rank in backends.NCCL.needs(ledger.record(rank, index), rank, members):
            parts.append(index)
    return parts


def _seen_wait(ledger: Ledger, log: RankLog) -> Wait | None:
    """Return a wait that the rank was seen in. One that lacks a peer is preferred."""
    if log.unfinished and not log.queue.behind:
        return wait_for_record(ledger, log.rank, log.unfinished[0])
    seen = []
    for thread in log.threads:
        if thread.gpu == "syncing":
            continue  # A sync is for all that came before it, so it names no call.
        if wait := thread_wait(ledger, log.rank, thread):
            seen.append(wait)
    return max(seen, key=lambda wait: bool(wait.absent), default=None)


def _meeting_given_up(ledger: Ledger, log: RankLog) -> Wait | None:
    """Return the wait of a rank that raised because its peers never came to its last meeting."""
    if not (log.failure and log.failure.is_peer_failure and log.meetings):
        return None
    meeting = log.meetings[-1]
    if log.rank not in meeting.ranks:
        return None
    absent = ledger.absent_from(meeting)
    if not absent:
        return None
    return Wait(log.rank, absent, meeting=meeting)
