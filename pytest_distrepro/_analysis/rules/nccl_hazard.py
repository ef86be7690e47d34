"""What gloo lets pass and NCCL may not.

torch's own callers (pipeline schedules, for one) order their transfers with NCCL in mind and set
up its communicators beforehand, so of the transfers only the user's are looked at.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ..._model.findings import Finding, Kind, Section
from ..._model.records import TRANSFERS, Collective
from ..case import Case
from ..ledger import Ledger
from ..sites import call_sites

Step = tuple[Hashable, int, int]  # What is joined, by how many ranks, and the record's index.

# Transfers have checks of their own, and only gloo has a monitored barrier.
_UNORDERED = {*TRANSFERS, "monitored_barrier"}


class Risk(Enum):
    CROSSED_GROUPS = auto()
    FIRST_BARRIER = auto()
    CROSSED_TRANSFERS = auto()
    MATCHED_BY_TAG = auto()
    PARTIAL_FIRST_BATCH = auto()


@dataclass(frozen=True, kw_only=True)
class Hazard(Finding):
    kind: Kind = Kind.NCCL_HAZARD
    risk: Risk


def find(case: Case) -> Iterator[Hazard]:
    ledger = case.ledger
    yield from _crossed_groups(ledger)
    for name, group in ledger.run.groups.items():
        if not group.cpu_only and len(group.ranks) > 1:
            yield from _first_barrier(ledger, name)
    for name, by_rank in _users_transfers(ledger).items():
        yield from _crossed_transfers(ledger, name, by_rank)
        yield from _matched_by_tag(ledger, name, by_rank)
        yield from _partial_first_batch(ledger, name, by_rank)


def _hazard(
    ledger: Ledger, risk: Risk, group: str | None, calls: Iterable[tuple[int, int]]
) -> Hazard:
    return Hazard(sections=(Section(call_sites(ledger, calls), group),), risk=risk)


def _in_lockstep(schedules: Mapping[int, Iterator[Step]]) -> list[tuple[int, int]]:
    """Run the schedules with every step blocking. Return the rank and index of those that jam."""
    arrived: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
    ready = list(schedules)
    while ready:
        rank = ready.pop()
        if step := next(schedules[rank], None):
            key, needed, index = step
            arrived[key].append((rank, index))
            if len(arrived[key]) == needed:
                ready.extend(rank for rank, _ in arrived.pop(key))
    return sorted(each for waiting in arrived.values() for each in waiting)


def _crossed_groups(ledger: Ledger) -> Iterator[Hazard]:
    groups = ledger.run.groups
    sizes = {name: len(groups[name].ranks) for name in ledger.lanes if not groups[name].cpu_only}
    if len(sizes) < 2:
        return

    def schedule(records: Sequence[Collective]) -> Iterator[Step]:
        for index, record in enumerate(records):
            if record.op not in _UNORDERED and record.group in sizes:
                yield record.group, sizes[record.group], index

    if jam := _in_lockstep({log.rank: schedule(log.records) for log in ledger.run.ranks}):
        yield _hazard(ledger, Risk.CROSSED_GROUPS, None, jam)


def _first_barrier(ledger: Ledger, name: str) -> Iterator[Hazard]:
    group = ledger.run.groups[name]
    slot = ledger.slot(name, 1) if name in ledger.lanes and not group.has_device else {}
    first = [ledger.record(*each) for each in slot.items()]
    if any(record.op == "barrier" and not record.names_device for record in first):
        yield _hazard(ledger, Risk.FIRST_BARRIER, name, slot.items())


def _users_transfers(ledger: Ledger) -> dict[str, dict[int, list[int]]]:
    transfers: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for route, channel in ledger.channels.items():
        if route.sender is None or ledger.run.groups[route.group].cpu_only:
            continue
        for rank, indices in ((route.sender, channel.sends), (route.receiver, channel.receives)):
            own = (index for index in indices if ledger.record(rank, index).issuer == "user")
            transfers[route.group][rank].extend(own)
    return {
        name: {rank: sorted(indices) for rank, indices in by_rank.items() if indices}
        for name, by_rank in transfers.items()
    }


def _crossed_transfers(
    ledger: Ledger, name: str, by_rank: dict[int, list[int]]
) -> Iterator[Hazard]:
    def alone(rank: int, index: int) -> bool:
        record = ledger.record(rank, index)
        return record.issuer == "user" and not record.batched and record.peer is not None

    def schedule(rank: int) -> Iterator[Step]:
        for index in by_rank[rank]:
            half = ledger.counterpart(rank, index)
            if half and half[0] != rank and alone(rank, index) and alone(*half):
                # Keyed by direction alone, as NCCL pairs them: tags have their own rule.
                sends = ledger.record(rank, index).op == "send"
                yield (rank, half[0]) if sends else (half[0], rank), 2, index

    if jam := _in_lockstep({rank: schedule(rank) for rank in by_rank}):
        yield _hazard(ledger, Risk.CROSSED_TRANSFERS, name, jam)


def _matched_by_tag(ledger: Ledger, name: str, by_rank: dict[int, list[int]]) -> Iterator[Hazard]:
    for rank, indices in by_rank.items():
        latest: dict[int, int] = {}  # By receiver, the index of the last receive paired so far.
        for index in indices:
            if ledger.record(rank, index).op == "send" and (
                half := ledger.counterpart(rank, index)
            ):
                receiver, receive = half
                if receive < latest.get(receiver, -1):
                    yield _hazard(ledger, Risk.MATCHED_BY_TAG, name, [(rank, index), half])
                    return
                latest[receiver] = receive


def _partial_first_batch(
    ledger: Ledger, name: str, by_rank: dict[int, list[int]]
) -> Iterator[Hazard]:
    opening = {}
    for rank, indices in by_rank.items():
        batch = next((index for index in indices if ledger.record(rank, index).batched), None)
        lane = ledger.lanes.get(name, {}).get(rank)
        if batch is not None and not (lane and lane.indices[0] < batch):
            opening[rank] = batch
    if opening and set(ledger.members(name)) - opening.keys():
        yield _hazard(ledger, Risk.PARTIAL_FIRST_BATCH, name, opening.items())
