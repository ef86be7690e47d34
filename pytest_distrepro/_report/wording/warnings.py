"""Words for what passed here, and may not elsewhere."""

from __future__ import annotations

from ..._analysis.rules.nccl_hazard import Hazard, Risk
from ..._analysis.rules.unwaited_work import UnwaitedWork
from ..._model.run import Run
from ..._model.text import ranks_text
from ..phrases import ranks_do
from .words import Words, words


@words.register
def _unwaited_work(work: UnwaitedWork, run: Run) -> Words:
    ranks = (site.rank for site in work.sites)
    return Words(
        f"{ranks_do(ranks, 'never waits')} for an asynchronous operation",
        "Keep the handle and wait() on it: until then, its tensors are not safe to use.",
    )


@words.register
def _hazard(hazard: Hazard, run: Run) -> Words:
    ranks = [site.rank for site in hazard.sites]
    match hazard.risk:
        case Risk.CROSSED_GROUPS:
            what = "ranks start collectives on several groups in different orders"
            advice = "Start them in the same order on every rank."
        case Risk.FIRST_BARRIER:
            what = "a group made without device_id starts with a barrier"
            advice = "On GPUs, pass device_id to init_process_group, or device_ids to the barrier."
        case Risk.CROSSED_TRANSFERS:
            what = "each of these transfers is queued before the one its peer needs"
            advice = (
                "NCCL runs unbatched transfers one after another. Put them in one"
                " batch_isend_irecv."
            )
        case Risk.PARTIAL_FIRST_BATCH:
            missing = set(run.groups[hazard.sections[0].group or ""].ranks).difference(ranks)
            what = f"a group starts with a batch_isend_irecv without {ranks_text(missing)}"
            advice = (
                "All of a group's ranks must be in its first op. Run a collective on it beforehand."
            )
        case Risk.MATCHED_BY_TAG:
            sender, receiver = ranks
            return Words(
                f"only tags keep rank {sender}'s messages to rank {receiver} apart, and NCCL"
                " ignores tags",
                "Post the receives in the order of the sends.",
            )
    return Words(f"{what}, which can hang NCCL", advice)
