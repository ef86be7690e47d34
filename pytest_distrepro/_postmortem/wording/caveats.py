"""Words for what a dead job's evidence lacks, and for what would make up for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..._model.findings import Caveat, Remark
from ..._model.run import Run
from ..._model.text import COLLECT_DUMPS, ranks_text
from ..._report.phrases import ranks_do, sentence
from ..._report.wording.caveats import TEXTS

_COLLECT = {
    "log": f"To settle it, explain all nodes' logs together, or {COLLECT_DUMPS}.",
    "dump": "To settle it, explain every rank's dump of one moment, or raise TORCH_FR_BUFFER_SIZE.",
}
_ALL_LOGS = "To settle it, explain the whole logs of all nodes together."
_RUN_IT = "To settle it, run the job under `distrepro watch`, which records every rank's calls."
# Where another thing than that settles the first doubt.
_COLLECT_FOR = {
    Caveat.LOG_LACKS_ERROR: _ALL_LOGS,
    Caveat.OUTPUT_MAY_BE_UNRELATED: "",
    Caveat.SENDER_UNKNOWN: _ALL_LOGS,
    Caveat.SILENCE_MAY_BE_WORK: _RUN_IT,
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
_OTHERS_UNKNOWN = "The other ranks may be absent, in another call, or in the same one."


def next_step(doubts: Sequence[Remark], run: Run) -> str:
    """Return the one thing to collect that would settle a suspicion."""
    return _COLLECT_FOR.get(doubts[0].caveat, _COLLECT[run.evidence.source])


def _silent_ranks(remark: Remark, run: Run) -> str:
    is_log = run.evidence.source == "log"
    lost = "lines may be lost or in another file" if is_log else "records are lacking"
    return (
        f"Nothing shows how far {ranks_text(remark.ranks)} got. A rank that died or is stuck"
        f" elsewhere looks like this, but so does one whose {lost}."
    )


def _dumps_lack_members(remark: Remark, run: Run) -> str:
    text = "The dumps do not list the group's members."
    if remark.ranks:
        text += " " + sentence(f"{ranks_do(remark.ranks, 'is', 'are')} in no collective")
    return text


def _dump_missing(remark: Remark, run: Run) -> str:
    text = f"There is no dump for {ranks_text(remark.ranks)}."
    if run.semantics.dumps_only_at_timeout:
        text += f" {run.backend} writes one only on a rank whose own call has timed out."
    return text


_TEXTS: dict[Caveat, str | Callable[[Remark, Run], str]] = {
    Caveat.SILENT_RANKS: _silent_ranks,
    Caveat.LOGGED_ELSEWHERE: "The output of {ranks} is not here: this is only some nodes' log.",
    Caveat.FILE_UNREAD: "Not read: {}.",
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
    Caveat.LOG_LACKS_ERROR: "Its own error is not in the log.",
    Caveat.OUTPUT_MAY_BE_UNRELATED: "That is the last error message before its end. Nothing else"
    " ties the two together.",
    Caveat.OTHER_ERRORS: "The log has other errors that no rank's end accounts for, {} in all. They"
    " may be of other launches. The first: {}",
    Caveat.SENDER_UNKNOWN: "Nothing says who sent the signal. A scheduler or a launcher also sends"
    " it when another node has failed.",
    Caveat.SILENCE_MAY_BE_WORK: "A long evaluation or checkpoint looks the same.",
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
    Caveat.RANK_GUESSED: "The log does not name the rank outright. It is taken from a launcher's or"
    " a group's numbers, or is the only one that fits.",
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
    Caveat.DUMPS_LACK_MEMBERS: _dumps_lack_members,
    Caveat.DUMPS_LACK_COMPLETION: "gloo shows the call as over, as it does once a call has timed"
    " out. Dumps that were written a moment apart in a healthy job look the same.",
    Caveat.DUMPS_OF_DIFFERENT_MOMENTS: "The ranks made progress between their dumps, so calls in"
    " flight show no hang.",
    Caveat.DUMPS_MAY_BE_OF_A_RUNNING_JOB: "This holds if the job had hung: a running one also has"
    " calls in flight.",
    Caveat.DUMPS_OLDER: "The job made progress after the dump of {ranks}, so that is left out.",
    Caveat.DUMP_MAY_BE_EARLY: "A dump that was written a moment before the others looks the same.",
    Caveat.DUMP_MISSING: _dump_missing,
    Caveat.DUMP_DAMAGED: "Left out: {}.",
}
TEXTS.update(_TEXTS)
