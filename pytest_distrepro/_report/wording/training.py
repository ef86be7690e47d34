"""Words for training that goes nowhere."""

from __future__ import annotations

from ..._analysis.rules.no_training import NoTraining, Reason
from ..._analysis.rules.not_finite import NotFinite
from ..._model.run import Run
from ..._model.text import ranks_text
from .divergence import how_to_silence
from .words import Words, words

_IF_ZEROED = "If zero_grad comes between backward and the step, move it after the step."
# The likely cause, and what to do about it.
_REASONS = {
    Reason.OTHER_TENSORS: (
        "the optimizer holds other tensors than the model computes with",
        "Build the optimizer after the model is sharded, moved or replaced.",
    ),
    Reason.NOT_COPIED_BACK: (
        "the optimizer trains copies of the parameters, which never reach the model",
        "Copy the master weights into the model after each step.",
    ),
    Reason.NO_GRADIENTS: (
        "the optimizer's parameters have no gradients when it steps",
        "Switch gradient sync back on for each step's last backward, and build the optimizer after"
        f" the model is sharded. {_IF_ZEROED}",
    ),
    Reason.NO_EFFECT: (
        "the gradients are zero, or the updates are too small for the parameters' dtype",
        f"Check the loss and the learning rate. {_IF_ZEROED}",
    ),
}


@words.register
def _no_training(found: NoTraining, run: Run) -> Words:
    cause, advice = _REASONS[found.reason]
    steps = "1 optimizer step" if found.steps == 1 else f"{found.steps} optimizer steps"
    notes = [f"The likely cause is that {cause}."]
    shown = max((site.number or 0 for site in found.sites), default=0)
    if 0 < shown < found.steps:
        notes.insert(0, f"Not every step is recorded. Step {shown} is the last that was.")
    return Words(
        f"the model is not being trained: {steps} changed none of its parameters",
        advice,
        [*notes, how_to_silence(found.kind)],
    )


@words.register
def _not_finite(found: NotFinite, run: Run) -> Words:
    ranks = ranks_text(found.ranks)
    when = f"at optimizer step {found.latest_step}"
    if found.earliest_step < found.latest_step:
        when = f"between optimizer steps {found.earliest_step} and {found.latest_step}"
    if found.in_gradients:
        note = (
            f"It began in the gradients of {ranks}, before any reduction, and reached {found.name}."
        )
        advice = "Look at the batch and the loss there in that step."
    else:
        note = f"It showed first in {found.name}."
        advice = "Look at the batch, the loss and the learning rate, and at what writes to it."
    return Words(
        f"values stopped being finite on {ranks} {when}",
        advice,
        [note, how_to_silence(found.kind)],
    )
