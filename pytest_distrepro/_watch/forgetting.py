"""Forgets the calls that all ranks have agreed on, so that memory stays flat however long a job is.

Ranks go on counting their records from the start, while a log keeps only some of them:

    the rank's index    0      1      2      3      4      5
    record              irecv  #1     #2     #3     #4     #5
    the log's index     0                    1      2      3

Collectives #1 and #2 have gone from every member at once, and `RankLog.forgotten` counts them. The
receive stays, since nobody has sent to it yet. Transfers go in pairs, so the rest still pair up.
Every index that a rank sends is translated on its way in, and the rules see an ordinary run.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .._analysis.ledger import FORGOTTEN, Ledger, LedgerMemory, Route
from .._model.channel import Abandoned, Answered, Changed, Dropped, Event, Seen
from .._model.records import CardUse
from .._model.run import GpuQueue

# Agreed calls that stay in each group, and from each sender to each receiver. A host may run about
# 1,000 ahead of its GPU, and a report looks back for where the ranks parted. Large worlds keep
# fewer, to keep pauses short.
_MOST_KEPT, _LEAST_KEPT, _KEPT_BY_ALL_RANKS = 2000, 256, 128_000


@dataclass
class Numbering:
    """From one set of indices to those of a log that keeps fewer records."""

    kept: list[int] = field(default_factory=list)  # The old indices that are left, in order.
    horizon: int = 0  # No record from this one on has been forgotten.

    @property
    def forgotten(self) -> int:
        return self.horizon - len(self.kept)

    def count(self, index: int) -> int:
        """How many of the records before this one are left."""
        if index >= self.horizon:
            return index - self.horizon + len(self.kept)
        return bisect_left(self.kept, index)

    def has(self, index: int) -> bool:
        place = self.count(index)
        return index >= self.horizon or self.kept[place : place + 1] == [index]

    def of(self, indices: Iterable[int]) -> tuple[int, ...]:
        return tuple(self.count(index) for index in indices if self.has(index))

    def by_key(self, values: Mapping[int, Any]) -> dict[int, Any]:
        return {self.count(index): value for index, value in values.items() if self.has(index)}

    def then(self, later: Numbering) -> Numbering:
        shift = self.horizon - len(self.kept)
        old = len(self.kept)
        kept = [self.kept[index] if index < old else index + shift for index in later.kept]
        return Numbering(kept, later.horizon + shift)


def renumbered(event: Event, numbering: Numbering) -> Event | None:
    """None if the event is only about a record that has been forgotten."""
    match event:
        case Answered(record=record) | Dropped(record=record):
            if not numbering.has(record):
                return None
            return event._replace(record=numbering.count(record))
        case Abandoned(records):
            return Abandoned(numbering.of(records))
        case CardUse():
            return _card(event, numbering)
        case Seen():
            return Seen(**_fields(event._asdict(), numbering))
        case Changed(fields):
            return Changed(_fields(fields, numbering))
    return event


def _fields(fields: Mapping[str, Any], numbering: Numbering) -> dict[str, Any]:
    """Fields of a `RankLog`. Each that holds an index must be handled here."""
    new = dict(fields)
    for name, value in fields.items():
        match name:
            case "unwaited" | "abandoned" | "dropped" | "unfinished" | "unstarted":
                new[name] = type(value)(numbering.of(value))
            case "written_early":
                new[name] = set(numbering.of(value))
            case "synced":
                new[name] = numbering.count(value)
            case "sources":
                new[name] = numbering.by_key(value)
            case "waited_at":
                new[name] = {i: numbering.count(at) for i, at in numbering.by_key(value).items()}
            case "threads":
                new[name] = tuple(replace(t, records=numbering.of(t.records)) for t in value)
            case "queue":
                behind = {i: numbering.of(on) for i, on in numbering.by_key(value.behind).items()}
                new[name] = GpuQueue(
                    behind,
                    overflowing=numbering.of(value.overflowing),
                    begun=numbering.of(value.begun),
                    holding=numbering.of(value.holding),
                )
            case "cards":
                new[name] = [_card(use, numbering) for use in value]
            case "failure" | "earlier" if value:
                new[name] = replace(value, issued=numbering.count(value.issued))
    return new


def _card(use: CardUse, numbering: Numbering) -> CardUse:
    if use.record is None:
        return use
    return replace(use, record=numbering.count(use.record) if numbering.has(use.record) else None)


def calls_kept(ranks: int) -> int:
    return max(_LEAST_KEPT, min(_MOST_KEPT, _KEPT_BY_ALL_RANKS // ranks))


def forget(ledger: Ledger, keep: int) -> tuple[LedgerMemory, list[Numbering]]:
    """Shorten the run's logs.

    Return the memory for a ledger of what is left, and each log's new numbering.
    """
    run, memory = ledger.run, LedgerMemory()
    left: list[list[int]] = [[] for _ in run.ranks]
    for group, lanes in ledger.lanes.items():
        memory.agreed[group] = ledger.agreed[group]
        for rank, lane in lanes.items():
            count = max(0, ledger.agreed[group] - keep - (lane.first - 1))
            left[rank] += lane.indices[count:]
            if count:
                run.ranks[rank].forgotten[group] = lane.first - 1 + count
    for route, count in _pairs_to_forget(ledger, keep).items():
        channel = ledger.channels[route]
        if still_agreed := ledger.agreed[route] - count:
            memory.agreed[route] = still_agreed
        if channel.receives:
            left[route.receiver] += channel.receives[count:]
        if route.sender is not None:
            left[route.sender] += channel.sends[count:]
    for rank, index in ledger.unanswered_receives():
        left[rank].append(index)

    numberings = []
    for log, indices in zip(run.ranks, left, strict=True):
        last = range(len(log.records))[-1:]  # It may yet be withdrawn.
        numbering = Numbering(sorted({*indices, *last}), len(log.records))
        vars(log).update(_fields(vars(log), numbering))
        log.records = [log.records[index] for index in numbering.kept]
        numberings.append(numbering)
    for rank, first_uses in ledger.first_uses.items():  # Or NCCL would seem to connect anew.
        numbering = numberings[rank]
        memory.first_uses[rank] = {
            link: numbering.count(index) if numbering.has(index) else FORGOTTEN
            for link, index in first_uses.items()
        }
    return memory, numberings


def _pairs_to_forget(ledger: Ledger, keep: int) -> dict[Route, int]:
    """Return how many pairs may go from the start of each channel.

    The channels between two ranks share one allowance, because a program may
    give every message a tag of its own, and each tag is a channel. A pair
    stays if either half is its rank's last record, which is never forgotten.
    """
    agreed_sends: dict[Route, list[tuple[int, Route]]] = defaultdict(list)
    for route, channel in ledger.channels.items():
        count, last = ledger.agreed[route], len(ledger.run.ranks[route.receiver].records) - 1
        if count and channel.receives[count - 1] == last:
            count -= 1
        agreed_sends[route._replace(tag=0)] += ((index, route) for index in channel.sends[:count])

    counts = dict.fromkeys(ledger.channels, 0)
    for sends in agreed_sends.values():
        for _, route in sorted(sends)[:-keep]:  # The sender's last record is among those kept.
            counts[route] += 1
    return counts
