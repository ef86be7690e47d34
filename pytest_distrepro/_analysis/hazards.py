"""Rules for what gloo lets pass and NCCL may not. They run on worlds that ended well.

torch's own callers (pipeline schedules, for one) order their transfers with NCCL in mind and set
up its communicators beforehand, so the rules on transfers look only at the user's.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from .._model.findings import Finding, Kind, Section
from .._model.records import TRANSFERS, Collective
from .._model.text import group_text, ranks_do, ranks_text
from .ledger import Ledger
from .parting import record_site

Step = tuple[Hashable, int, int]  # What is joined, by how many ranks, and the record's index.

# Transfers have rules of their own, and only gloo has a monitored barrier.
_UNORDERED = {*TRANSFERS, "monitored_barrier"}


def hazards(ledger: Ledger) -> Iterator[Finding]:
    yield from _unwaited_work(ledger)
    yield from _crossed_groups(ledger)
    for name, group in ledger.run.groups.items():
        if not group.cpu_only and len(group.ranks) > 1:
            yield from _first_barrier(ledger, name)
    transfers = _users_transfers(ledger)
    for name, by_rank in transfers.items():
        yield from _crossed_transfers(ledger, name, by_rank)
        yield from _matched_by_tag(ledger, name, by_rank)
        yield from _partial_first_batch(ledger, name, by_rank)


def _hazard(
    ledger: Ledger, headline: str, title: str, records: Iterable[tuple[int, int]], advice: str
) -> Finding:
    sites = tuple(record_site(ledger, rank, index) for rank, index in records)
    return Finding(Kind.NCCL_HAZARD, headline, sections=(Section(title, sites),), advice=advice)


def _unwaited_work(ledger: Ledger) -> Iterator[Finding]:
    first: dict[Hashable, tuple[int, int]] = {}
    for log in ledger.run.ranks:
        for index in sorted(log.unwaited):
            first.setdefault((log.rank, log.records[index].stack), (log.rank, index))
    if first:
        ranks = tuple(sorted({rank for rank, _ in first.values()}))
        yield Finding(
            Kind.UNWAITED_WORK,
            f"{ranks_do(ranks, 'never waits')} for an asynchronous operation",
            ranks if len(ranks) < len(ledger.run.ranks) else (),
            (Section("", tuple(record_site(ledger, *each) for each in first.values())),),
            advice="Keep the handle and wait() on it: until then, its tensors are not safe to use.",
        )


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


def _crossed_groups(ledger: Ledger) -> Iterator[Finding]:
    groups = ledger.run.groups
    sizes = {name: len(groups[name].ranks) for name in ledger.lanes if not groups[name].cpu_only}
    if len(sizes) < 2:
        return

    def schedule(records: Sequence[Collective]) -> Iterator[Step]:
        for index, record in enumerate(records):
            if record.op not in _UNORDERED and record.group in sizes:
                yield record.group, sizes[record.group], index

    if jam := _in_lockstep({log.rank: schedule(log.records) for log in ledger.run.ranks}):
        crossed = sorted({group_text(groups[ledger.record(*each).group]) for each in jam})
        yield _hazard(
            ledger,
            "ranks start collectives on several groups in different orders, which can hang NCCL",
            " and ".join(crossed[:3]),
            jam,
            "Start them in the same order on every rank.",
        )


def _first_barrier(ledger: Ledger, name: str) -> Iterator[Finding]:
    group = ledger.run.groups[name]
    slot = ledger.slot(name, 1) if name in ledger.lanes and not group.has_device else {}
    first = [ledger.record(*each) for each in slot.items()]
    if any(record.op == "barrier" and not record.names_device for record in first):
        yield _hazard(
            ledger,
            "a group made without device_id starts with a barrier, which can hang NCCL",
            group_text(group),
            slot.items(),
            "On GPUs, pass device_id to init_process_group, or device_ids to the barrier.",
        )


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
) -> Iterator[Finding]:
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
        yield _hazard(
            ledger,
            "each of these transfers is queued before the one its peer needs, which can hang NCCL",
            group_text(ledger.run.groups[name]),
            jam,
            "NCCL runs unbatched transfers one after another. Put them in one batch_isend_irecv.",
        )


def _matched_by_tag(ledger: Ledger, name: str, by_rank: dict[int, list[int]]) -> Iterator[Finding]:
    for rank, indices in by_rank.items():
        latest: dict[int, int] = {}  # By receiver, the index of the last receive paired so far.
        for index in indices:
            if ledger.record(rank, index).op == "send" and (
                half := ledger.counterpart(rank, index)
            ):
                receiver, receive = half
                if receive < latest.get(receiver, -1):
                    yield _hazard(
                        ledger,
                        f"only tags keep rank {rank}'s messages to rank {receiver} apart,"
                        " and NCCL ignores tags",
                        group_text(ledger.run.groups[name]),
                        [(rank, index), half],
                        "Post the receives in the order of the sends.",
                    )
                    return
                latest[receiver] = receive


def _partial_first_batch(
    ledger: Ledger, name: str, by_rank: dict[int, list[int]]
) -> Iterator[Finding]:
    opening = {}
    for rank, indices in by_rank.items():
        batch = next((index for index in indices if ledger.record(rank, index).batched), None)
        lane = ledger.lanes.get(name, {}).get(rank)
        if batch is not None and not (lane and lane.indices[0] < batch):
            opening[rank] = batch
    if opening and (missing := set(ledger.members(name)) - opening.keys()):
        yield _hazard(
            ledger,
            f"a group starts with a batch_isend_irecv without {ranks_text(missing)},"
            " which can hang NCCL",
            group_text(ledger.run.groups[name]),
            opening.items(),
            "All of a group's ranks must be in its first op. Run a collective on it beforehand.",
        )
