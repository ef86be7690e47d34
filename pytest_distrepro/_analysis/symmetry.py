"""The two assertions on a trace: the same on all ranks, and balanced per FSDP2 unit."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import zip_longest

from .._model.findings import Finding, Kind, Section, Site
from .._model.records import Collective
from .._model.text import ranks_do, record_text, shortened, table, unit_text
from .blame import minority, odd_ones_out
from .mismatch import shared_size

_MOST_UNITS = 16


def sequence_difference(sequences: Sequence[Sequence[Collective]]) -> Finding | None:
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
        culprits = minority(acts)
        who = ranks_do(culprits, "differs") + " from the rest" if culprits else "the ranks differ"
        sites = tuple(
            Site(rank, record_text(record), record.stack)
            if record
            else Site(rank, f"nothing: its trace ends after #{number - 1}")
            for rank, record in enumerate(row)
        )
        return Finding(
            Kind.COLLECTIVE_MISMATCH,
            f"{who} at #{number} of the trace",
            culprits,
            (Section(f"the first difference, after {number - 1} alike", sites),),
            advice=odd_ones_out(culprits) + "Make the same calls on every rank, in the same order.",
        )
    return None


def imbalance(records: Sequence[Collective], allow_frozen: bool) -> Finding | None:
    if all(record.unit is None for record in records):
        return Finding(
            Kind.UNIT_IMBALANCE,
            "the trace has no FSDP2 collectives, so there is no balance to check",
            advice="Apply fully_shard over 2 or more ranks, and run the model within the trace.",
        )
    counts: dict[tuple[int, str], Counter[str]] = {}
    owed: dict[tuple[int, str, int], Collective] = {}
    passes: Counter[tuple[int, str]] = Counter()
    scattered = set()
    for record in records:
        if record.unit is None:
            continue
        tally = counts.setdefault((record.model, record.unit), Counter())
        if record.phase == "backward":
            tally[record.op] += 1
            passes[record.model, record.unit] += record.opens_pass
            key = record.model, record.unit, passes[record.model, record.unit]
            if record.op == "reduce_scatter":
                scattered.add(key)
            elif record.gradients in ("synced", "frozen"):
                owed.setdefault(key, record)
    reasons: dict[tuple[int, str], str] = {}
    for key in (key for key in owed if key not in scattered):
        if reasons.get(key[:2]) != "no gradient":
            reasons[key[:2]] = "frozen" if owed[key].gradients == "frozen" else "no gradient"
    faulty = {unit: why for unit, why in reasons.items() if why != "frozen" or not allow_frozen}
    if not faulty:
        return None

    models = sorted({model for model, _ in counts})

    def name(unit: tuple[int, str]) -> str:
        model = f"model {models.index(unit[0]) + 1}: " if len(models) > 1 else ""
        return model + unit_text(unit[1])

    shown = [unit for unit in counts if len(counts) <= _MOST_UNITS or unit in reasons]
    rows = [("unit, in backward", "all-gathers", "reduce-scatters", "")]
    for unit in shown[:_MOST_UNITS]:
        why = reasons.get(unit, "") + (", allowed" if unit in reasons.keys() - faulty else "")
        tally = counts[unit]
        rows.append((name(unit), str(tally["all_gather"]), str(tally["reduce_scatter"]), why))
    lines = table(rows)
    if hidden := len(counts) - len(rows) + 1:
        lines.append(f"... and {hidden} more units")
    advice = []
    if "no gradient" in faulty.values():
        advice.append("A unit with no gradient has trainable parameters that the loss did not use.")
    if "frozen" in faulty.values():
        advice.append(
            "A frozen unit has nothing to reduce-scatter, which is no hang while all ranks agree."
            " Keep it gathered with reshard_after_forward=False, or pass allow_frozen=True."
        )
    units = shortened([f"{name(unit)} ({why})" for unit, why in faulty.items()], "; ")
    return Finding(
        Kind.UNIT_IMBALANCE,
        f"all-gathered in backward with no reduce-scatter: {units}",
        details=(textwrap.indent("\n".join(lines), "  "),),
        advice=" ".join(advice),
    )
