"""Words for a trace's assertions."""

from __future__ import annotations

import textwrap

from ..._analysis.assertions import Imbalance, ModelUnit, TracesDiffer
from ..._model.run import Run
from ..._model.text import shortened, table
from ..phrases import ranks_do, unit_text
from .words import SAME_CALLS, Words, blaming, words

_MOST_UNITS = 16
_ADVICE = {
    "no gradient": "A unit with no gradient has trainable parameters that the loss did not use.",
    "frozen": "A frozen unit has nothing to reduce-scatter, which is no hang while all ranks agree."
    " Keep it gathered with {keep}, or pass allow_frozen=True.",
}


@words.register
def _traces_differ(differ: TracesDiffer, run: Run) -> Words:
    who = "the ranks differ"
    if differ.culprits:
        who = f"{ranks_do(differ.culprits, 'differs')} from the rest"
    return Words(f"{who} at #{differ.number} of the trace", blaming(differ, SAME_CALLS))


@words.register
def _imbalance(imbalance: Imbalance, run: Run) -> Words:
    units, faulty = imbalance.units, imbalance.faulty
    if not units:
        return Words(
            "the trace has no FSDP2 collectives, nor any of FSDP1, so there is no balance to check",
            "Shard the model over 2 or more ranks, and run it within the trace.",
        )
    names = _names(imbalance)
    listed = shortened([f"{names[unit]} ({units[unit].lack})" for unit in faulty], "; ")

    keep = "reshard_after_forward=False"
    if all(units[unit].fsdp1 for unit in faulty):
        keep = "ShardingStrategy.SHARD_GRAD_OP"
    reasons = {units[unit].lack for unit in faulty}
    advice = []
    for reason, text in _ADVICE.items():
        if reason in reasons:
            advice.append(text.format(keep=keep))
    return Words(
        f"all-gathered in backward with no reduce-scatter: {listed}",
        " ".join(advice),
        details=[_table_of_units(imbalance, names)],
    )


def _names(imbalance: Imbalance) -> dict[ModelUnit, str]:
    """Return each unit's name, with its model's number if there are several models."""
    models = sorted({model for model, _ in imbalance.units})
    names = {}
    for model, name in imbalance.units:
        text = unit_text(name)
        if len(models) > 1:
            text = f"model {models.index(model) + 1}: {text}"
        names[model, name] = text
    return names


def _table_of_units(imbalance: Imbalance, names: dict[ModelUnit, str]) -> str:
    units = imbalance.units
    shown = list(units)
    if len(shown) > _MOST_UNITS:
        shown = [unit for unit in units if units[unit].lack][:_MOST_UNITS]

    rows = [("unit, in backward", "all-gathers", "reduce-scatters", "")]
    for unit in shown:
        counts = units[unit].backward
        why = str(units[unit].lack or "")
        if why and unit not in imbalance.faulty:
            why += ", allowed"
        rows.append((names[unit], str(counts["all_gather"]), str(counts["reduce_scatter"]), why))
    lines = table(rows)
    if hidden := len(units) - len(shown):
        lines.append(f"... and {hidden} more units")
    return textwrap.indent("\n".join(lines), "  ")
