"""Words for replicas that differ."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from ..._analysis.assertions import NotReplicated
from ..._analysis.rules.replica_divergence import Cause, ReplicaDivergence
from ..._model.run import Run
from ..._model.text import ranks_text, shortened
from ..phrases import ranks_do
from .words import Words, blaming, words

_MOST_NOTES = 3
# The likely cause, and what to do about it. Some depend on what declared the replicas.
_CAUSES: dict[Cause | tuple[Cause, str], tuple[str, str]] = {
    (Cause.ADDED, "DDP"): (
        "they were added after DDP wrapped the model, so it does not reduce their gradients",
        "Add them before wrapping, or wrap the model again.",
    ),
    (Cause.ADDED, "FSDP"): (
        "they were added after the model was sharded, so FSDP does not reduce their gradients",
        "Add them before sharding the model.",
    ),
    Cause.IGNORED: (
        "FSDP was told to ignore them, and nothing else reduces their gradients",
        "All-reduce their gradients before the step, or let FSDP manage them.",
    ),
    (Cause.STARTED_APART, "DDP"): (
        "they differed before the first step, and DDP copies them only as it wraps the model",
        "Load or initialise them before wrapping, or alike on every rank.",
    ),
    Cause.STARTED_APART: (
        "they differed before the first step, and {wrapper} does not copy them between replicas",
        "Seed every rank alike while the model is built, or load the same weights on each.",
    ),
    Cause.STEP_SKIPPED: (
        "the ranks have taken different numbers of steps",
        "Agree before skipping a step: all-reduce the flag that decides it.",
    ),
    Cause.LEARNING_RATE: (
        "the learning rates differ ({rates})",
        "Step the scheduler on every rank, and all-reduce any metric that it is given.",
    ),
    Cause.SETTINGS: (
        "the optimizers' settings, such as weight decay or momentum, differ",
        "Give every rank the same settings, also when resuming.",
    ),
    Cause.WRITTEN: (
        "something other than the optimizer wrote to them, and not alike on every rank",
        "Load, reset or update them with the same values on every rank, or broadcast them after.",
    ),
    Cause.UNFROZEN: (
        "they were frozen when DDP wrapped the model, so it does not reduce their gradients",
        "Wrap the model again after changing which parameters are trained.",
    ),
    (Cause.NOT_REDUCED, "DDP"): (
        "DDP reduced no gradient for this step",
        "Call the DDP model itself, not its `.module`, and run each step's last forward and"
        " backward outside no_sync().",
    ),
    (Cause.NOT_REDUCED, "FSDP"): (
        "FSDP reduced no gradient across the replicas for this step",
        "Switch gradient sync and all-reduce back on for each step's last backward.",
    ),
    Cause.GRADIENTS: (
        "their gradients differ, although some were reduced",
        "Look for what changes them after the reduction, such as clipping or scaling by a local"
        " value, a comm hook, or a backward pass that is not synced.",
    ),
    Cause.STATE: (
        "the optimizers' state differs, or the update is random: gradients and settings agree",
        "Load the optimizer's state on every rank, and seed any noise in the update alike.",
    ),
}
_CAUSES[Cause.NOT_REDUCED, "DTensor"] = _CAUSES[Cause.GRADIENTS, "DTensor"] = (
    "their gradients are labelled Replicate, yet differ",
    "Where a local tensor meets this rank's own data, say so:"
    " to_local(grad_placements=[Partial()]). Look also for an input that is wrongly Replicate.",
)


@words.register
def _divergence(found: ReplicaDivergence, run: Run) -> Words:
    wrapper = found.roster.declared_by
    cause, advice = _CAUSES.get((found.cause, wrapper)) or _CAUSES[found.cause]
    rates = _by_value({rank: snapshot.rates for rank, snapshot in found.snapshots.items()})
    return Words(
        f"replicas differ after optimizer step {found.step}: {shortened(found.names)}",
        blaming(found, advice),
        [f"The likely cause is that {cause.format(wrapper=wrapper, rates=rates)}."],
    )


@words.register
def _not_replicated(found: NotReplicated, run: Run) -> Words:
    if not found.differing:
        return Words(
            "assert_replicated had nothing to compare",
            "It needs a tensor that two members both hold. Of a sharded DTensor, each has its own"
            " part: pass its full_tensor().",
        )
    notes = []
    for name, forms in list(found.differing.items())[:_MOST_NOTES]:
        if len(set(forms.values())) > 1:
            described = {rank: form or "missing" for rank, form in forms.items()}
            notes.append(f"{name} is {_by_value(described)}.")
    who = "the ranks differ"
    if found.culprits:
        who = f"{ranks_do(found.culprits, 'differs')} from the rest"
    return Words(f"{who} in {shortened(list(found.differing))}", notes=notes)


def _by_value(values: Mapping[int, str]) -> str:
    """'0.1 on ranks 0-1; 0.01 on rank 2'."""
    alike: dict[str, list[int]] = defaultdict(list)
    for rank, value in values.items():
        alike[value].append(rank)
    return shortened([f"{value} on {ranks_text(ranks)}" for value, ranks in alike.items()], "; ")
