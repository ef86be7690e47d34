"""What passed here, and would jam or mix up messages on NCCL."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from ..._model.findings import Caveat, Finding, Kind, Remark, Section, Site
from ..._model.records import DEFAULT_GROUP
from ..case import Case
from ..ledger import Ledger
from ..prediction.replay import Odds, predict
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


@dataclass(frozen=True, kw_only=True)
class Hazard(Finding):
    kind: Kind = Kind.NCCL_HAZARD
    risk: Risk
    odds: Odds
    absent: frozenset[int] = frozenset()


def find(case: Case) -> Iterator[Hazard]:
    yield from jams(case)
    yield from _first_barriers(case.ledger)
    if not case.run.semantics.on_gpu:
        yield from _partial_split(case.ledger)
        yield from _matched_by_tag(case.ledger)


def _hazard(
    risk: Risk, odds: Odds, section: Section, absent: frozenset[int] = frozenset()
) -> Hazard:
    certain = odds in (Odds.CERTAIN, Odds.CERTAIN_IF_LAZY)
    doubts = () if certain else (Remark(Caveat.MAY_NOT_JAM),)
    return Hazard(sections=(section,), doubts=doubts, risk=risk, odds=odds, absent=absent)


def jams(case: Case) -> Iterator[Hazard]:
    if (jam := predict(case.ledger)) is None:
        return
    standstill = follow(jam.ledger, jam.waits, predicted=True)
    if not (waits := vain_waits(standstill)):
        return
    first = max(waits, key=lambda wait: wait.lacks_bystanders)
    # Ranks that are in one call lack the same ranks.
    lacking = {wait.absent for wait in waits}
    calls = [
        (r, w.index) for r, w in jam.waits.items() if w.absent in lacking and w.index is not None
    ]
    groups = {case.ledger.record(*call).group for call in calls}
    section = Section(call_sites(case.ledger, calls), groups.pop() if len(groups) == 1 else None)
    yield _hazard(_risk(case.ledger, waits), jam.odds, section, first.absent)


def _risk(ledger: Ledger, waits: list[Wait]) -> Risk:
    if any(wait.lacks_bystanders for wait in waits):
        return Risk.PARTIAL_FIRST_BATCH
    transfers = [(w.rank, w.index) for w in waits if w.is_transfer and w.index is not None]
    for own in transfers:
        half = ledger.counterpart(*own)
        if half and ledger.record(*half).batched != ledger.record(*own).batched:
            return Risk.HALF_BATCHED
    if len(transfers) == len(waits):
        return Risk.CROSSED_TRANSFERS
    return Risk.TRANSFER_CROSSES_COLLECTIVE if transfers else Risk.CROSSED_GROUPS


def _first_barriers(ledger: Ledger) -> Iterator[Hazard]:
    """torch has to guess each rank's GPU, and two guesses may be the same."""
    for name in ledger.lanes:
        group = ledger.run.groups[name]
        if group.cpu_only or group.has_device or len(group.ranks) == 1:
            continue
        slot = ledger.slot(name, 1).items()
        first = [ledger.record(*each) for each in slot]
        if any(record.op == "barrier" and not record.names_device for record in first):
            section = Section(call_sites(ledger, slot), name)
            yield _hazard(Risk.FIRST_BARRIER, Odds.POSSIBLE, section)


def _partial_split(ledger: Ledger) -> Iterator[Hazard]:
    """With `device_id`, every rank must split NCCL's communicator for each new group."""
    run = ledger.run
    if DEFAULT_GROUP not in run.groups or run.groups[DEFAULT_GROUP].has_device:
        return  # The world is a launcher's, whose groups are lazy on NCCL too.
    everyone = frozenset(range(len(run.ranks)))
    for name, calls in ledger.creations.items():
        splitting = set(calls)
        if name in run.groups and run.groups[name].cpu_only:
            splitting -= set(run.groups[name].ranks)  # Only those who are left out split.
        if splitting and splitting != everyone:
            sites = tuple(Site(rank, meeting, meeting.stack) for rank, meeting in calls.items())
            absent = everyone - splitting
            yield _hazard(Risk.PARTIAL_SPLIT, Odds.POSSIBLE_IF_EAGER, Section(sites), absent)
            return


def _matched_by_tag(ledger: Ledger) -> Iterator[Hazard]:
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
