"""Words for what passed here, and may not elsewhere."""

from __future__ import annotations

from ..._analysis.prediction.replay import Odds, predicted_backend
from ..._analysis.rules.nccl_hazard import Hazard, Risk
from ..._analysis.rules.not_checked import NotChecked, Unpaired, ValuesNotCompared
from ..._analysis.rules.unwaited_work import UnwaitedWork
from ..._model import backends
from ..._model.frames import own_frames
from ..._model.records import Collective
from ..._model.run import Run
from ..._model.text import place_text, ranks_text
from ..phrases import ranks_do
from .words import FIRST_BATCH, SAME_FORM, SPLIT_BY_ALL, Words, words


@words.register
def _unwaited_work(work: UnwaitedWork, run: Run) -> Words:
    ranks = [site.rank for site in work.sites]
    if work.was_written:
        return Words(
            f"{ranks_do(ranks, 'changes')} the tensor of an asynchronous operation before its wait",
            "Call wait() on the handle first: until then, the backend reads and writes the tensor.",
        )
    notes = []
    if not work.certain:
        notes.append("A later call or sync waits for it, but its tensors may be used before that.")
    return Words(
        f"{ranks_do(ranks, 'never waits')} for an asynchronous operation",
        "Keep the handle and wait() on it: until then, its tensors are not safe to use.",
        notes,
    )


@words.register
def _values_not_compared(found: ValuesNotCompared, run: Run) -> Words:
    return Words(
        f"assert_replicated at {place_text(own_frames(found.stack)[-1])} was skipped",
        "To compare values, run the test without weightless, on a smaller model.",
    )


@words.register
def _not_checked(found: NotChecked, run: Run) -> Words:
    if not found.parents:
        return Words(
            "nothing was checked: the ranks never joined one process group",
            "Each ran alone. Call init_process_group with torchrun's RANK and WORLD_SIZE, or tell"
            " the framework to train on several processes. If it stopped for want of GPUs, use"
            " virtual ones.",
        )
    what = "nothing was checked" if found.certain else "not every call was checked"
    return Words(
        f"{what}: {ranks_text(found.parents)} started processes with groups of their own",
        "Only the ranks are recorded. For code that starts its own, as mp.spawn and torch's"
        " MultiProcessTestCase do, drop the dist marker and put `distrepro watch --` before the"
        " command.",
    )


@words.register
def _unpaired(found: Unpaired, run: Run) -> Words:
    ranks = ranks_do((site.rank for site in found.sites), "uses")
    return Words(
        f"not every call was checked: {ranks} a group that is not part of this world",
        "Its members cannot be told, so its calls are not compared. To have them checked, make it"
        " with new_group.",
    )


_RISKS = {
    Risk.CROSSED_GROUPS: (
        "ranks start collectives on several groups in different orders",
        "Start them in the same order on every rank.",
    ),
    Risk.CROSSED_TRANSFERS: (
        "each of these transfers is queued before the one its peer needs",
        "NCCL runs unbatched transfers, and batches, one after another. Put them in one"
        " batch_isend_irecv.",
    ),
    Risk.TRANSFER_CROSSES_COLLECTIVE: (
        "ranks start a transfer and a collective in different orders",
        "Start them in the same order on every rank, or give the transfers a group of their own.",
    ),
    Risk.HALF_BATCHED: (
        "only one side of this transfer is in a batch_isend_irecv",
        "Put both sides in a batch, or neither.",
    ),
    Risk.PARTIAL_FIRST_BATCH: (
        "a group starts with {first} without {absent}",
        FIRST_BATCH,
    ),
    Risk.FIRST_BARRIER: (
        "a group made without device_id starts with a barrier",
        "That barrier had to guess its GPU, and set up NCCL on one that is not the rank's current"
        " device. Call torch.cuda.set_device first, or pass device_id to init_process_group.",
    ),
    Risk.LIST_MEETS_TENSOR: (
        "some ranks give this collective a list, and others one tensor",
        SAME_FORM,
    ),
    Risk.PARTIAL_SPLIT: ("a group is made without NCCL's split by {absent}", SPLIT_BY_ALL),
}
_ODDS = {
    Odds.CERTAIN: "a jam on NCCL is certain",
    Odds.CERTAIN_IF_LAZY: "without device_id, a jam on NCCL is certain",
    Odds.POSSIBLE_IF_EAGER: "a jam on NCCL is possible, and comes with device_id",
    Odds.POSSIBLE: "a jam on NCCL is possible",
}


@words.register
def _hazard(hazard: Hazard, run: Run) -> Words:
    notes = [_which_backend(run)]
    if hazard.certain:
        notes.append('If this code will only ever run on gloo, say so with backend="gloo".')
    if hazard.risk is Risk.MATCHED_BY_TAG:
        sender, receiver = (site.rank for site in hazard.sites)
        return Words(
            f"only tags keep rank {sender}'s messages to rank {receiver} apart, and NCCL ignores"
            " tags: a mix-up there is certain",
            "Post the receives in the order of the sends.",
            notes,
        )
    what, advice = _RISKS[hazard.risk]
    batched = any(isinstance(site.act, Collective) and site.act.batched for site in hazard.sites)
    first = "a batch_isend_irecv" if batched else "a transfer"
    what = what.format(absent=ranks_text(hazard.absent), first=first)
    return Words(f"{what}: {_ODDS[hazard.odds]}", advice, notes)


def _which_backend(run: Run) -> str:
    backend = predicted_backend(run)
    name = "ProcessGroupNCCL" if backend is backends.NCCL else backend.name
    version = run.environment.get("torch", "").partition("+")[0]
    torch = f"torch {version}" if version else "torch"
    return f"The prediction is for the {name} backend of {torch}."
