"""Finds collectives that are paired, and do not describe the same message.

The nth collective of each member of a group is one operation. So their ops, sizes, dtypes and roots
must agree, whichever lines issued them.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from ..._model import backends
from ..._model.findings import Conflict, Kind, Section
from ..._model.records import UNKNOWN_OP, WITH_GAPS, Collective, Group, Splits
from ..._model.run import Ending
from ..analysis import Analysis
from ..blame import minority
from ..ledger import Ledger
from ..parting import parting
from ..sites import call_sites

RecordsByRank = dict[int, Collective]


class Aspect(Enum):
    """The way in which paired calls differ."""

    OP = auto()
    UNIT = auto()
    GRADIENTS = auto()  # Which parameters the message packs.
    ORDER = auto()  # In which order it packs them.
    SIZE = auto()
    PARTS = auto()
    DTYPE = auto()
    LAYOUT = auto()
    SHAPE = auto()  # The same dimensions, in another order.
    GAPS = auto()  # The ranks agree, on a tensor that the backend would misread.
    FORM = auto()  # A list of tensors on some ranks, and one tensor on others.
    DEVICE = auto()
    REDUCE_OP = auto()
    ROOT = auto()
    SPLITS = auto()


class WrongFlow(NamedTuple):
    """One rank sends a peer another number of elements than that peer expects."""

    sender: int
    receiver: int
    sent: int
    expected: int


class CallDifference(NamedTuple):
    aspect: Aspect
    acts: Mapping[int, Hashable]  # Each rank's value, where it is known.
    culprits: tuple[int, ...]
    wrong_flows: tuple[WrongFlow, ...] = ()


@dataclass(frozen=True, kw_only=True)
class CollectiveMismatch(Conflict):
    difference: CallDifference
    records: RecordsByRank
    unwinding: tuple[int, ...]  # Ranks that were handling an exception while others were not.


def shared_size(record: Collective) -> Hashable:
    """Return the element count that every member must agree on, if the op has one."""
    if record.splits or record.op == "all_to_all":
        return None
    if record.op in ("scatter", "recv"):
        return record.numel_out
    return record.numel_in


# The most telling difference comes first. A value of None is unknown, and agrees with anything.
_READERS: dict[Aspect, Callable[[Collective], Hashable]] = {
    Aspect.OP: lambda record: record.op,
    Aspect.UNIT: lambda record: (record.model, record.unit),
    Aspect.SIZE: shared_size,
    Aspect.PARTS: lambda record: record.parts or None,
    Aspect.DTYPE: lambda record: record.dtype,
    Aspect.LAYOUT: lambda record: record.layout,
    Aspect.DEVICE: lambda record: record.device,
    Aspect.REDUCE_OP: lambda record: record.reduce_op,
    Aspect.ROOT: lambda record: record.root,
}


def find(analysis: Analysis) -> Iterator[CollectiveMismatch]:
    """Yield the first mismatch in each group that has new records."""
    for group in list(analysis.ledger.unsettled_groups):
        if mismatch := _first_in(group, analysis):
            yield mismatch
        else:
            del analysis.ledger.unsettled_groups[group]


def _first_in(group: str, analysis: Analysis) -> CollectiveMismatch | None:
    """Compare the group's collectives that have not been found to agree yet.

    A collective that some member has yet to issue is compared among those who have, so that a
    mismatch shows at once. It counts as agreed only when all have issued it, and until then it is
    compared again as the group grows.
    """
    ledger = analysis.ledger
    complete = ledger.joined_by_all(group)
    compared = set()  # A loop issues the very same records again and again.
    for number in _numbers(ledger, group, complete):
        slot = ledger.slot(group, number)
        records = {rank: ledger.record(rank, index) for rank, index in slot.items()}
        identities = *records, *map(id, records.values())
        if identities not in compared:
            difference = _difference(records, ledger.members(group))
            difference = difference or _form_difference(records, ledger.run.groups[group])
            if difference and _kind(difference, records) not in analysis.run.unchecked:
                return _mismatch(ledger, group, number, difference, records)
            compared.add(identities)
        if number <= complete:
            ledger.agreed[group] = number
    return None


def _numbers(ledger: Ledger, group: str, complete: int) -> Iterator[int]:
    """Yield the numbers of the collectives to compare.

    A live run is compared up to the first call that lacks a member. In logs and dumps, the ranks
    may cover spans that lie far apart, and the gaps are skipped.
    """
    done = ledger.agreed[group]
    for lane in sorted(ledger.lanes[group].values(), key=lambda lane: lane.first):
        last = lane.last
        if ledger.run.ending is not Ending.POSTMORTEM:
            last = min(last, complete + 1)
        yield from range(max(lane.first, done + 1), last + 1)
        done = max(done, last)


def _difference(records: RecordsByRank, members: tuple[int, ...]) -> CallDifference | None:
    """Return the most telling way in which the records of one collective differ."""
    # Ranks often share one record object, which then needs no comparing.
    by_identity = {id(record): record for record in records.values()}
    distinct = [record for record in by_identity.values() if record.op != UNKNOWN_OP]
    if len(distinct) > 1 and (difference := _field_difference(records, distinct)):
        return difference
    if any(record.layout == WITH_GAPS for record in distinct) and len(members) > 1:
        return CallDifference(Aspect.GAPS, dict.fromkeys(records, WITH_GAPS), ())
    is_exchange = len(distinct) > 1 and distinct[0].op == "all_to_all"
    if is_exchange or any(record.splits for record in distinct):
        return _flow_difference(records, members)
    return None


def _field_difference(records: RecordsByRank, distinct: list[Collective]) -> CallDifference | None:
    """Return the first field that must be equal on all members, and is not."""
    known = {rank: record for rank, record in records.items() if record.op != UNKNOWN_OP}
    for aspect, read in _READERS.items():
        # Different parameters in a message are the reason for different sizes, so they go first.
        if aspect is Aspect.SIZE and (packing := _packing_difference(known)):
            return packing
        if len(set(map(read, distinct)) - {None}) > 1:
            acts = _known_values(known, read)
            return CallDifference(aspect, acts, minority(acts))
    if are_permuted(distinct):
        acts = {rank: _dimensions(record) for rank, record in known.items()}
        return CallDifference(Aspect.SHAPE, acts, minority(acts))
    return None


def _known_values(
    records: RecordsByRank, read: Callable[[Collective], Hashable]
) -> dict[int, Hashable]:
    values = {}
    for rank, record in records.items():
        value = read(record)
        if value is not None:
            values[rank] = value
    return values


def are_permuted(records: Iterable[Collective]) -> bool:
    """Return whether two tensors have the same dimensions in different orders.

    Backends treat a tensor as flat, so [6] may rightly meet [2, 3]. But if [3, 2] meets [2, 3], one
    of them has been transposed, and the wrong elements are paired.
    """
    shapes = set(map(_dimensions, records))
    return len({tuple(sorted(shape)) for shape in shapes}) < len(shapes)


def _dimensions(record: Collective) -> tuple[int, ...]:
    """Return the dimensions that decide where an element lies. An empty tensor has none."""
    if 0 in record.shape:
        return ()
    return tuple(size for size in record.shape if size != 1)


def _form_difference(records: RecordsByRank, group: Group) -> CallDifference | None:
    """Return how the calls differ, if the group's backend runs lists and tensors differently."""
    if not group.nccl or backends.named(group.nccl).joins_lists:
        return None
    acts = {}
    for rank, record in records.items():
        if record.form and backends.carrying(record).on_gpu and not backends.is_empty(record):
            acts[rank] = record.form
    if len(set(acts.values())) < 2:
        return None
    return CallDifference(Aspect.FORM, acts, minority(acts))


def _packing_difference(records: RecordsByRank) -> CallDifference | None:
    """Return how messages differ in the parameters that they pack, even if their sizes agree."""
    acts = {rank: record.params for rank, record in records.items() if record.params}
    packings = set(acts.values())
    if len(packings) < 2:
        return None
    contents = set(map(frozenset, packings))
    if len(contents) == 1:
        return CallDifference(Aspect.ORDER, acts, minority(acts))
    if next(iter(records.values())).unit is None:
        return None  # DDP allows the ranks' modules different names.
    everything = frozenset[str]().union(*contents)
    short = tuple(rank for rank, names in acts.items() if len(names) < len(everything))
    if len(short) == len(acts):
        short = ()
    return CallDifference(Aspect.GRADIENTS, acts, minority(acts) or short)


def _flow_difference(records: RecordsByRank, members: tuple[int, ...]) -> CallDifference | None:
    """Return where a rank expects another number of elements from a peer than that peer sends."""
    flows = {}
    for rank, record in records.items():
        if splits := _flows(record, len(members)):
            flows[rank] = splits
    position = {rank: place for place, rank in enumerate(members)}
    wrong = []
    for sender, outgoing in flows.items():
        for receiver, incoming in flows.items():
            sent = outgoing.sent[position[receiver]]
            expected = incoming.received[position[sender]]
            if sent != expected:
                wrong.append(WrongFlow(sender, receiver, sent, expected))
    if not wrong:
        return None

    # A rank that is part of every wrong flow is the likely cause.
    involved: Counter[int] = Counter()
    for flow in wrong:
        involved.update({flow.sender, flow.receiver})
    suspects = [rank for rank, count in involved.items() if count == len(wrong)]
    if len(suspects) != 1:
        suspects = [rank for rank in minority(flows) if rank in involved]
    return CallDifference(Aspect.SPLITS, flows, tuple(sorted(suspects)), tuple(wrong))


def _flows(record: Collective, members: int) -> Splits | None:
    """Return how many elements a call sends to each member, and receives from each."""
    if record.splits:
        if set(map(len, record.splits)) != {members}:
            return None
        return record.splits
    if record.numel_in is None or record.numel_out is None:
        return None
    sent, received = record.numel_in // members, record.numel_out // members
    if record.op == "all_gather":
        sent = record.numel_in
    elif record.op == "reduce_scatter":
        received = record.numel_out
    return Splits((sent,) * members, (received,) * members)


def _kind(difference: CallDifference, records: RecordsByRank) -> Kind:
    forward = all(each.unit is not None and each.phase == "forward" for each in records.values())
    if forward and difference.aspect is Aspect.UNIT:
        return Kind.FORWARD_ORDER_VIOLATION
    return Kind.COLLECTIVE_MISMATCH


def _mismatch(
    ledger: Ledger, group: str, number: int, difference: CallDifference, records: RecordsByRank
) -> CollectiveMismatch:
    """Return the finding for a collective whose records differ.

    If only some ranks were handling an exception, those take the blame even if they are the
    majority, since the exception took them off the program's path.
    """
    acts, culprits = difference.acts, difference.culprits
    odd = next(iter(culprits or acts))
    usual = [rank for rank in acts if acts[rank] != acts[odd] and rank not in culprits]
    unwinding = tuple(rank for rank, record in records.items() if record.handling)
    if len(unwinding) == len(records):
        unwinding = ()
    unseen = frozenset(ledger.members(group)).difference(records)
    here = Section(call_sites(ledger, ledger.slot(group, number).items()), group, number)
    return CollectiveMismatch(
        kind=_kind(difference, records),
        culprits=unwinding or culprits,
        sections=(here, *parting(ledger, group, number, odd, usual)),
        awaited=unseen,
        difference=difference,
        records=records,
        unwinding=unwinding,
    )
