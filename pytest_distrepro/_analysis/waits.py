"""The wait graph, and the proof of a deadlock.

A rank is *stuck* if it can never act again. The proof starts from the ranks that can act by
themselves, and frees whoever waits for a free rank, until none is left to free:

    rank 0  waits for 1     stuck: 1 is never freed
    rank 1  waits for 0     stuck: 0 is never freed
    rank 2  waits for 3     freed, since 3 may yet make its call
    rank 3  computes        free from the start

Ranks 0 and 1 are deadlocked, however long rank 3 takes. Being slow never makes a rank stuck: one
that computes, sleeps or waits for the CPU is not in a wait, or is not `still`.

On NCCL a host waits for its GPU, and the GPU for the peers: `order.queues` adds those steps.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from .._model import backends
from .._model.records import TRANSFERS, Collective, Meeting, Resource, Stack
from .._model.run import Ending, RankLog, Role, Status, ThreadState
from .ledger import Ledger
from .order.playout import DONE, Playout, Step
from .order.queues import Hold, Queues, acts, ends


@dataclass(frozen=True)
class Wait:
    """A rank waits for others. With nobody absent, the wait ought to end."""

    rank: int
    absent: frozenset[int]
    index: int | None = None
    record: Collective | None = None
    meeting: Meeting | None = None
    link: backends.Link | None = None  # What NCCL is setting up for the record.
    resource: Resource | None = None
    stack: Stack = ()  # Of a wait for a resource.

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


def wait_for_record(ledger: Ledger, rank: int, index: int) -> Wait:
    record = ledger.record(rank, index)
    absent = ledger.absent(rank, index)
    if not absent and (other_half := dropped_half(ledger, rank, index)):
        absent = frozenset({other_half[0]})
    return Wait(rank, absent, index, record)


def wait_in_queue(ledger: Ledger, rank: int, hold: Hold) -> Wait:
    return Wait(rank, hold.absent, hold.index, ledger.record(rank, hold.index), link=hold.link)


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
    if thread.destroying is not None:
        return _wait_to_destroy(ledger, rank, thread.destroying)
    if resource := thread.resource:
        providers = _providers(ledger, rank, resource)
        return Wait(rank, providers, resource=resource, stack=thread.stack) if providers else None
    wait = None
    for index in thread.records:
        if ledger.run.lacks_peer(ledger.record(rank, index)):
            continue  # It would pass for a transfer that every peer has joined.
        wait = wait_for_record(ledger, rank, index)
        if wait.absent:
            break
    return wait


def _wait_to_destroy(ledger: Ledger, rank: int, group: str) -> Wait | None:
    """NCCL's destroy waits for the members on the same host, until they destroy it or end."""
    own = ledger.run.ranks[rank]
    members = (ledger.run.ranks[member] for member in ledger.members(group))
    beside = [log for log in members if log.host == own.host and not log.over]
    absent = frozenset(log.rank for log in beside if group not in log.destroyed)
    if not absent:
        return None
    ranks = tuple(log.rank for log in beside)
    meeting = Meeting("destroy_process_group", group, ranks, own.destroyed.get(group, ()))
    return Wait(rank, absent, meeting=meeting)


def _providers(ledger: Ledger, rank: int, resource: Resource) -> frozenset[int]:
    """The ranks that hold a lock, or could yet set a key. Empty if no rank is in the way."""
    others = [log for log in ledger.run.ranks if log.rank != rank]
    having = frozenset(log.rank for log in others if resource in log.provides)
    if resource.kind == "lock":
        return having
    return frozenset() if having else frozenset(log.rank for log in others)


def _only_ranks_provide(ledger: Ledger, log: RankLog, resource: Resource) -> bool:
    """Return whether no process but a rank could end a wait for this lock or key."""
    logs = ledger.run.ranks
    if resource.kind == "lock":  # On another host, the same path may be another file.
        return any(resource in other.provides and other.host == log.host for other in logs)
    address, _, _ = resource.store.partition("/")
    return all(other.private_store == address for other in logs)


def stuck_ranks(ledger: Ledger, *, on_any_link: bool = False) -> set[int]:
    """Return the ranks that can never act again, or whose GPU has a call that can never end.

    With `on_any_link`, they must also be stuck with larger buffers, and on any order of the ring.
    """
    playout, logs = Playout(), ledger.run.ranks
    queues = Queues(ledger, playout)
    for log in logs:
        _enqueue(queues, log, issuing=log.still, on_any_link=on_any_link)
        playout.any_of(acts(log.rank), _ways_to_act(ledger, playout, queues, log))
    queues.close()
    stuck = {log.rank for log in logs if not playout.happens(acts(log.rank))}
    for log in logs:
        if hold := queues.hold(log.rank):
            group = ledger.record(log.rank, hold.index).group
            stuck |= {log.rank, *(rank for rank in hold.absent if group in logs[rank].destroyed)}
    return stuck


def _enqueue(
    queues: Queues,
    log: RankLog,
    *,
    issuing: bool,
    on_any_link: bool = False,
    hung: Collection[int] = (),
) -> None:
    for index, behind in log.queue.behind.items():
        overflows = index in log.queue.overflowing and not on_any_link
        queues.add(log.rank, index, behind, overflows=overflows, hangs=index in hung)
    for thread in log.threads if issuing else ():
        if thread.gpu == "issuing" and thread.records[0] not in log.queue.behind:
            connected = queues.connects(log.rank, thread.records)
            for index in thread.records:
                queues.add(log.rank, index, after=[connected])


def _ways_to_act(ledger: Ledger, playout: Playout, queues: Queues, log: RankLog) -> list[Step]:
    def one_acts(ranks: frozenset[int]) -> Step:
        return playout.any_of(("one acts", ranks), map(acts, ranks)) if ranks else DONE

    def wakes(thread: ThreadState) -> Step:
        if thread.gpu == "issuing":
            connects = queues.connects(log.rank, thread.records)
            if thread.records[0] not in log.queue.holding:
                return connects
            absent = frozenset[int]().union(*(ledger.absent(log.rank, i) for i in thread.records))
            return playout.all_of(
                ("returns", log.rank, thread.records), [connects, one_acts(absent)]
            )
        if thread.gpu == "syncing":
            ended = (ends(log.rank, index) for index in thread.records)
            return playout.all_of(("syncs", log.rank, thread.records), ended)
        if thread.gives_up_after is not None and thread.gives_up_after < ledger.run.timeout:
            return DONE
        if thread.resource and not _only_ranks_provide(ledger, log, thread.resource):
            return DONE
        wait = thread_wait(ledger, log.rank, thread)
        return one_acts(wait.absent) if wait else DONE

    if log.unrecorded:
        return [DONE]
    if log.status is Status.DEAD:
        return [DONE] if ledger.run.excuses(log) else []
    if not log.still or any(thread.role is Role.ACTIVE for thread in log.threads):
        return [DONE]
    waiting = [thread for thread in log.threads if thread.role is Role.WAITING]
    if not waiting and log.status is not Status.FINISHED:
        return [DONE]  # Parked outside communication, where a signal handler might wake it.
    return list(map(wakes, waiting))


def deadlocked(ledger: Ledger, stuck: set[int]) -> bool:
    """Whether some rank waits in vain."""
    for log in (ledger.run.ranks[rank] for rank in stuck):
        if not log.over or any(thread.role is Role.WAITING for thread in log.threads):
            return True
    return any(
        _waits_unseen(ledger.record(*call)) and ledger.absent(*call) <= stuck
        for call in ledger.unmatched()
    )


def _waits_unseen(record: Collective) -> bool:
    """Where the host runs ahead, nothing need show the wait but the op itself."""
    return backends.carrying(record).host_runs_ahead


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
    holds, first_unmatched = _holds(ledger), _first_unmatched(ledger)
    waits, in_the_air = {}, {}
    for log in ledger.run.ranks:
        rank, hold, index = log.rank, holds.get(log.rank), first_unmatched.get(log.rank)
        if hold and (hold.holds_host or hold.holds_calls):
            waits[rank] = wait_in_queue(ledger, rank, hold)
        elif wait := _seen_wait(ledger, log):
            waits[rank] = wait
        elif index is not None and (log.over or log.failure):
            waits[rank] = wait_for_record(ledger, rank, index)
        elif hold:
            in_the_air[rank] = wait_in_queue(ledger, rank, hold)
        elif index is not None and _waits_unseen(log.records[index]):
            in_the_air[rank] = wait_for_record(ledger, rank, index)
        elif wait := _meeting_given_up(ledger, log):
            waits[rank] = wait
    # A call that holds nothing up is no reason for another rank's wait.
    alone = {rank: wait for rank, wait in in_the_air.items() if wait.absent.isdisjoint(waits)}
    return _without_fallout(ledger, dict(sorted((waits | alone).items())))


def _without_fallout(ledger: Ledger, waits: dict[int, Wait]) -> dict[int, Wait]:
    """Leave out a rank's wait to destroy its groups, if a peer still waits for it in one of them.

    That is no cycle. The rank has left for good, and the fault is the call that it never made.
    """
    logs = ledger.run.ranks
    destroying = {rank for rank, wait in waits.items() if wait.is_destroy}
    left = set()
    for wait in waits.values():
        if wait.record:
            awaited = wait.absent & destroying
            left |= {rank for rank in awaited if wait.record.group in logs[rank].destroyed}
    return {rank: wait for rank, wait in waits.items() if rank not in left}


def waits_of_gpus(ledger: Ledger, ranks: Collection[int]) -> dict[int, Wait]:
    """Return what holds up these ranks' GPUs, other than a receive that was posted early."""
    waits = {}
    for rank, hold in _holds(ledger).items():
        if hold and hold.absent and rank in ranks:
            record = ledger.record(rank, hold.index)
            if not (record.op == "recv" and record.asynchronous):
                waits[rank] = wait_in_queue(ledger, rank, hold)
    return waits


def _first_unmatched(ledger: Ledger) -> dict[int, int]:
    """Less the calls whose timeout a rank has caught, and got over."""
    first: dict[int, int] = {}
    for rank, index in ledger.unmatched():
        log = ledger.run.ranks[rank]
        if log.failure or index not in log.abandoned:
            first[rank] = min(index, first.get(rank, index))
    return first


def _holds(ledger: Ledger) -> dict[int, Hold | None]:
    """If no rank acted again. Once the time is up, what a GPU has not finished never will be."""
    playout, logs = Playout(), ledger.run.ranks
    timed_out = ledger.run.ending in (Ending.TIMEOUT, Ending.DEADLINE)
    queues = Queues(ledger, playout)
    for log in logs:
        hung = {*log.unfinished, *_parts_in_held_calls(ledger, log)} if timed_out else set()
        _enqueue(queues, log, issuing=True, hung=hung)
        playout.any_of(acts(log.rank), ())
    queues.close()
    return {log.rank: queues.hold(log.rank, log.waits_in) for log in logs}


def _parts_in_held_calls(ledger: Ledger, log: RankLog) -> Iterator[int]:
    """Yield the rank's records that need a call which an injected stall holds on a peer.

    Such a run ends at once, and perhaps before torch has polled those calls.
    """
    for peer in ledger.run.ranks:
        if peer.held is None or not backends.carrying(peer.records[peer.held]).host_runs_ahead:
            continue
        held = peer.records[peer.held]
        members = ledger.members(held.group)
        is_party = log.rank == held.peer if held.op in TRANSFERS else log.rank in members
        index = ledger.part(peer.rank, peer.held, log.rank) if is_party else None
        if index is not None and peer.rank in backends.NCCL.needs(
            log.records[index], log.rank, members
        ):
            yield index


def _seen_wait(ledger: Ledger, log: RankLog) -> Wait | None:
    # A sync is for all that came before it, so it does not say which call is at fault.
    threads = (thread for thread in log.threads if thread.gpu != "syncing")
    seen = [wait for thread in threads if (wait := thread_wait(ledger, log.rank, thread))]
    if log.unfinished and not log.queue.behind:
        return wait_for_record(ledger, log.rank, log.unfinished[0])
    return max(seen, key=lambda wait: bool(wait.absent), default=None)


def _meeting_given_up(ledger: Ledger, log: RankLog) -> Wait | None:
    if not (log.failure and log.failure.gave_up and log.meetings):
        return None
    meeting = log.meetings[-1]
    absent = ledger.absent_from(meeting) if log.rank in meeting.ranks else None
    return Wait(log.rank, absent, meeting=meeting) if absent else None
