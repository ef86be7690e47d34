"""What passed here, and would jam or mix up messages on NCCL.

A hazard is proven only if the jam is certain and the program was meant for NCCL, which is when gloo
merely stood in for it. A program that asks for gloo may never meet NCCL, and so gets a warning.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from ..._model import backends
from ..._model.findings import Finding, Kind, Section, Site
from ..._model.records import DEFAULT_GROUP
from ..._model.run import Run
from ..analysis import Analysis
from ..ledger import Ledger
from ..prediction.replay import Odds, predict, predicted_backend
from ..sites import call_sites
from ..standstill import follow, vain_waits
from ..waits import Wait


class Risk(Enum):
    CROSSED_GROUPS = auto()
    CROSSED_TRANSFERS = auto()
    TRANSFER_CROSSES_COLLECTIVE = auto()
    HALF_BATCHED = auto()
    PARTIAL_FIRST_BATCH = auto()
    PARTIAL_SPLIT = auto()
    FIRST_BARRIER = auto()
    MATCHED_BY_TAG = auto()
    LIST_MEETS_TENSOR = auto()


@dataclass(frozen=True, kw_only=True)
class Hazard(Finding):
    kind: Kind = Kind.NCCL_HAZARD
    risk: Risk
    odds: Odds
    absent: frozenset[int] = frozenset()


def find(analysis: Analysis) -> Iterator[Hazard]:
    hazards = list(jams(analysis))
    if analysis.run.semantics.on_gpu:
        hazards += _first_barriers(analysis.ledger)
    else:
        hazards += _partial_split(analysis.ledger)
        hazards += _matched_by_tag(analysis.ledger)
        hazards += _list_meets_tensor(analysis.ledger)
    for hazard in hazards:
        yield replace(hazard, certain=_is_certain(hazard.odds, analysis.run))


def _is_certain(odds: Odds, run: Run) -> bool:
    if DEFAULT_GROUP not in run.groups or not run.stands_in_for_nccl(DEFAULT_GROUP):
        return False
    # A launcher's world is lazy on NCCL. A program that makes its own may pass `device_id` there.
    is_launchers_world = run.groups[DEFAULT_GROUP].has_device
    return odds is Odds.CERTAIN or (odds is Odds.CERTAIN_IF_LAZY and is_launchers_world)


def _hazard(
    risk: Risk, odds: Odds, section: Section, absent: frozenset[int] = frozenset()
) -> Hazard:
    return Hazard(sections=(section,), risk=risk, odds=odds, absent=absent)


def jams(analysis: Analysis) -> Iterator[Hazard]:
    """Yield the deadlock that a replay under NCCL's rules predicts, if there is one."""
    if (jam := predict(analysis.ledger)) is None:
        return
    standstill = follow(jam.ledger, jam.waits, predicted=True)
    if not (waits := vain_waits(standstill)):
        return
    first = max(waits, key=lambda wait: wait.lacks_bystanders)
    # Ranks that are in one call lack the same ranks.
    lacking = {wait.absent for wait in waits}
    calls = []
    for rank, wait in jam.waits.items():
        if wait.absent in lacking and wait.index is not None:
            calls.append((rank, wait.index))
    groups = {analysis.ledger.record(*call).group for call in calls}
    only_group = groups.pop() if len(groups) == 1 else None
    section = Section(call_sites(analysis.ledger, calls), only_group)
    yield _hazard(_risk(analysis.ledger, waits), jam.odds, section, first.absent)


def _risk(ledger: Ledger, waits: list[Wait]) -> Risk:
    """Return the kind of mistake that leads to these predicted waits."""
    if any(wait.lacks_bystanders for wait in waits):
        return Risk.PARTIAL_FIRST_BATCH
    transfers = []
    for wait in waits:
        if wait.is_transfer and wait.index is not None:
            transfers.append((wait.rank, wait.index))
    for own in transfers:
        half = ledger.counterpart(*own)
        if half and ledger.record(*half).batched != ledger.record(*own).batched:
            return Risk.HALF_BATCHED
    if len(transfers) == len(waits):
        return Risk.CROSSED_TRANSFERS
    if transfers:
        return Risk.TRANSFER_CROSSES_COLLECTIVE
    return Risk.CROSSED_GROUPS


def _first_barriers(ledger: Ledger) -> Iterator[Hazard]:
    """Find groups that a barrier has set up on a GPU which the rank had not chosen."""
    for name in ledger.lanes:
        group = ledger.run.groups[name]
        if group.cpu_only or group.has_device or len(group.ranks) == 1:
            continue
        slot = ledger.slot(name, 1).items()
        if any(ledger.record(*call).misguesses_card for call in slot):
            section = Section(call_sites(ledger, slot), name)
            yield _hazard(Risk.FIRST_BARRIER, Odds.POSSIBLE, section)


def _partial_split(ledger: Ledger) -> Iterator[Hazard]:
    """Find a `new_group` that only some ranks call, which would hang in an eager world.

    There each new group is a split of the default one, which takes every rank. NCCL pairs splits by
    their order, so ranks may make different groups if they make equally many.
    """
    run = ledger.run
    always_eager = predicted_backend(run).always_eager
    if DEFAULT_GROUP not in run.groups:
        return
    if run.groups[DEFAULT_GROUP].has_device and not always_eager:
        return  # The world is a launcher's, whose groups are lazy on NCCL too.
    splits = {name: _splitting(ledger, name, always_eager) for name in ledger.creations}
    counts: Counter[int] = Counter()
    for splitting in splits.values():
        counts.update(splitting)
    most = max(counts.values(), default=0)
    short = frozenset(log.rank for log in run.ranks if counts[log.rank] < most)
    odds = Odds.CERTAIN if always_eager else Odds.POSSIBLE_IF_EAGER
    for name, splitting in splits.items():
        if splitting - short and (absent := short - splitting):
            calls = ledger.creations[name]
            sites = tuple(Site(rank, meeting, meeting.stack) for rank, meeting in calls.items())
            yield _hazard(Risk.PARTIAL_SPLIT, odds, Section(sites), absent)
            return


def _splitting(ledger: Ledger, name: str, always_eager: bool) -> set[int]:
    """Return the ranks that would split the default communicator to make this group."""
    callers = set(ledger.creations[name])
    group = ledger.run.groups.get(name)
    if group is None or not group.cpu_only:
        return callers
    if always_eager:
        return set()
    # Up to torch 2.14, the ranks that a gloo group leaves out split all the same.
    return callers - set(group.ranks)


def _list_meets_tensor(ledger: Ledger) -> Iterator[Hazard]:
    """Find a collective that some ranks give a list and others one tensor, which gloo allows."""
    if predicted_backend(ledger.run).joins_lists:
        return
    for name, lanes in ledger.lanes.items():
        if ledger.run.groups[name].cpu_only:
            continue
        with_list, with_tensor = set[int](), set[int]()  # The numbers of such collectives.
        for rank, lane in lanes.items():
            records = ledger.run.ranks[rank].records
            for number, index in enumerate(lane.indices, lane.first):
                record = records[index]
                if not record.form or backends.is_empty(record):
                    continue
                if record.form == "list":
                    with_list.add(number)
                else:
                    with_tensor.add(number)
        if mixed := with_list & with_tensor:
            number = min(mixed)
            section = Section(call_sites(ledger, ledger.slot(name, number).items()), name, number)
            yield _hazard(Risk.LIST_MEETS_TENSOR, Odds.CERTAIN, section)
            return


def _matched_by_tag(ledger: Ledger) -> Iterator[Hazard]:
    """Find two ranks whose transfers pair up only because gloo matches them by tag.

    Say that one rank sends with the tags 1 and then 2, and its peer receives 2 and then 1. NCCL
    ignores tags and pairs by order, so each message would land in the other's tensor.
    """
    pairs: dict[tuple[str, int, int], list[tuple[int, int]]] = defaultdict(list)
    for route, channel in ledger.channels.items():
        if route.sender is not None and not ledger.run.groups[route.group].cpu_only:
            key = route.group, route.sender, route.receiver
            pairs[key] += zip(channel.sends, channel.receives, strict=False)
    for (group, sender, receiver), halves in pairs.items():
        latest = -1
        for send, receive in sorted(halves):
            if receive < latest and ledger.record(sender, send).issuer == "user":
                section = Section(call_sites(ledger, [(sender, send), (receiver, receive)]), group)
                yield _hazard(Risk.MATCHED_BY_TAG, Odds.CERTAIN, section)
                return
            latest = receive
