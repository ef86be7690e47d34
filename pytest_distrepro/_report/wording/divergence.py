"""Words for replicas that differ."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from ..._analysis.assertions import NotReplicated
from ..._analysis.drift_causes import Cause
from ..._analysis.rules.replica_divergence import Doubt, ReplicaDivergence, ReplicasNotRead
from ..._model.findings import Kind
from ..._model.replicas import EARLY_STEPS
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
        "{wrapper} was told to ignore them, and nothing else reduces their gradients",
        "All-reduce their gradients before the step, or let {wrapper} manage them.",
    ),
    Cause.UNDECLARED: (
        "no wrapper has them, and nothing else reduces their gradients",
        "Put them in the module that is wrapped, make them replicated DTensors, or all-reduce"
        " their gradients before the step.",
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
    Cause.WRITTEN_AT_THE_END: (
        "something wrote to them after the last step, such as a checkpoint loaded on one rank",
        "Load on every rank, or broadcast them after. If one rank is to go on alone, give it a copy"
        " of the model, or call destroy_process_group first.",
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
        "Switch gradient sync and all-reduce back on for each step's last backward. FSDP1 never"
        " reduces across replicas if a hybrid strategy shards over one rank: use NO_SHARD there.",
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
    Cause.COPIES: (
        "the optimizer trains copies of them, and the copies differ",
        "Make master weights after the model is wrapped or broadcast, and give them the reduced"
        " gradients.",
    ),
    Cause.IN_BACKWARD: (
        "they are stepped within the backward pass, before their gradients are reduced",
        "Step after backward, or from a communication hook once the reduction is done.",
    ),
    Cause.UNSEEN: (
        "they were loaded or updated differently on some rank, at a point that has no digest",
        "Check that the wrapped model is the one that is called, and that every rank loads and"
        " updates alike. assert_replicated in the loop finds the step.",
    ),
}
_DOUBTS = {
    Doubt.NO_END: "Nothing shows how they end, and the program may still bring them together.",
    Doubt.EXCHANGED: "The program has brought them together before, so this may be meant.",
    Doubt.MAY_BE_EXCHANGED: "The program sends tensors of their size, so it may be averaging them.",
    Doubt.FROZEN: "They are not trained, so each rank may be meant to have its own.",
    Doubt.MAY_BE_SHARDS: "The model has collectives of its own, so these may be shards.",
    Doubt.UNDECLARED: "Nothing declares them to be replicas. They are taken for such because they"
    " began equal, and take part in no exchange.",
}
_CAUSES[Cause.NOT_REDUCED, "DTensor"] = _CAUSES[Cause.GRADIENTS, "DTensor"] = (
    "their gradients are labelled Replicate, yet differ",
    "Where a local tensor meets this rank's own data, say so:"
    " to_local(grad_placements=[Partial()]). Look also for an input that is wrongly Replicate.",
)


@words.register
def _divergence(found: ReplicaDivergence, run: Run) -> Words:
    wrapper = found.replica_set.declared_by
    cause, advice = _CAUSES.get((found.cause, wrapper)) or _CAUSES[found.cause]
    rates = _by_value({rank: snapshot.rates for rank, snapshot in found.snapshots.items()})
    when = "at the end" if found.step is None else f"after optimizer step {found.step}"
    notes = [f"The likely cause is that {cause.format(wrapper=wrapper, rates=rates)}."]
    if found.equal_after >= EARLY_STEPS and found.equal_after + 1 != found.step:
        notes.append(f"They were last seen to be equal after step {found.equal_after}.")
    if found.doubt:
        notes.append(_DOUBTS[found.doubt])
    notes.append(how_to_silence(found.kind))
    return Words(
        f"replicas differ {when}: {shortened(found.names)}",
        blaming(found, advice.format(wrapper=wrapper)),
        notes,
    )


@words.register
def _not_read(found: ReplicasNotRead, run: Run) -> Words:
    ranks = ranks_text(site.rank for site in found.sites)
    return Words(
        f"a model's replicas were not compared at the end on {ranks}",
        notes=[f"Its parameters could not be read: {found.problem}"],
    )


def how_to_silence(kind: Kind) -> str:
    """Return one line, which is short enough not to be wrapped."""
    return f'If it is meant: dist(checks={{"{kind}": False}}), or --ignore {kind}.'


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
    """Return each value with its ranks, as in '0.1 on ranks 0-1; 0.01 on rank 2'."""
    alike: dict[str, list[int]] = defaultdict(list)
    for rank, value in values.items():
        alike[value].append(rank)
    return shortened([f"{value} on {ranks_text(ranks)}" for value, ranks in alike.items()], "; ")
