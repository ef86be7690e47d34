"""Forgets the calls that all ranks have agreed on, so that memory stays flat however long a job is.

Ranks go on counting their records from the start, while a log keeps only some of them:

    the rank's index    0      1      2      3      4      5
    record              irecv  #1     #2     #3     #4     #5
    the log's index     0                    1      2      3

Collectives #1 and #2 have gone from every member at once, and `RankLog.forgotten` counts them. The
receive stays, since nobody has sent to it yet. Transfers go in pairs, so the rest still pair up.
Every index that a rank sends is renumbered on its way in, and the rules see an ordinary run.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from .._analysis.ledger import FORGOTTEN, Ledger, LedgerMemory, Route
from .._model import channel
from .._model.backends import Link
from .._model.records import CardUse
from .._model.run import Failure, GpuQueue, RankLog, ThreadState

# How many agreed calls stay in each group, and from each sender to each receiver. A host may run
# about 1,000 calls ahead of its GPU, and a report looks back for where the ranks parted. Large
# worlds keep fewer, so that forgetting stays quick.
_MOST_KEPT = 2000
_LEAST_KEPT = 256
_KEPT_BY_ALL_RANKS = 128_000


@dataclass
class Numbering:
    """Maps the indices of records to their indices in a log that has forgotten some of them.

    In the example above, `kept` is [0] and `horizon` is 3.
    """

    kept: list[int] = field(default_factory=list)  # Those before the horizon that are left, sorted.
    horizon: int = 0  # No record from this one on has been forgotten.

    @property
    def forgotten(self) -> int:
        return self.horizon - len(self.kept)

    def count(self, index: int) -> int:
        """Return how many records before this one are left. If it is left, that is its index."""
        if index >= self.horizon:
            return index - self.forgotten
        return bisect_left(self.kept, index)

    def has(self, index: int) -> bool:
        """Return whether a record is left."""
        if index >= self.horizon:
            return True
        place = self.count(index)
        return place < len(self.kept) and self.kept[place] == index

    def of(self, indices: Iterable[int]) -> tuple[int, ...]:
        """Return the new indices of those of these records that are left."""
        return tuple(self.count(index) for index in indices if self.has(index))

    def then(self, later: Numbering) -> Numbering:
        """Return the numbering that does the same as this one followed by `later`."""
        kept = []
        for index in later.kept:
            if index < len(self.kept):
                kept.append(self.kept[index])
            else:
                kept.append(index + self.forgotten)
        return Numbering(kept, later.horizon + self.forgotten)


def renumbered(event: channel.RankEvent, numbering: Numbering) -> channel.RankEvent | None:
    """Return an event with a log's indices, or None if it is only about a forgotten record."""
    match event:
        case channel.Answered(record) | channel.Dropped(record):
            if not numbering.has(record):
                return None
            return event._replace(record=numbering.count(record))
        case channel.Abandoned(records):
            return channel.Abandoned(numbering.of(records))
        case channel.Failed(failure) | channel.ExceptionPending(failure):
            return event._replace(failure=_failure(failure, numbering))
        case channel.ThreadsSeen(threads):
            return channel.ThreadsSeen(_threads(threads, numbering))
        case channel.StateReply(threads=threads, queue=queue):
            threads = _threads(threads, numbering)
            return event._replace(threads=threads, queue=_queue(queue, numbering))
        case channel.GpuBacklog(unfinished, unstarted):
            unfinished = numbering.of(unfinished)
            return event._replace(unfinished=unfinished, unstarted=numbering.of(unstarted))
        case channel.WaitsListed():
            return channel.WaitsListed(
                unwaited=set(numbering.of(event.unwaited)),
                waited_at=_waited_at(event.waited_at, numbering),
                written_early=frozenset(numbering.of(event.written_early)),
                synced=numbering.count(event.synced),
            )
        case CardUse():
            return _card(event, numbering)
    return event


def _shorten(log: RankLog, numbering: Numbering) -> None:
    """Drop the records that a numbering forgets, and renumber each field that holds an index."""
    log.records = [log.records[index] for index in numbering.kept]
    log.sources = _sources(log.sources, numbering)
    log.unwaited = set(numbering.of(log.unwaited))
    log.waited_at = _waited_at(log.waited_at, numbering)
    log.written_early = set(numbering.of(log.written_early))
    log.synced = numbering.count(log.synced)
    log.abandoned = set(numbering.of(log.abandoned))
    log.dropped = set(numbering.of(log.dropped))
    log.threads = _threads(log.threads, numbering)
    log.queue = _queue(log.queue, numbering)
    log.unfinished = numbering.of(log.unfinished)
    log.unstarted = numbering.of(log.unstarted)
    log.cards = [_card(use, numbering) for use in log.cards]
    if log.failure:
        log.failure = _failure(log.failure, numbering)
    if log.pending_exception:
        log.pending_exception = _failure(log.pending_exception, numbering)


def _failure(failure: Failure, numbering: Numbering) -> Failure:
    return replace(failure, issued=numbering.count(failure.issued))


def _threads(threads: Iterable[ThreadState], numbering: Numbering) -> tuple[ThreadState, ...]:
    return tuple(replace(thread, records=numbering.of(thread.records)) for thread in threads)


def _sources(sources: Mapping[int, int], numbering: Numbering) -> dict[int, int]:
    new = {}
    for index, source in sources.items():
        if numbering.has(index):
            new[numbering.count(index)] = source
    return new


def _waited_at(waited_at: Mapping[int, int], numbering: Numbering) -> dict[int, int]:
    new = {}
    for index, issued in waited_at.items():
        if numbering.has(index):
            new[numbering.count(index)] = numbering.count(issued)
    return new


def _queue(queue: GpuQueue, numbering: Numbering) -> GpuQueue:
    behind = {}
    for index, earlier in queue.behind.items():
        if numbering.has(index):
            behind[numbering.count(index)] = numbering.of(earlier)
    return GpuQueue(
        behind,
        overflowing=numbering.of(queue.overflowing),
        begun=numbering.of(queue.begun),
        holding=numbering.of(queue.holding),
    )


def _card(use: CardUse, numbering: Numbering) -> CardUse:
    if use.record is None or not numbering.has(use.record):
        return replace(use, record=None)
    return replace(use, record=numbering.count(use.record))


def calls_kept(ranks: int) -> int:
    """Return how many agreed calls stay in each group of a world of this size."""
    return max(_LEAST_KEPT, min(_MOST_KEPT, _KEPT_BY_ALL_RANKS // ranks))


def forget(ledger: Ledger, keep: int) -> tuple[LedgerMemory, list[Numbering]]:
    """Shorten the run's logs to their last `keep` agreed calls, and all that are not agreed.

    Return the memory for a ledger of what is left, and each log's new numbering.
    """
    memory = LedgerMemory()
    left: list[set[int]] = [set() for _ in ledger.run.ranks]  # The indices that stay, by rank.
    _choose_collectives(ledger, keep, left, memory)
    _choose_transfers(ledger, keep, left, memory)

    numberings = []
    for log, indices in zip(ledger.run.ranks, left, strict=True):
        if log.records:
            indices.add(len(log.records) - 1)  # The last record may yet be withdrawn.
        numberings.append(Numbering(sorted(indices), len(log.records)))
        _shorten(log, numberings[-1])

    # Without these, NCCL would seem to set up each link anew at its first use that is left.
    for rank, first_uses in ledger.first_uses.items():
        memory.first_uses[rank] = _first_uses(first_uses, numberings[rank])
    return memory, numberings


def _first_uses(first_uses: Mapping[Link, int], numbering: Numbering) -> dict[Link, int]:
    new = {}
    for link, index in first_uses.items():
        if numbering.has(index):
            new[link] = numbering.count(index)
        else:
            new[link] = FORGOTTEN
    return new


def _choose_collectives(
    ledger: Ledger, keep: int, left: list[set[int]], memory: LedgerMemory
) -> None:
    """Add the collectives that stay to `left`, and count the others in each rank's log."""
    for group, lanes in ledger.lanes.items():
        memory.agreed[group] = ledger.agreed[group]
        for rank, lane in lanes.items():
            already_forgotten = lane.first - 1
            count = max(0, ledger.agreed[group] - keep - already_forgotten)
            left[rank].update(lane.indices[count:])
            if count:
                ledger.run.ranks[rank].forgotten[group] = already_forgotten + count


def _choose_transfers(
    ledger: Ledger, keep: int, left: list[set[int]], memory: LedgerMemory
) -> None:
    """Add the transfers that stay to `left`."""
    for route, count in _pairs_to_forget(ledger, keep).items():
        transfers = ledger.channels[route]
        if still_agreed := ledger.agreed[route] - count:
            memory.agreed[route] = still_agreed
        if transfers.receives:
            left[route.receiver].update(transfers.receives[count:])
        if route.sender is not None:
            left[route.sender].update(transfers.sends[count:])
    for rank, index in ledger.unanswered_receives():
        left[rank].add(index)


def _pairs_to_forget(ledger: Ledger, keep: int) -> dict[Route, int]:
    """Return how many pairs may go from the start of each channel.

    The channels between two ranks share one allowance, because a program may
    give every message a tag of its own, and each tag is a channel. A pair
    stays if either half is its rank's last record, which is never forgotten.
    """
    agreed_sends: dict[Route, list[tuple[int, Route]]] = defaultdict(list)
    for route, transfers in ledger.channels.items():
        count = ledger.agreed[route]
        last = len(ledger.run.ranks[route.receiver].records) - 1
        if count and transfers.receives[count - 1] == last:
            count -= 1
        for index in transfers.sends[:count]:
            agreed_sends[route._replace(tag=0)].append((index, route))

    counts = dict.fromkeys(ledger.channels, 0)
    for sends in agreed_sends.values():
        for _, route in sorted(sends)[:-keep]:  # The sender's last record is among those kept.
            counts[route] += 1
    return counts
