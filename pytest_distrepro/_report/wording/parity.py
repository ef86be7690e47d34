"""Words for how N ranks' training compares with one rank's."""

from __future__ import annotations

import math

from ..._analysis.rules.parity import NotCompared, ParityMismatch, Pattern
from ..._model.parity import Adjustment, Comparison, Difference, Obstacle
from ..._model.run import Run
from ..._model.text import shortened, table
from .words import Words, words

_MOST_ROWS = 6
# The likely cause, and what to do about it.
_PATTERNS = {
    Pattern.NOT_FINITE: (
        "They are not finite on {ranks} ranks, and are on one.",
        "Look for a division by a rank's own count, which may be zero.",
    ),
    Pattern.UNTIED: (
        "Tied weights have come apart: on one rank, {name} and {untied} are one tensor.",
        "Tie them again after sharding or moving the model. Across pipeline stages, add up their"
        " gradients.",
    ),
    Pattern.NOT_TRAINED: (
        "On {ranks} ranks no optimizer gets a gradient for them.",
        "Build the optimizer after the model is sharded, and check that no collective cuts them"
        " out of the graph.",
    ),
    Pattern.ONLY_TRAINED_HERE: (
        "They have a gradient on {ranks} ranks, and none on one.",
        "Check that what is frozen stays frozen when the model is wrapped or sharded.",
    ),
    Pattern.OPTIMIZER: (
        "The gradients agree, so the cause is in the optimizer or its schedule.",
        "Check how often the schedule is stepped, any setting that depends on the number of ranks,"
        " and any norm that the optimizer takes of a shard.",
    ),
    Pattern.SUMMED: (
        "They are {ratio} times as long, in the same direction: a sum in place of a mean.",
        "Divide by the number of ranks once: in the loss, or after the reduction.",
    ),
    Pattern.DIVIDED: (
        "They are {ratio} times as long, in the same direction: an extra division by {factor}.",
        "DDP and FSDP average over ranks, and pipeline schedules over micro-batches. If the loss is"
        " a sum, or is divided by a global count, multiply it back.",
    ),
    Pattern.SCALED: (
        "They point the same way, and are about {ratio} times as long.",
        "Look for clipping or scaling by a norm or a count that each rank takes of its own share.",
    ),
    Pattern.SAME_SAMPLES: (
        "The data-parallel ranks repeat each other's samples, and leave out the rest of the batch.",
        "Give each rank its own samples, as a DistributedSampler does.",
    ),
    Pattern.BATCH_NORM: (
        "The model has batch norm, which on {ranks} ranks sees only one rank's samples at a time.",
        "Use SyncBatchNorm. If this is meant, put the norms in eval mode to compare the rest.",
    ),
    Pattern.BEFORE_A_LAYER: (
        "Only the parameters before {first_right} differ, so the backward pass goes wrong there.",
        "Look for a collective there that has no backward, or whose gradient is not reduced.",
    ),
    Pattern.BACKWARD: (
        "The losses agree, so the cause is in the backward pass or the reduction.",
        "Look for a gather that carries no gradient, and a gradient that is never reduced or is"
        " clipped before it is.",
    ),
    Pattern.OTHER_LOSS: (
        "The ranks' losses do not add up or average to the one rank's, so the cause may be there.",
        "Look for a mean, a count or another statistic that each rank takes of its own samples.",
    ),
    Pattern.LOSS_OR_BACKWARD: (
        "The losses differ by little, and in 16 bits that may be rounding or the fault itself.",
        "Look for a mean or a count that each rank takes of its own samples, and for a gradient"
        " that is not reduced. A run in float32 tells the two apart.",
    ),
}
_ADJUSTMENTS = {
    Adjustment.NO_DROPOUT: "Dropout was switched off in both runs.",
    Adjustment.FED_SAMPLES: "The one rank was fed the samples that the {ranks} ranks fetched.",
    Adjustment.FED_ARGUMENTS: "The one rank's model was called with the {ranks} ranks' inputs.",
    Adjustment.COPIED_START: "The starting weights differed, so the one rank was given those of"
    " the {ranks} ranks.",
    Adjustment.COPIED_STEPS: "Each step began from the same weights.",
    Adjustment.MEASURED_NOISE: "Tolerances were measured on noisy runs of the one rank.",
    Adjustment.ONLY_UPDATES: "The optimizer reduces gradients itself, so only its updates were"
    " compared.",
    Adjustment.BEFORE_CLIPPING: "These are the gradients before clipping, which hides the"
    " difference for as long as both are clipped.",
    Adjustment.SAME_SAMPLES: "All {ranks} ranks computed on the same samples.",
}
_OBSTACLES = {
    Obstacle.NO_STEP: (
        "the program takes no optimizer step",
        "Parity compares the steps of a torch.optim.Optimizer.",
    ),
    Obstacle.NO_VALUES: (
        "this world computes no values",
        "Run it on gloo, on GPUs, or on virtual GPUs that are not weightless.",
    ),
    Obstacle.ONLY_ONE_RANK: ("the world has only one rank", "Run it on 2 ranks or more."),
    Obstacle.SEVERAL_NODES: ("the ranks are on several nodes", "Run it on one node."),
    Obstacle.RERUN_FAILED: (
        "the program failed before its first step when it was run for the comparison",
        "Reruns have no dropout, no compilation and no loader workers.",
    ),
    Obstacle.ONE_RANK_FAILED: (
        "the program cannot train on one rank",
        "Take the number of ranks from the world, so that the program also runs alone.",
    ),
    Obstacle.NO_GRADIENTS: (
        "no optimizer step had a gradient or changed a weight, in either run",
        "",
    ),
    Obstacle.OTHER_WEIGHTS: (
        "the one rank could not be started from the same weights",
        "Draw each whole weight from the same seed on every rank, and then take the rank's shard.",
    ),
    Obstacle.OTHER_SAMPLES: (
        "the ranks computed on samples that the one rank did not have",
        "Fetch the samples with a DataLoader, or draw the global batch from the same seed on every"
        " rank and take the rank's share.",
    ),
    Obstacle.RANDOM_FORWARD: (
        "the forward pass draws other random numbers on one rank",
        "Switch that noise off, or draw it for the global batch and take the rank's share.",
    ),
}


@words.register
def _mismatch(found: ParityMismatch, run: Run) -> Words:
    comparison, (step, quantity, parameters) = run.parity, found.mismatch
    assert comparison is not None
    names = [parameter.name for parameter, _ in parameters]
    which = shortened(names)
    if len(names) == len(comparison.parameters) > 1:
        which = f"all {len(names)} parameters"
    cause, advice = _PATTERNS[found.pattern]
    notes = [
        cause.format(
            ranks=run.size,
            name=names[0],
            untied=parameters[0][0].untied_from,
            ratio=_ratio_text(found.typical.ratio),
            factor=round(1 / (found.typical.ratio or 1)),
            first_right=found.first_right,
        )
    ]
    if found.first_right and found.pattern is not Pattern.BEFORE_A_LAYER:
        notes.append(f"Only the parameters before {found.first_right} differ.")
    ours, theirs = comparison.rates
    if quantity == "update" and ours != theirs:
        notes.append(f"The learning rate is {ours} on {run.size} ranks, and {theirs} on one.")
    return Words(
        f"at step {step}, the {quantity}s on {run.size} ranks are not those on one: {which}",
        advice,
        [*notes, _adjustments_text(comparison, run.size)],
        details=[_table_of(found)],
    )


def _table_of(found: ParityMismatch) -> str:
    worst_first = sorted(found.mismatch.parameters, key=lambda pair: -pair[1].error)
    rows = [("parameter", "differs by", "allowed", "times as long", "cosine")]
    for parameter, difference in worst_first[:_MOST_ROWS]:
        rows.append((parameter.name, *_figures(difference)))
    lines = table(rows)
    if more := len(worst_first[_MOST_ROWS:]):
        lines.append(f"... and {more} more")
    return "\n".join(f"  {line}" for line in lines)


def _figures(difference: Difference) -> tuple[str, str, str, str]:
    if difference.is_not_finite:
        return "not finite", "", "", ""
    ratio = "from zero" if difference.is_from_nothing else _ratio_text(difference.ratio)
    error, tolerance = share_text(difference.error), share_text(difference.tolerance)
    return error, tolerance, ratio, f"{difference.cosine:.3f}"


def _ratio_text(ratio: float) -> str:
    text = f"{ratio:.3g}"
    return f"{text}.0" if text.isdigit() else text


def share_text(share: float) -> str:
    if share >= 0.1:
        return f"{share:.0%}"
    digits = 2 if share >= 0.001 else 1
    return f"{100 * share:.{digits}g}%"


def _adjustments_text(comparison: Comparison, ranks: int) -> str:
    return " ".join(_ADJUSTMENTS[each].format(ranks=ranks) for each in comparison.adjustments)


def _extent_text(comparison: Comparison) -> str:
    share = math.floor(1000 * comparison.compared / comparison.trained) / 10
    steps = "1 step" if comparison.steps == 1 else f"{comparison.steps} steps"
    return f"{share:g}% of {comparison.trained:,} trained elements, over {steps}"


def parity_summary(run: Run) -> str:
    """Return in a line or two what the comparison came to, whether or not it found anything."""
    comparison = run.parity
    assert comparison is not None
    if mismatch := comparison.first_mismatch():
        return f"{run.size} ranks do not train as one does, from step {mismatch.step}."
    if comparison.obstacle and not comparison.steps:
        return f"Not compared: {_OBSTACLES[comparison.obstacle][0]}."
    if not comparison.compared:
        return "Not compared: rounding alone changes the gradients too much."
    agreement = f"{run.size} ranks train as one does: compared {_extent_text(comparison)}."
    return f"{agreement} {_adjustments_text(comparison, run.size)}".strip()


@words.register
def _not_compared(found: NotCompared, run: Run) -> Words:
    comparison = run.parity
    assert comparison is not None
    reasons, advice = [], []
    if comparison.obstacle:
        reason, remedy = _OBSTACLES[comparison.obstacle]
        reasons.append(f"in step {comparison.steps + 1}, {reason}" if comparison.steps else reason)
        advice.append(remedy)
    if comparison.steps and found.repeats_samples:
        reasons.append(f"all {run.size} data-parallel ranks had the same samples")
        advice.append("Give each rank its own samples, as a DistributedSampler does.")
    if comparison.steps and comparison.unpaired:
        reasons.append(f"no counterpart was found for {shortened(comparison.unpaired)}")
    if comparison.steps and comparison.noisy and not reasons:
        reasons.append(f"rounding alone changes {shortened(comparison.noisy)} too much")
        advice.append("Compare in float32.")

    notes = [f"It ended with: {comparison.detail}"] if comparison.detail else []
    extent = "not"
    if comparison.steps and comparison.compared:
        extent = "only partly"
        notes.append(f"What was compared agrees: {_extent_text(comparison)}.")
        notes.append(_adjustments_text(comparison, run.size))
    headline = f"parity with one rank was {extent} checked: {'; '.join(reasons)}"
    return Words(headline, " ".join(advice), notes)
