"""Words for what a dead job's recorded calls show."""

from __future__ import annotations

from ..._model.run import Run
from ..._model.text import ranks_text
from ..._report.phrases import call_text, group_text, ranks_do
from ..._report.wording.hangs import SUSPECT_THE_NETWORK, UNLESS_NOT_BEGUN
from ..._report.wording.words import Words, words
from ..rules.root_of_waits import RootOfWaits
from ..rules.undecided import IdleRanks, OnlyTransfers, Undecided
from ..rules.unfinished import (
    LateArrival,
    LeftBehind,
    QueuedBehind,
    StuckCollective,
    UnlistedMembers,
)


@words.register
def _stuck_collective(found: StuckCollective, run: Run) -> Words:
    op = found.stall.op
    stuck = found.stall.stuck
    if not found.surely_agreed:
        advice = f"If the calls agree, {SUSPECT_THE_NETWORK}"
        if not found.stall.surely_begun:
            advice = f"Check that the calls agree. {UNLESS_NOT_BEGUN}"
        return Words(
            f"the ranks that are known joined the {op}, and {ranks_text(stuck.inside)} never"
            " finished it",
            advice,
        )
    as_in_a_live_run = words(found.stall, run)
    if not found.elsewhere:
        return as_in_a_live_run
    assert stuck.group is not None
    return Words(
        f"all of {group_text(run, stuck.group)} joined the {op}, and none finished it;"
        f" {ranks_do(found.elsewhere, 'is', 'are')} stuck in other groups",
        as_in_a_live_run.advice,
    )


@words.register
def _left_behind(behind: LeftBehind, run: Run) -> Words:
    return Words(
        f"{ranks_do(behind.inside, 'is', 'are')} still in collective #{behind.number}, while"
        f" {ranks_text(behind.gone_on)} went on",
        "Check that all ranks make the same calls with the same sizes; then the link.",
    )


@words.register
def _late_arrival(arrival: LateArrival, run: Run) -> Words:
    late = ranks_text(arrival.late)
    return Words(
        f"{late} joined the collective {arrival.lag / 60:.0f} minutes after"
        f" {ranks_text(arrival.early)}, and the timeout is {run.evidence.timeout:g} s",
        f"Look for what held up {late}: a checkpoint, data or compilation.",
    )


@words.register
def _root_of_waits(root: RootOfWaits, run: Run) -> Words:
    advice = f"Look at the last output and the stack of {ranks_text(root.culprits)}."
    if root.on_gpu:
        advice = (
            f"The GPU or the watchdog of {ranks_text(root.on_gpu)} has stopped: look for a CUDA"
            " error in the log, and for Xid errors in dmesg."
        )
    stopped = ranks_do(root.culprits, "has stopped, and waits", "have stopped, and wait")
    victims = ranks_do(root.victims, "is", "are")
    return Words(f"{stopped} for no one; {victims} held up", advice)


@words.register
def _queued_behind(queued: QueuedBehind, run: Run) -> Words:
    call = f"{queued.record.op} in {group_text(run, queued.record.group)}"
    return Words(
        f"{ranks_do(queued.waiting, 'waits')} in {call}, with no sign that the others joined it",
        "Make the call on every member of that group, and use the groups in one order everywhere.",
        [f"The call in {group_text(run, queued.queued)} lacks no rank, and is queued behind it."],
    )


@words.register
def _unlisted_members(unlisted: UnlistedMembers, run: Run) -> Words:
    return Words(
        f"{ranks_do(unlisted.listed, 'waits')} in a group whose other members never used it",
        "Make the call on every member of the group, or on none.",
    )


@words.register
def _only_transfers(finding: OnlyTransfers, run: Run) -> Words:
    return Words(
        f"{ranks_do(range(len(run.ranks)), 'waits')} in transfers",
        "Order each pair so that one sends as the other receives.",
    )


@words.register
def _idle_ranks(idle: IdleRanks, run: Run) -> Words:
    return Words(
        f"{ranks_do(idle.waiting, 'waits')} for unnamed peers, and"
        f" {ranks_do(idle.culprits, 'waits')} nowhere",
        f"Look at the last output of {ranks_text(idle.culprits)}.",
    )


@words.register
def _undecided(undecided: Undecided, run: Run) -> Words:
    stuck = undecided.commonest
    what = call_text(run, stuck.record) if stuck else "a collective"
    if stuck and stuck.group_size:
        what += f" in a group of {stuck.group_size}"
    return Words(f"too little evidence for a verdict: {what} is stuck")
