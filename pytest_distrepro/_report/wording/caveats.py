"""Words for what the evidence lacks."""

from __future__ import annotations

from collections.abc import Callable

from ..._model.findings import Caveat, Remark
from ..._model.run import Run
from ..._model.text import ranks_text
from ..phrases import ranks_do

REUSED = (
    "These ranks were reused. To rule out state that an earlier test left in them, run without"
    " --dist-reuse."
)
# Each text is filled in with the remark's values by position, and with its ranks as `{ranks}` or
# `{ranks_are}`. A function stands for a text that depends on the run.
TEXTS: dict[Caveat, str | Callable[[Remark, Run], str]] = {
    Caveat.CHECK_SWITCHED_OFF: "This test switches off the check for {}.",
    Caveat.THREAD_COULD_ACT: "This looks like {} but is not proven: {ranks}'s thread {} could still"
    " make the missing call.",
    Caveat.WAIT_UNPROVEN: "This looks like {}, but not every rank's wait could be proven.",
    Caveat.OUTSIDER_COULD_SET_KEY: "This is not proven: a process that is no rank could still set"
    " the key that {ranks} waits for.",
    Caveat.STREAMS_UNSEEN: "Waits for the GPU could not be followed on {ranks}, because {}.",
    Caveat.GAVE_UP_WITH: "The wait of {ranks} ended in {}",
    Caveat.MAY_BE_PROGRESSING: "",  # The headline claims no hang.
    Caveat.MAY_BE_MEANT: "",  # The finding's own notes say why.
    Caveat.MAY_NOT_JAM: "",  # The advice says how likely it is.
    Caveat.CALL_NOT_STARTED: "Nothing shows what {ranks} ran before it: it was no NCCL call that"
    " torch issued.",
    Caveat.START_UNKNOWN: "Nothing shows that the GPU of {ranks} began the call. Up to torch 2.14,"
    " TORCH_NCCL_ENABLE_TIMING=1 records that.",
    Caveat.HOST_MAY_BE_BLOCKED: "The host of {ranks} had gone on, and may only be slow. If its line"
    " below launches a kernel, it is blocked: CUDA queues only so many behind a stuck call.",
    Caveat.HOST_HELD_IN_CALL: "NCCL keeps the host of {ranks} inside the call. It does so to"
    " connect each algorithm at its first use, and for every call under CUDA_LAUNCH_BLOCKING=1.",
    Caveat.DEPENDS_ON_BUFFERS: "This depends on the link: what {ranks} sent did not fit NCCL's"
    " buffers here. With larger ones, as over NVLink, it may pass until the messages grow.",
    Caveat.DEPENDS_ON_RING: "This depends on the link: NCCL passes a {} from rank to rank, through"
    " buffers. With another order of the ranks or larger buffers, it may pass.",
    Caveat.EXPLORING_SHOWS_WHY: "To see the branch at which the ranks parted, use --dist-explore"
    " or `run --explore`.",
    Caveat.NODE_SILENT: "Silence proves nothing: those ranks may have gone on unheard.",
    Caveat.UNDER_WAY: "This world has not run to its end.",
    Caveat.LAST_SEEN: "Last seen of {ranks}: {}  {}",
    Caveat.EARLY_CALLS_FORGOTTEN: "Before these, {:,} collectives agreed and were forgotten.",
    Caveat.STILL_WATCHED: "It is still watched, so these records are up to date.",
    Caveat.WATCHER_SILENT: "The watcher on {} is dead or cut off: it has had no heartbeat for"
    " {:g} s. Its records end where it stopped, and the job may have gone on unwatched.",
    Caveat.WATCH_GIVEN_UP: "Watching stopped before world {} ended, so the rest was not checked.",
}


def remark_text(remark: Remark, run: Run) -> str:
    text = TEXTS[remark.caveat]
    if callable(text):
        return text(remark, run)
    ranks_are = ranks_do(remark.ranks, "is", "are")
    return text.format(*remark.values, ranks=ranks_text(remark.ranks), ranks_are=ranks_are)
