"""What a test can assert: the same trace or values on all ranks, and balanced FSDP units."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Literal

from .._model.channel import Asserted
from .._model.findings import Finding, Kind, Section, Site, State, Topic
from .._model.records import Collective
from .._model.replicas import Value
from .blame import minority
from .rules.collective_mismatch import shared_size

Unit = tuple[int, str]  # A model's number, and the unit's name in it.


@dataclass(frozen=True, kw_only=True)
class TracesDiffer(Finding):
    number: int


def sequence_difference(sequences: Sequence[Sequence[Collective]]) -> TracesDiffer | None:
    """The first place where the ranks' sequences differ.

    Groups, peers and roots are left out: on a mesh they differ by design, and whether they pair up
    is checked anyway.
    """

    def act(record: Collective | None) -> Hashable:
        if record is None:
            return None
        return record.op, shared_size(record), record.dtype, record.reduce_op, record.unit

    for number, row in enumerate(zip_longest(*sequences), 1):
        acts = dict(enumerate(map(act, row)))
        if len(set(acts.values())) == 1:
            continue
        sites = tuple(
            Site(rank, record, record.stack)
            if record
            else Site(rank, State.TRACE_ENDED, number=number - 1)
            for rank, record in enumerate(row)
        )
        return TracesDiffer(
            kind=Kind.COLLECTIVE_MISMATCH,
            culprits=minority(acts),
            sections=(Section(sites, number=number, topic=Topic.FIRST_DIFFERENCE),),
            number=number,
        )
    return None


@dataclass(frozen=True, kw_only=True)
class NotReplicated(Finding):
    kind: Kind = Kind.REPLICA_DIVERGENCE
    fatal: bool = True
    # By name and rank, each value's form, or None where the rank has no such value. Empty if no
    # two ranks held the same thing, so that nothing was checked.
    differing: dict[str, dict[int, str | None]]


def value_difference(asserted: Mapping[int, Asserted]) -> NotReplicated | None:
    """Of DTensors, only the ranks that hold the same shard are compared."""
    by_name: dict[str, dict[int, Value]] = defaultdict(dict)
    for rank in sorted(asserted):
        for value in asserted[rank].values:
            by_name[value.name][rank] = value
    differing: dict[str, dict[int, str | None]] = {}
    culprits: set[int] = set()
    checked = len(asserted) == 1  # A world of one has to pass, for `--dist-ranks=1`.
    for name, held in by_name.items():
        forms = {rank: held[rank].form if rank in held else None for rank in sorted(asserted)}
        shards: dict[tuple[int, ...], dict[int, Hashable]] = defaultdict(dict)
        for rank, value in held.items():
            shards[value.part][rank] = value.digest
        checked |= len(shards) < len(held)
        comparisons: list[Mapping[int, Hashable]] = [forms]
        if len(set(forms.values())) == 1:
            comparisons = [*shards.values()]
        for acts in comparisons:
            if len(set(acts.values())) > 1:
                differing[name] = forms
                culprits.update(minority(acts))
    if checked and not differing:
        return None
    return NotReplicated(culprits=tuple(sorted(culprits)), differing=differing)


@dataclass
class Balance:
    """What one rank sent for one unit."""

    forward: Counter[str] = field(default_factory=Counter)  # By op: all that is not backward.
    backward: Counter[str] = field(default_factory=Counter)
    gathered: set[int | None] = field(default_factory=set)  # Sizes.
    scattered: set[int | None] = field(default_factory=set)
    # Why a backward pass gathered the unit and did not scatter it, if one did.
    lack: Literal["frozen", "no gradient"] | None = None
    fsdp1: bool = False


def balances(records: Sequence[Collective]) -> dict[Unit, Balance]:
    units: dict[Unit, Balance] = {}
    passes: Counter[Unit] = Counter()
    owed: dict[tuple[Unit, int], Collective] = {}  # By unit and backward pass.
    paid = set()
    for record in records:
        if record.unit is None:
            continue
        unit = record.model, record.unit
        if unit not in units:
            units[unit] = Balance(fsdp1=record.fsdp1)
        balance = units[unit]
        if record.op == "all_gather":
            balance.gathered.add(record.numel_out)
        elif record.op == "reduce_scatter":
            balance.scattered.add(record.numel_in)
        if record.phase != "backward":
            balance.forward[record.op] += 1
            continue
        balance.backward[record.op] += 1
        passes[unit] += record.opens_pass
        if record.op == "reduce_scatter":
            paid.add((unit, passes[unit]))
        elif record.gradients in ("synced", "frozen"):
            owed.setdefault((unit, passes[unit]), record)
    for (unit, number), record in owed.items():
        if (unit, number) not in paid and units[unit].lack != "no gradient":
            units[unit].lack = "frozen" if record.gradients == "frozen" else "no gradient"
    return units


@dataclass(frozen=True, kw_only=True)
class Imbalance(Finding):
    kind: Kind = Kind.UNIT_IMBALANCE
    units: dict[Unit, Balance]  # Empty if the trace has no FSDP collectives.
    faulty: tuple[Unit, ...]


def imbalance(records: Sequence[Collective], allow_frozen: bool) -> Imbalance | None:
    units = balances(records)
    allowed = (None, "frozen") if allow_frozen else (None,)
    faulty = tuple(unit for unit, balance in units.items() if balance.lack not in allowed)
    if units and not faulty:
        return None
    return Imbalance(units=units, faulty=faulty)
