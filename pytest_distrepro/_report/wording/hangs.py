"""Words for ranks that wait in vain, or stand still."""

from __future__ import annotations

from ..._analysis.diagnosis import OutOfTime
from ..._analysis.rules.broken_transfer import GroupDestroyed, HandleDropped
from ..._analysis.rules.held_resource import HeldResource
from ..._analysis.rules.late_rank import LateRanks
from ..._analysis.rules.missed_meeting import MissedMeeting
from ..._analysis.rules.missed_transfer import MissedTransfer
from ..._analysis.rules.missing_rank import MissingRank
from ..._analysis.rules.stuck_outside import StuckOutside
from ..._analysis.rules.transport_stall import NeverFinished, NeverStarted
from ..._analysis.rules.unconnected import Unconnected
from ..._analysis.rules.wait_cycle import WaitCycle
from ..._model.findings import Kind
from ..._model.run import Run
from ..._model.text import ranks_text
from ..phrases import group_text, ranks_do, sentence
from .words import FIRST_BATCH, SAME_GROUPS, SPLIT_BY_ALL, Words, blaming, same_steps, words

_LOOK_OR_WAIT = "See what it is doing on that line. If it is only slow, raise the timeout."
_FIRST_USE = "NCCL connects ranks on first use, and until then even an asynchronous call blocks."
SUSPECT_THE_NETWORK = (
    "suspect the network, its NCCL plugin or a device. Try NCCL_NET=Socket, another NCCL version or"
    " other nodes, several times each."
)
UNLESS_NOT_BEGUN = (
    "A kernel before it that is slow or stuck looks the same, such as one of DeepEP or symmetric"
    f" memory. Only if there is none, {SUSPECT_THE_NETWORK}"
)


@words.register
def _missing_rank(missing: MissingRank, run: Run) -> Words:
    record = missing.record
    present = missing.present
    waits = ranks_do(present, "waits")
    if not missing.absent:
        silent = ranks_text(missing.silent)
        return Words(
            f"{waits} in a collective, with no sign that {silent} joined it",
            f"Look at the last output of {silent}, and for an out-of-memory kill.",
        )
    notes = []
    advice = "Make the call on every rank, or on none."
    if record.handling:
        notes.append(sentence(f"{ranks_do(present, 'was', 'were')} handling {record.handling}"))
    elif record.issuer == "ddp" and record.phase == "forward":
        advice = f"{same_steps([record])} To run DDP on one rank alone, call `model.module`."
    elif record.issuer == "ddp" or record.unit is not None or record.phase == "backward":
        advice = same_steps([record])
    if all(run.ranks[rank].over for rank in present):
        acts = f"{ranks_text(present)} issued"
    else:
        acts = f"{waits} in"
    headline = f"{acts} a collective that {ranks_do(missing.absent, 'never joins')}"
    return Words(headline, blaming(missing, advice), notes)


@words.register
def _missed_meeting(missed: MissedMeeting, run: Run) -> Words:
    call = missed.meeting.call
    present = set(missed.meeting.ranks) - missed.absent
    if call != "new_group":
        advice = f"Call {call} on every rank."
    elif missed.meeting.splits:
        advice = SPLIT_BY_ALL
    else:
        advice = SAME_GROUPS
    return Words(
        f"{ranks_do(present, 'waits')} in {call}, which {ranks_do(missed.absent, 'never calls')}",
        blaming(missed, advice),
    )


@words.register
def _missed_transfer(missed: MissedTransfer, run: Run) -> Words:
    if missed.record.op == "send":
        what, undone = "send", "receives"
    else:
        what, undone = "receive", "sends"
    acts = "left" if missed.left else "waits in"
    return Words(
        f"rank {missed.rank} {acts} a {what} that {ranks_do(missed.absent, f'never {undone}')}",
        "Give every send one receive, with the same group, peer and tag.",
    )


@words.register
def _group_destroyed(destroyed: GroupDestroyed, run: Run) -> Words:
    return Words(
        f"{ranks_text(destroyed.culprits)} destroyed its group while rank {destroyed.pending} had a"
        " transfer with it pending",
        "Match and wait for every transfer, then call barrier(), then destroy the group.",
    )


@words.register
def _handle_dropped(dropped: HandleDropped, run: Run) -> Words:
    who = ranks_text(dropped.culprits)
    return Words(
        f"rank {dropped.waiting} waits in a transfer whose handle {who} threw away",
        "Keep what isend or irecv returns, and wait() on it: freeing it cancels the transfer.",
    )


@words.register
def _wait_cycle(cycle: WaitCycle, run: Run) -> Words:
    waits = cycle.waits
    if any(wait.is_destroy for wait in waits):
        how = "while destroying a group"
        advice = (
            "On NCCL, destroy_process_group waits for the group's other ranks on the same host."
            " Call it at the same point on all of them."
        )
    elif any(wait.meeting for wait in waits):
        splits = any(wait.meeting and wait.meeting.splits for wait in waits)
        how = "while creating groups"
        advice = SPLIT_BY_ALL if splits else SAME_GROUPS
    elif all(wait.is_transfer and wait.record and not wait.record.batched for wait in waits):
        how = "through transfers"
        advice = "Have one side receive while the other sends, or use batch_isend_irecv."
    elif len({wait.is_transfer for wait in waits}) > 1 and run.semantics.host_runs_ahead:
        how = "through transfers and collectives"
        advice = "Issue them in the same order on every rank, and give every send one receive."
    elif any(wait.is_transfer for wait in waits):
        how = "through transfers"
        advice = "Give every send one receive, and check each one's peer."
    else:
        how = "in different groups"
        advice = "Use the groups in the same order on every rank, and equally often."
    blocked = (site.rank for site in cycle.sections[0].sites)
    headline = f"{ranks_do(blocked, 'waits for itself', 'wait for each other')} {how}"
    notes = []
    if connecting := [wait.rank for wait in waits if wait.link]:
        notes.append(f"{sentence(ranks_do(connecting, 'is', 'are') + ' connecting')} {_FIRST_USE}")
    return Words(headline, blaming(cycle, advice), notes)


@words.register
def _unconnected(found: Unconnected, run: Run) -> Words:
    first = "a batch of transfers" if found.batched else "a transfer"
    return Words(
        f"{ranks_do(found.present, 'starts')} {group_text(run, found.group)} with {first},"
        f" which {ranks_do(found.absent, 'never joins')}",
        FIRST_BATCH,
        [_FIRST_USE],
    )


@words.register
def _held_resource(found: HeldResource, run: Run) -> Words:
    waits = ranks_do(found.waiting, "waits")
    name = found.resource.name
    if found.resource.kind == "key":
        unset = "can still set" if found.proven else "has set"
        return Words(
            f"{waits} for the store's key {name!r}, which no rank {unset}",
            "Set the key before the call that the other ranks are in, and check its spelling.",
        )
    return Words(
        f"{waits} for the lock on {name}, which {ranks_do(found.culprits, 'holds')}",
        "Let go of the lock before waiting for other ranks.",
    )


@words.register
def _never_started(found: NeverStarted, run: Run) -> Words:
    return Words(
        f"every rank issued the call, and the GPU of {ranks_text(found.behind)} never began it",
        "Look for a kernel before it that is slow or stuck. If it is only slow, raise the timeout.",
    )


@words.register
def _late_ranks(late: LateRanks, run: Run) -> Words:
    are = ranks_do(late.late, "is", "are")
    waiting = ranks_do(late.waiting, "waits")
    if late.kind is Kind.INIT_TIMEOUT:
        return Words(
            f"{are} late at start-up: {waiting} in init_process_group",
            "Call init_process_group before slow work such as loading data, or give it a timeout"
            " longer than the slowest rank needs.",
        )
    return Words(f"{are} stuck outside communication while {waiting}", _LOOK_OR_WAIT)


@words.register
def _stuck_outside(stuck: StuckOutside, run: Run) -> Words:
    where = "at start-up" if stuck.kind is Kind.INIT_TIMEOUT else "outside communication"
    return Words(f"{ranks_do(stuck.stuck, 'is', 'are')} stuck {where}", _LOOK_OR_WAIT)


@words.register
def _out_of_time(finding: OutOfTime, run: Run) -> Words:
    return Words(f"Timeout (>{run.ending_seconds:g}s) from pytest-timeout")


@words.register
def _never_finished(found: NeverFinished, run: Run) -> Words:
    wait, inside, group, _ = found.stuck
    if wait.meeting:
        return Words(
            f"every rank called {wait.meeting.call}, and {ranks_text(inside)} never got through",
            "Check that each passes its own rank, and that they reach each other: the network"
            " interface and firewall.",
        )
    if found.kind is Kind.BARRIER_DEADLOCK:
        return Words(
            "the group's first op is a barrier, which is stuck setting up NCCL's communicator",
            "Pass device_id to init_process_group, so that no rank has to guess its GPU.",
        )
    assert group is not None
    advice = f"The calls agree, so {SUSPECT_THE_NETWORK}"
    if not found.surely_begun:
        advice = f"The calls agree. {UNLESS_NOT_BEGUN}"
    if found.likely_cause:
        cause = words(found.likely_cause, run)
        advice = f"The likely cause is that {cause.headline}. {cause.advice}"
    members = 2 if wait.is_transfer else len(run.groups[group].ranks)
    who = "none" if len(inside) >= members else f"{ranks_text(inside)} never"
    return Words(f"all {members} ranks joined the {found.op}, and {who} finished it", advice)
