"""Checks what tests assert: one trace or value on all ranks, and balanced FSDP units."""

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

ModelUnit = tuple[int, str]  # A model's number, and the unit's name in it.


@dataclass(frozen=True, kw_only=True)
class TracesDiffer(Finding):
    """The ranks' traces are alike up to a call, and differ in that one."""

    number: int


def sequence_difference(sequences: Sequence[Sequence[Collective]]) -> TracesDiffer | None:
    """Return the first place where the ranks' sequences differ.

    Groups, peers and roots are left out. On a mesh they differ by design, and whether they pair up
    is checked anyway.
    """
    for number, row in enumerate(zip_longest(*sequences), 1):
        acts = dict(enumerate(map(_comparable, row)))
        if len(set(acts.values())) == 1:
            continue
        sites = []
        for rank, record in enumerate(row):
            if record:
                sites.append(Site(rank, record, record.stack))
            else:
                sites.append(Site(rank, State.TRACE_ENDED, number=number - 1))
        return TracesDiffer(
            kind=Kind.COLLECTIVE_MISMATCH,
            culprits=minority(acts),
            sections=(Section(tuple(sites), number=number, topic=Topic.FIRST_DIFFERENCE),),
            number=number,
        )
    return None


def _comparable(record: Collective | None) -> Hashable:
    if record is None:
        return None
    return record.op, shared_size(record), record.dtype, record.reduce_op, record.unit


@dataclass(frozen=True, kw_only=True)
class NotReplicated(Finding):
    """Values that a test declared to be the same on all ranks are not."""

    kind: Kind = Kind.REPLICA_DIVERGENCE
    fatal: bool = True
    # By name and rank, each value's form, or None where the rank has no such value. Empty if no
    # two ranks held the same thing, so that nothing was checked.
    differing: dict[str, dict[int, str | None]]


def value_difference(asserted: Mapping[int, Asserted]) -> NotReplicated | None:
    """Return the values that differ between ranks.

    A DTensor is compared only among the ranks that hold the same shard. If that leaves nothing to
    compare, the assertion fails too.
    """
    by_name: dict[str, dict[int, Value]] = defaultdict(dict)
    for rank in sorted(asserted):
        for value in asserted[rank].values:
            by_name[value.name][rank] = value

    differing: dict[str, dict[int, str | None]] = {}
    culprits: set[int] = set()
    has_compared = len(asserted) == 1  # A world of one has to pass, for `--dist-ranks=1`.
    for name, held in by_name.items():
        forms: dict[int, str | None] = dict.fromkeys(sorted(asserted))
        digests_by_shard: dict[tuple[int, ...], dict[int, Hashable]] = defaultdict(dict)
        for rank, value in held.items():
            forms[rank] = value.form
            digests_by_shard[value.part][rank] = value.digest
        has_compared |= len(digests_by_shard) < len(held)

        # Digests can be compared only once the shapes and types agree.
        comparisons: list[Mapping[int, Hashable]] = [forms]
        if len(set(forms.values())) == 1:
            comparisons = [*digests_by_shard.values()]
        for acts in comparisons:
            if len(set(acts.values())) > 1:
                differing[name] = forms
                culprits.update(minority(acts))

    if has_compared and not differing:
        return None
    return NotReplicated(culprits=tuple(sorted(culprits)), differing=differing)


@dataclass
class Balance:
    """What one rank sent for one unit."""

    # These count the calls by op. All that is not backward counts as forward.
    forward: Counter[str] = field(default_factory=Counter)
    backward: Counter[str] = field(default_factory=Counter)
    gathered: set[int | None] = field(default_factory=set)  # The sizes of its messages.
    scattered: set[int | None] = field(default_factory=set)
    # Why a backward pass gathered the unit and did not scatter it, if one did.
    lack: Literal["frozen", "no gradient"] | None = None
    fsdp1: bool = False


def balances(records: Sequence[Collective]) -> dict[ModelUnit, Balance]:
    """Count what one rank sent for each FSDP unit.

    A backward pass that gathers a unit owes it a reduce-scatter, unless gradients are not synced in
    that pass.
    """
    units: dict[ModelUnit, Balance] = {}
    passes: Counter[ModelUnit] = Counter()
    owed: dict[tuple[ModelUnit, int], Collective] = {}  # By unit and backward pass.
    scattered = set()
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
            scattered.add((unit, passes[unit]))
        elif record.gradients in ("synced", "frozen"):
            owed.setdefault((unit, passes[unit]), record)
    for (unit, number), record in owed.items():
        if (unit, number) in scattered:
            continue
        # A missing gradient is the worse fault, so no other pass may hide it.
        if record.gradients != "frozen":
            units[unit].lack = "no gradient"
        elif units[unit].lack is None:
            units[unit].lack = "frozen"
    return units


@dataclass(frozen=True, kw_only=True)
class Imbalance(Finding):
    """Backward passes gathered FSDP units, and never scattered their gradients."""

    kind: Kind = Kind.UNIT_IMBALANCE
    units: dict[ModelUnit, Balance]  # Empty if the trace has no FSDP collectives.
    faulty: tuple[ModelUnit, ...]


def imbalance(records: Sequence[Collective], allow_frozen: bool) -> Imbalance | None:
    """Return the units that lack a reduce-scatter. A trace with no units is a finding too."""
    units = balances(records)
    allowed = (None, "frozen") if allow_frozen else (None,)
    faulty = tuple(unit for unit, balance in units.items() if balance.lack not in allowed)
    if units and not faulty:
        return None
    return Imbalance(units=units, faulty=faulty)
