"""Words for what the evidence lacks."""

from __future__ import annotations

from collections.abc import Sequence

from ..._model.findings import Caveat, Remark
from ..._model.run import Run
from ..._model.text import COLLECT_DUMPS, ranks_text
from ..phrases import ranks_do, sentence

_COLLECT = {
    "log": f"To settle it, explain all nodes' logs together, or {COLLECT_DUMPS}.",
    "dump": "To settle it, explain every rank's dump of one moment, or raise TORCH_FR_BUFFER_SIZE.",
}
REUSED = (
    "These ranks were reused. To rule out state that an earlier test left in them, run without"
    " --dist-reuse."
)
_ALL_LOGS = "To settle it, explain the whole logs of all nodes together."
_RUN_IT = "To settle it, run the job under `distrepro watch`, which records every rank's calls."
# Where another thing than that settles the first doubt.
_COLLECT_FOR = {
    Caveat.LOG_LACKS_ERROR: _ALL_LOGS,
    Caveat.RANK_GUESSED: _ALL_LOGS,
    Caveat.RANK_UNKNOWN: _ALL_LOGS,
    Caveat.MAY_HAVE_BEEN_CAUGHT: "To settle it, explain the log to its end, with the launcher's.",
    Caveat.PRINTED_AFTER_TIMEOUTS: _ALL_LOGS,
    Caveat.MAY_BE_THE_WATCHDOGS_ABORT: _ALL_LOGS,
    Caveat.PEER_MAY_HAVE_DIED: "To settle it, explain the peer's log along with this one.",
    Caveat.CAUSE_NOT_IN_LOG: _ALL_LOGS,
    Caveat.STACKS_SHOW_ONE_MOMENT: "To settle it, take every rank's stack again a minute later.",
    Caveat.TRACEBACKS_LACK_GROUPS: _RUN_IT,
    Caveat.TIMEOUT_LACKS_CALL: "To settle it, explain the dumps along with the log. Each rank that"
    " timed out wrote one, under ~/.cache/torch unless TORCH_FR_DUMP_TEMP_FILE was set.",
    Caveat.DUMP_MAY_BE_EARLY: "To settle it, explain the job's log along with the dumps.",
    Caveat.WATCHDOG_MAY_BE_A_VICTIM: "To settle it, take every rank's stack with `py-spy dump`"
    " while the job hangs, and explain those.",
}
_LOST = {"log": "lines may be lost or in another file", "dump": "records are lacking"}
_OTHERS_UNKNOWN = "The other ranks may be absent, in another call, or in the same one."
# Each is filled in with the remark's values by position, and with the names in `remark_text`.
_TEXTS = {
    Caveat.RACE_IN_LIBRARY: "An installed library made DDP on a side stream and did not wait for"
    " it, so this is not your code's fault. It matters only if the first step starts before DDP has"
    " copied rank 0's weights. Calling torch.cuda.synchronize() before that step rules it out.",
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
    Caveat.NODE_SILENT: "Silence proves nothing: those ranks may have gone on unheard.",
    Caveat.UNDER_WAY: "This world has not run to its end.",
    Caveat.LAST_SEEN: "Last seen of {ranks}: {}  {}",
    Caveat.EARLY_CALLS_FORGOTTEN: "Before these, {:,} collectives agreed and were forgotten.",
    Caveat.STILL_WATCHED: "It is still watched, so these records are up to date.",
    Caveat.WATCHER_SILENT: "The watcher on {} is dead or cut off: it has had no heartbeat for"
    " {:g} s. Its records end where it stopped, and the job may have gone on unwatched.",
    Caveat.WATCH_GIVEN_UP: "Watching stopped before world {} ended, so the rest was not checked.",
    Caveat.SILENT_RANKS: "Nothing shows how far {ranks} got. A rank that died or is stuck elsewhere"
    " looks like this, but so does one whose {lost}.",
    Caveat.CALL_NOT_FOUND: "No record of #{} was found for {ranks}.",
    Caveat.CALL_NOT_DESCRIBED: "Nothing shows what {ranks} called as #{}.",
    Caveat.GROUP_SIZE_UNKNOWN: "Nothing says how many ranks the group has, so one that left no"
    " trace may be missing. If it is the whole job, give its size with --ranks.",
    Caveat.SPLITS_UNKNOWN: "The split sizes were not recorded, and may differ.",
    Caveat.FIRST_OP_CONNECTS: "A group's first op also sets up NCCL: pass device_id to"
    " init_process_group.",
    Caveat.FEW_SEEN_WAITING: "Only {ranks_are} seen waiting. " + _OTHERS_UNKNOWN,
    Caveat.SPEAKER_UNKNOWN: "The input does not say which rank reports it. " + _OTHERS_UNKNOWN,
    Caveat.IDLE_AMONG_UNLISTED: "Nothing lists these groups' members, and a status covers only one"
    " group.",
    Caveat.LOG_SHOWS_ONE_GROUP: "A log shows a rank's state only in the groups where it timed out.",
    Caveat.LOG_LACKS_DTYPE: "The log has each call's op and size, and not its dtype, reduce op or"
    " root.",
    Caveat.DUMPS_LACK_REDUCE_OP: "A dump does not hold a call's reduce op or root, so first check"
    " that those are the same on every rank.",
    Caveat.LOG_LACKS_PEERS: "A log does not name a transfer's peer, so a network fault looks the"
    " same.",
    Caveat.LOG_LACKS_ERROR: "Its own error is not in the log, and may have come from the hang.",
    Caveat.LOG_LACKS_GLOBAL_RANKS: "These ranks are counted within their group: its lines lack"
    " [rankN].",
    Caveat.GROUPS_GUESSED: "The log does not tell its groups apart: they are taken to be evenly"
    " spaced, and numbered here.",
    Caveat.GROUPS_MIXED: "The log mixes groups or runs, and does not tell them apart.",
    Caveat.TIMES_FAR_APART: "The stuck calls began up to {:.0f} minutes apart, so they may be of"
    " different runs or time zones.",
    Caveat.CLOCKS_MAY_DIFFER: "That goes by the log's timestamps, so a wrong clock looks the same.",
    Caveat.NCCL_WARNED: "NCCL's first warning, on {}: {}",
    Caveat.LOG_LACKS_NUMBERS: "This torch does not number its calls, so those shown are taken to be"
    " one.",
    Caveat.NUMBERS_OF_UNNAMED_GROUPS: "The log names no group, and each group counts its own calls:"
    " different numbers prove nothing.",
    Caveat.NUMBER_OF_A_TRANSFER: "The status of {ranks} has a number that no collective here can"
    " have reached. It is taken for a transfer's, since those are counted apart.",
    Caveat.RANK_GUESSED: "The number is the launcher's or a group's, and is taken for the rank.",
    Caveat.RANK_UNKNOWN: "Nothing says which rank that was.",
    Caveat.MAY_HAVE_BEEN_CAUGHT: "Nothing shows that the exception ended its process.",
    Caveat.PRINTED_AFTER_TIMEOUTS: "It stands after the other ranks' timeouts, so it may have come"
    " of the hang.",
    Caveat.MAY_BE_THE_WATCHDOGS_ABORT: "A watchdog that has timed out aborts its rank too, and its"
    " lines may be lost.",
    Caveat.PEER_MAY_HAVE_DIED: "A peer that has died looks the same from here.",
    Caveat.CAUSE_NOT_IN_LOG: "This is how a failure elsewhere looks, and the log does not show it.",
    Caveat.STACKS_SHOW_ONE_MOMENT: "A stack shows one moment, and a rank that waits for its GPU may"
    " look busy.",
    Caveat.TRACEBACKS_LACK_GROUPS: "A traceback shows neither the call's group nor its number.",
    Caveat.TIMEOUT_LACKS_CALL: "nccl2's timeout message does not say which call it is about.",
    Caveat.WATCHDOG_MAY_BE_A_VICTIM: "A watchdog can also get stuck on a rank that only waits for"
    " another.",
    Caveat.DUMPS_WRAPPED: "The dumps' early entries are gone, so only unfinished transfers are"
    " paired.",
    Caveat.DUMPS_LACK_TRANSFERS: "gloo's dumps leave out send and recv: an absent rank may be in"
    " one.",
    Caveat.DUMPS_LACK_STREAMS: "The missing calls were enqueued, but behind these. That blocks them"
    " unless they run on a stream of their own, which a dump does not say.",
    Caveat.DUMPS_LACK_MEMBERS: "The dumps do not list the group's members.",
    Caveat.DUMPS_LACK_COMPLETION: "gloo shows the call as over, as it does once a call has timed"
    " out. Dumps that were written a moment apart in a healthy job look the same.",
    Caveat.DUMPS_OF_DIFFERENT_MOMENTS: "The ranks made progress between their dumps, so calls in"
    " flight show no hang.",
    Caveat.DUMPS_MAY_BE_OF_A_RUNNING_JOB: "This holds if the job had hung: a running one also has"
    " calls in flight.",
    Caveat.DUMPS_OLDER: "The job made progress after the dump of {ranks}, so that is left out.",
    Caveat.DUMP_MAY_BE_EARLY: "A dump that was written a moment before the others looks the same.",
    Caveat.DUMP_MISSING: "There is no dump for {ranks}.",
    Caveat.DUMP_DAMAGED: "Left out: {}.",
}


def next_step(doubts: Sequence[Remark], run: Run) -> str:
    """The one thing to collect that would settle a suspicion about a dead job."""
    return _COLLECT_FOR.get(doubts[0].caveat) or _COLLECT[run.evidence.source]


def remark_text(remark: Remark, run: Run) -> str:
    caveat, ranks, values = remark
    are = ranks_do(ranks, "is", "are")
    lost = _LOST.get(run.evidence.source)
    text = _TEXTS[caveat].format(*values, ranks=ranks_text(ranks), ranks_are=are, lost=lost)
    if caveat is Caveat.DUMPS_LACK_MEMBERS and ranks:
        text += " " + sentence(f"{are} in no collective")
    if caveat is Caveat.DUMP_MISSING and run.semantics.dumps_only_at_timeout:
        text += f" {run.backend} writes one only on a rank whose own call has timed out."
    return text
