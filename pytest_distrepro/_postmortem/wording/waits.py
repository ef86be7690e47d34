"""Words for what a dead job's messages and stacks show of the ranks that waited."""

from __future__ import annotations

from collections.abc import Sequence

from ..._model.events import LogEvent, LogEventKind
from ..._model.run import Run
from ..._model.text import ranks_text, shortened
from ..._report.phrases import ranks_do
from ..._report.wording.words import SAME_CALLS, Words, blaming, words
from ..rules.cause_not_logged import OnlyAftermath, TimeoutElsewhere
from ..rules.peer_failures import BrokenLink, FailedStart, LostPeer, NamedAbsent
from ..rules.reported_mismatch import CallsDiffer, SizesDiffer
from ..rules.stack_positions import Shape, StackPositions
from ..rules.stuck_watchdog import StuckWatchdog
from .speakers import nameless_rows, who


@words.register
def _calls_differ(mismatch: CallsDiffer, run: Run) -> Words:
    calls = mismatch.calls
    culprits = mismatch.culprits
    ranks = f"{ranks_text(calls)} disagree" if calls else "the ranks disagree"
    if culprits:
        ranks = f"{ranks_do(culprits, 'disagrees')} with {ranks_text(calls.keys() - {*culprits})}"
    topic = "which collective comes next"
    advice = SAME_CALLS
    kinds = {(call.number, call.op) for call in calls.values()}
    if len(kinds) == 1:  # They are in the same call, so its tensor is what differs.
        _, op = kinds.pop()
        shapes = {call.shape for call in calls.values()}
        aspect = "shape" if len(shapes) > 1 else "dtype"
        topic = f"the {op}'s {aspect}"
        advice = "Give the tensor one shape and dtype on every rank: pad it, or cast it."
    return Words(f"{ranks} on {topic}, says torch's debug mode", blaming(mismatch, advice))


@words.register
def _sizes_differ(mismatch: SizesDiffer, run: Run) -> Words:
    sent = mismatch.event.values["sent"]
    expected = mismatch.event.values["expected"]
    return Words(
        f"gloo aborted {who([mismatch.event])}, which got {sent} bytes and expected {expected}",
        "The ranks' calls differ, and this need not be the odd one. Run the job under `distrepro"
        " watch`, which names it.",
    )


def _peers(events: Sequence[LogEvent]) -> str:
    addresses = [event.values["address"] for event in events if "address" in event.values]
    return shortened(list(dict.fromkeys(addresses)))


@words.register
def _broken_link(link: BrokenLink, run: Run) -> Words:
    first = link.events[0]
    reporter = who(link.events)
    if first.host:
        reporter += f" on {first.host}"
    return Words(
        f"the network failed between {reporter} and {_peers(link.events) or 'a peer'}",
        "Either end may be at fault. Check both hosts, their links and the interface that the job"
        " uses; then try other nodes.",
        [first.context or first.text],
    )


@words.register
def _lost_peer(lost: LostPeer, run: Run) -> Words:
    peer = "a peer"
    if lost.culprits:
        peer += f", and nothing was heard from {ranks_text(lost.culprits)}"
    elif addresses := _peers(lost.events):
        peer = addresses
    first = lost.events[0]
    return Words(
        f"{who(lost.events)} lost the connection to {peer}",
        "The peer died, or finished without making this call.",
        [first.context or first.text],
        nameless_rows(lost.events),
    )


@words.register
def _named_absent(absent: NamedAbsent, run: Run) -> Words:
    events = absent.events
    first = events[0]
    late = ranks_text(absent.absent) if absent.absent else "a member of the group"
    advice = f"Look at what {late} did last. If it is only slow, raise the timeout."
    if first.kind is LogEventKind.BARRIER_MISSED:
        return Words(f"{late} never reached a monitored barrier", advice)
    if not absent.absent:
        late = "the group's rank 0"
    note = "A group's first call sets up NCCL, and waits for an id that its first member makes."
    if all("lost" in event.values for event in events):
        return Words(
            f"{who(events)} lost the store while waiting for {late} to set up NCCL",
            "The store ends with the job's rank 0, or with its launcher: see how that ended.",
            [note],
        )
    call = f"the {first.call}" if first.call else "a call"
    return Words(f"{late} never came to {call} that {who(events)} timed out in", advice, [note])


@words.register
def _stuck_watchdog(stuck: StuckWatchdog, run: Run) -> Words:
    seconds = stuck.events[0].values.get("seconds")
    how_long = f" for {seconds} s" if seconds else ""
    return Words(
        f"the watchdog of {who(stuck.events)} got stuck{how_long}",
        "A CUDA call blocked there, or a thread held the GIL. Check dmesg for Xid errors.",
    )


@words.register
def _failed_start(start: FailedStart, run: Run) -> Words:
    event = start.event
    values = event.values
    if event.kind is LogEventKind.STORE_UNREACHABLE:
        store = "the store"
        if "address" in values:
            store += f" at {values['address']}:{values['port']}"
        return Words(
            f"{who([event], 'a process')} could not reach {store}",
            "Check MASTER_ADDR or --rdzv-endpoint, the port and any firewall, and that the first"
            " node has started.",
        )
    headline = f"{who([event], 'a process')} timed out at the store, waiting for the others"
    if "joined" in values:
        headline = f"only {values['joined']} of {values['size']} processes joined the store in time"
    return Words(
        headline,
        "Check that every node started, with the same size and address, and that none does slow"
        " work or fails before this call.",
        [event.text],
        nameless_rows([event]),
    )


@words.register
def _stack_positions(found: StackPositions, run: Run) -> Words:
    waiting = found.waiting
    outside = found.outside
    named_calls = [event.call for event in waiting if event.call]
    calls = shortened(list(dict.fromkeys(named_calls)))
    wait = f"{calls or 'a call'} holds up {who(waiting)}"
    advice = "Look for a rank that is not shown here, and else at the network."
    if found.shape is Shape.SOME_OUTSIDE:
        headline = f"{wait}, with {who(outside)} outside communication"
        advice = "See what it is doing on that line. If it is only slow, raise the timeout."
    elif found.shape is Shape.DIFFERENT_CALLS:
        headline = f"{who(waiting, 'the ranks')} wait in different calls: {calls}"
        advice = blaming(found, SAME_CALLS)
    elif found.shape is Shape.SOME_SILENT:
        headline = f"{wait}, with no sign that {ranks_text(found.culprits)} joined it"
        advice = f"Look at the last output of {ranks_text(found.culprits)}."
    elif found.shape is Shape.NONE_WAITS:
        headline = f"no stack of {who(outside, 'the processes')} is in a collective"
        advice = blaming(found, "A line that reads a tensor may be waiting for an earlier one.")
    else:
        headline = wait
    return Words(headline, advice, details=nameless_rows([*waiting, *outside]))


@words.register
def _timeout_elsewhere(found: TimeoutElsewhere, run: Run) -> Words:
    ranks = ranks_text(found.signalled_by) if found.signalled_by else "a rank"
    return Words(
        f"{ranks} signalled a collective's timeout, and the log does not show the call",
        "The status beside that signal is the default group's, so the hang may be in another.",
    )


@words.register
def _only_aftermath(found: OnlyAftermath, run: Run) -> Words:
    return Words("too little evidence for a verdict", notes=[f"The log says: {found.event.text}"])
