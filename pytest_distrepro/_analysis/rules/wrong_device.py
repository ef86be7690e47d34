"""A rank must keep to its own GPU, and no two ranks of a communicator may have the same one.

A rank's own GPU is the first that it used. A process may drive several, as long as they are no
other rank's, and its peers move to their next one in the same call.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..._model.findings import Conflict, Kind, Section, Site
from ..._model.records import TRANSFERS, CardUse
from ..analysis import Analysis


@dataclass(frozen=True, kw_only=True)
class WrongDevice(Conflict):
    kind: Kind = Kind.WRONG_DEVICE
    rank: int
    use: CardUse
    own: int | None  # The index of the rank's own GPU, unless it has none to itself.
    owner: int | None  # The rank whose GPU it took.
    alike: tuple[int, ...]  # Other ranks that did the same.


class _DeviceFault(NamedTuple):
    """One rank used a wrong GPU. The fields are those of `WrongDevice`."""

    rank: int
    use: CardUse
    own: int | None
    owner: int | None


def find(analysis: Analysis) -> Iterator[WrongDevice]:
    logs = analysis.run.ranks
    if Kind.WRONG_DEVICE in analysis.run.unchecked:
        return
    faults = {fault.rank: fault for fault in (*_moved(analysis), *_shared(analysis))}
    if not faults:
        return
    first = faults[min(faults)]
    sites = tuple(Site(rank, use.act, use.act.stack) for rank, use, _, _ in sorted(faults.values()))
    lines = set()
    for log in logs:
        for use in log.cards:
            lines.add(use.act.stack)
    # NCCL or torch may have refused the call, on any rank.
    refused = (log for log in logs if log.failure and log.failure.stack in lines)
    expected = set(analysis.ledger.members(first.use.group))
    yield WrongDevice(
        culprits=tuple(sorted(faults)),
        sections=(Section(sites),),
        explains=frozenset(log.rank for log in refused),
        awaited=frozenset(rank for rank in expected if not logs[rank].cards),
        rank=first.rank,
        use=first.use,
        own=first.own,
        owner=first.owner,
        alike=tuple(sorted(faults))[1:],
    )


def _shared(analysis: Analysis) -> Iterator[_DeviceFault]:
    """Yield the ranks that are on one card with another member of a communicator.

    A rank's nth card in a group goes into one communicator with its peers' nth cards.
    """
    users: dict[Hashable, list[tuple[int, CardUse]]] = defaultdict(list)
    for log in analysis.run.ranks:
        counts: dict[Hashable, int] = defaultdict(int)
        for use in log.cards:
            pair = None if use.peer is None else frozenset({log.rank, use.peer})
            counts[use.group, pair] += 1
            communicator = use.group, pair, counts[use.group, pair]
            users[communicator, use.card].append((log.rank, use))

    for sharing in users.values():
        if len(sharing) == 1:
            continue
        owner = _owner_among(sharing)
        for rank, use in sharing:
            if rank != owner:
                own = use.local_rank if use.local_rank != use.index else None
                yield _DeviceFault(rank, use, own, owner)


def _owner_among(sharing: list[tuple[int, CardUse]]) -> int | None:
    """Return the rank that a shared card belongs to: the one whose local rank is its index."""
    for rank, use in sharing:
        if use.index == use.local_rank:
            return rank
    return None


def _moved(analysis: Analysis) -> Iterator[_DeviceFault]:
    """Yield the ranks that left their own card for another rank's, or without their peers."""
    logs = [log for log in analysis.run.ranks if log.cards]
    owners = {log.cards[0].card: log.rank for log in reversed(logs)}
    for log in logs:
        home = log.cards[0]
        for use in log.cards:
            if use.card == home.card:
                continue
            owner = owners.get(use.card)
            if owner is not None or _moves_alone(analysis, log.rank, use):
                yield _DeviceFault(log.rank, use, home.index, owner)
                break


def _moves_alone(analysis: Analysis, rank: int, use: CardUse) -> bool:
    """Return whether a rank changes cards in a collective in which some peer does not.

    It then sets up a new communicator, while that peer uses the old one.
    """
    logs, ledger = analysis.run.ranks, analysis.ledger
    if use.record is None or use.record >= len(logs[rank].records):
        return False
    record = ledger.record(rank, use.record)
    if record != use.act or record.op in TRANSFERS:
        return False
    uses_in_group = [each for each in logs[rank].cards if each.group == use.group]
    if use is uses_in_group[0]:
        return False
    slot = ledger.slot(record.group, ledger.number(rank, use.record))
    for peer, index in slot.items():
        peer_moves = any(each.record == index for each in logs[peer].cards)
        if not peer_moves:
            return True
    return False
