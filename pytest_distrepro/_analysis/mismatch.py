"""Rule: the records that pair up must describe the same message."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass

from .._model.findings import Finding, Kind, Section, Site
from .._model.records import UNKNOWN_OP, Collective, Splits
from .._model.run import Ending
from .._model.text import group_text, ranks_do, ranks_text, sentence, shortened
from .blame import minority, odd_ones_out
from .ledger import Ledger
from .parting import parting, slot_sites


def shared_size(record: Collective) -> Hashable:
    """The element counts that every member must agree on, where the op has such."""
    if record.splits or record.op == "all_to_all":
        return None
    if record.op in ("scatter", "recv"):
        return record.numel_out
    return record.numel_in


# In the order in which a difference is the more telling. None is unknown, and agrees with anything.
_ASPECTS: dict[str, Callable[[Collective], Hashable]] = {
    "op": lambda record: record.op,
    "FSDP2 unit": lambda record: (record.model, record.unit),
    "size": shared_size,
    "dtype": lambda record: record.dtype,
    "device type": lambda record: record.device,
    "reduce op": lambda record: record.reduce_op,
    "root": lambda record: record.root,
}
_TOPICS = {
    "op": "which collective comes next",
    "FSDP2 unit": "which FSDP2 unit comes next",
    "gradients": "which parameters have gradients",
    "order of tensors": "the order of the model's parameters and buffers",
}
_SAME_CALLS = "Make the same calls on every rank, in the same order."
SAME_STEPS = (
    "Every rank must run forward and backward equally often, and sync gradients in the same steps."
    " Even out the batches, or use DDP's `model.join()`; agree before skipping a step."
)
_ADVICE = {
    "op": _SAME_CALLS,
    "FSDP2 unit": "Run every unit on every rank, in the same order, even with an empty input.",
    "size": "Pad the tensors to one size, or exchange their sizes first.",
    "dtype": "Cast the tensors to one dtype first.",
    "device type": "Put the tensor on the same kind of device on every rank.",
    "reduce op": "Pass the same `op` on every rank.",
    "root": "Pass the same `src` or `dst` on every rank. It is a global rank, also in a subgroup.",
    "splits": "Each rank must expect what its peer sends: exchange the split sizes first.",
    "gradients": "Use the same parameters on every rank; adding `0 * output` to the loss will do.",
    "order of tensors": "Register them in the same order on every rank: sort any set first.",
}


@dataclass(frozen=True)
class Conflict:
    finding: Finding
    present: frozenset[int]
    expected: frozenset[int]  # The blame is firm once all of these are present.


class CollectiveCheck:
    """Finds the first conflict in each group, reading each record once however often it is run."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._agreed: dict[str, int] = {}

    def conflicts(self) -> Iterator[Conflict]:
        for group in self._ledger.lanes:
            if conflict := self._first_conflict(group):
                yield conflict

    def _first_conflict(self, group: str) -> Conflict | None:
        ledger = self._ledger
        complete = ledger.joined_by_all(group)
        for number in self._numbers(group, complete):
            slot = ledger.slot(group, number)
            records = {rank: ledger.record(rank, index) for rank, index in slot.items()}
            difference = _difference(records, ledger.members(group))
            if difference and _kind(difference, records) not in ledger.run.unchecked:
                finding = _finding(ledger, group, number, difference, records)
                return Conflict(finding, frozenset(slot), frozenset(ledger.members(group)))
            if number <= complete:
                self._agreed[group] = number
        return None

    def _numbers(self, group: str, complete: int) -> Iterator[int]:
        """The collectives to compare. In logs and dumps, ranks may cover far-apart spans."""
        done = self._agreed.get(group, 0)
        for lane in sorted(self._ledger.lanes[group].values(), key=lambda lane: lane.first):
            postmortem = self._ledger.run.ending is Ending.POSTMORTEM
            last = lane.last if postmortem else min(lane.last, complete + 1)
            yield from range(max(lane.first, done + 1), last + 1)
            done = max(done, last)


@dataclass(frozen=True)
class _Difference:
    aspect: str
    acts: Mapping[int, Hashable]
    culprits: tuple[int, ...] | None = None  # Where the majority does not decide it.
    notes: tuple[str, ...] = ()


def _difference(records: dict[int, Collective], members: tuple[int, ...]) -> _Difference | None:
    distinct = [r for r in {id(r): r for r in records.values()}.values() if r.op != UNKNOWN_OP]
    if len(distinct) > 1:
        known = {rank: record for rank, record in records.items() if record.op != UNKNOWN_OP}
        for aspect, read in _ASPECTS.items():
            if aspect == "size" and (packing := _packing_difference(known)):
                return packing
            if len(set(map(read, distinct)) - {None}) > 1:
                acts = {rank: read(record) for rank, record in known.items()}
                return _Difference(aspect, {r: act for r, act in acts.items() if act is not None})
    if any(record.splits for record in distinct) or (
        len(distinct) > 1 and distinct[0].op == "all_to_all"
    ):
        return _flow_difference(records, members)
    return None


def _packing_difference(records: dict[int, Collective]) -> _Difference | None:
    """Messages of equal size still conflict if they pack different parameters."""
    acts = {rank: record.params for rank, record in records.items() if record.params}
    packings = set(acts.values())
    if len(packings) < 2:
        return None
    contents = set(map(frozenset, packings))
    if len(contents) == 1:
        moved = [names[0] for names in zip(*packings, strict=True) if len(set(names)) > 1]
        note = f"These are copied by position, and their order differs: {shortened(sorted(moved))}."
        return _Difference("order of tensors", acts, notes=(note,))
    if next(iter(records.values())).unit is None:
        return None  # DDP allows the ranks' modules different names.
    everything = frozenset[str]().union(*contents)
    notes = []
    for packing in sorted(packings):
        if lacking := sorted(everything.difference(packing)):
            ranks = [rank for rank, act in acts.items() if act == packing]
            who = ranks_do(ranks, "has", "have")
            notes.append(sentence(f"{who} no gradient for {shortened(lacking)}"))
    short = tuple(rank for rank, act in acts.items() if len(act) < len(everything))
    culprits = minority(acts) or (short if len(short) < len(acts) else ())
    return _Difference("gradients", acts, culprits, tuple(notes[:3]))


def _flow_difference(
    records: dict[int, Collective], members: tuple[int, ...]
) -> _Difference | None:
    """Where parts are uneven, each rank must expect from a peer what that peer sends it."""
    flows = {rank: flow for rank in records if (flow := _flows(records[rank], len(members)))}
    position = {rank: place for place, rank in enumerate(members)}
    wrong = [
        (sender, receiver, sent, expected)
        for sender, outgoing in flows.items()
        for receiver, incoming in flows.items()
        if (sent := outgoing.sent[position[receiver]])
        != (expected := incoming.received[position[sender]])
    ]
    if not wrong:
        return None
    involved = Counter(rank for pair in wrong for rank in set(pair[:2]))
    suspects = [rank for rank, count in involved.items() if count == len(wrong)]
    if len(suspects) != 1:
        suspects = [rank for rank in minority(flows) if rank in involved]
    notes = tuple(
        f"Rank {sender} sends {sent} elements to rank {receiver}, which expects {expected}."
        for sender, receiver, sent, expected in wrong[:3]
    )
    return _Difference("splits", flows, tuple(sorted(suspects)), notes)


def _flows(record: Collective, members: int) -> Splits | None:
    if record.splits:
        return record.splits if {*map(len, record.splits)} == {members} else None
    if record.numel_in is None or record.numel_out is None:
        return None
    sent = record.numel_in if record.op == "all_gather" else record.numel_in // members
    received = record.numel_out if record.op == "reduce_scatter" else record.numel_out // members
    return Splits((sent,) * members, (received,) * members)


def _kind(difference: _Difference, records: dict[int, Collective]) -> Kind:
    forward = all(r.unit is not None and r.phase == "forward" for r in records.values())
    if forward and difference.aspect == "FSDP2 unit":
        return Kind.FORWARD_ORDER_VIOLATION
    return Kind.COLLECTIVE_MISMATCH


def _finding(
    ledger: Ledger, group: str, number: int, difference: _Difference, records: dict[int, Collective]
) -> Finding:
    acts = difference.acts
    unwinding = tuple(rank for rank, record in records.items() if record.handling)
    culprits = minority(acts) if difference.culprits is None else difference.culprits
    notes = list(difference.notes)
    advice = _ADVICE[difference.aspect]
    odd = culprits[0] if culprits else next(iter(acts))
    usual = next((rank for rank in acts if acts[rank] != acts[odd] and rank not in culprits), odd)
    earlier = parting(ledger, group, number, odd, usual)
    in_backward = [rank for rank, record in records.items() if record.phase == "backward"]
    if 0 < len(in_backward) < len(records):
        notes.append(sentence(f"only {ranks_do(in_backward, 'is', 'are')} in a backward pass"))
        advice = SAME_STEPS
    elif earlier or len({record.issuer for record in records.values()}) > 1:
        advice = _SAME_CALLS
    elif advice != _SAME_CALLS and len({record.stack for record in records.values()}) > 1:
        advice += f" If these lines are not meant to pair up: {_SAME_CALLS.lower()}"
    if 0 < len(unwinding) < len(records):
        culprits = unwinding
        handled = records[unwinding[0]].handling
        notes.append(sentence(f"{ranks_do(unwinding, 'was', 'were')} handling {handled}"))
        advice = "Mend that first, and keep collectives out of `except` and `finally` blocks."
    elif len({record.thread is None for record in records.values()}) > 1:
        advice = "Two threads share this group, so their order is a race. Give each its own group."

    sites = slot_sites(ledger, ledger.slot(group, number))
    if difference.aspect == "device type":
        sites = tuple(_with(site, f"on {records[site.rank].device}") for site in sites)
    elif difference.aspect == "FSDP2 unit" and len({r.unit for r in records.values()}) == 1:
        models = sorted({record.model for record in records.values()})
        sites = tuple(
            _with(site, f"of model {models.index(records[site.rank].model) + 1}") for site in sites
        )
    kind = _kind(difference, records)
    who = f"{ranks_text(acts)} disagree"
    if 0 < len(culprits) < len(acts):
        who = f"{ranks_do(culprits, 'disagrees')} with {ranks_text(acts.keys() - {*culprits})}"
    topic = _TOPICS.get(difference.aspect, f"the {records[odd].op}'s {difference.aspect}")
    if 0 < len(in_backward) < len(records):
        topic = _TOPICS["op"]
    where = f"{group_text(ledger.run.groups[group])}, collective #{number}"
    return Finding(
        kind,
        f"{who} on {topic}",
        culprits,
        (Section(where, sites), *earlier),
        notes=tuple(notes),
        advice=odd_ones_out(culprits) + advice,
    )


def _with(site: Site, remark: str) -> Site:
    return site._replace(action=f"{site.action} {remark}")
