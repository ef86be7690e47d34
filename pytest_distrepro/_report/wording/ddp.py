"""Words for a DDP model that waits for gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ..._analysis.rules.unused_parameter import UnusedParameter
from ..._model.frames import own_frames
from ..._model.run import DDPSetup, RankLog, Run
from ..._model.text import place_text, ranks_text, shortened
from ..phrases import ranks_do, sentence
from .words import Words, words

_MOST_NOTES = 5


@words.register
def _unused_parameter(unused: UnusedParameter, run: Run) -> Words:
    logs = [run.ranks[rank] for rank in unused.lacking]
    return Words(
        f"DDP waits for gradients that {ranks_do(unused.lacking, 'never computes')}",
        unused_advice(logs),
        unused_notes(logs),
    )


def unused_advice(logs: Sequence[RankLog]) -> str:
    """Return what to do about parameters that got no gradient.

    The usual advice is `find_unused_parameters=True`. It is left out if that is set already, or if
    the ranks changed which parameters are trained after DDP had wrapped the model.
    """
    setups = [log.ddp for log in logs if log.ddp]
    if any(setup.unreduced for setup in setups):
        return (
            "Wrap the model again after changing which parameters are trained, on every rank."
            " Letting DDP skip the unused ones would only hide this, as the replicas drift apart."
        )
    if any(setup.dropped for setup in setups):
        return "Freeze them before wrapping the model, or wrap it again on every rank."
    if any(setup.finds_unused for setup in setups):
        return "Use them in the loss on every rank."
    return "Use them in the loss on every rank, or pass find_unused_parameters=True to DDP."


def unused_notes(logs: Sequence[RankLog]) -> list[str]:
    """Return which gradients each rank lacks, and what it changed after wrapping the model."""
    alike: dict[tuple[tuple[str, ...], DDPSetup | None], list[int]] = defaultdict(list)
    for log in logs:
        if log.unused_parameters:
            alike[log.unused_parameters, log.ddp].append(log.rank)
    notes = []
    for (names, setup), ranks in list(alike.items())[:_MOST_NOTES]:
        notes.append(sentence(f"{ranks_text(ranks)} gave DDP no gradient for {shortened(names)}"))
        if setup and (setup.dropped or setup.unreduced):
            notes.append(_changes(setup, ranks))
    return notes


def _changes(setup: DDPSetup, ranks: list[int]) -> str:
    changes = []
    if setup.dropped:
        changes.append(f"stopped training {shortened(setup.dropped)}")
    if setup.unreduced:
        changes.append(f"began training {shortened(setup.unreduced)}, which DDP does not reduce")
    where = ""
    if setup.stack:
        where = f" at {place_text(own_frames(setup.stack)[-1])}"
    return f"After DDP wrapped the model{where}, {ranks_text(ranks)} {' and '.join(changes)}."
