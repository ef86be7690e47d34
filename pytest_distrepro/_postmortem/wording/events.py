"""Words for what a dead job's exceptions, deaths and stacks show."""

from __future__ import annotations

import signal
from collections import defaultdict
from collections.abc import Sequence

from ..._model.events import Event, Sign
from ..._model.frames import own_frames
from ..._model.run import Run
from ..._model.text import place_text, ranks_text, shortened, table
from ..._report.phrases import ranks_do, sentence
from ..._report.wording.log_events import end_text, event_text
from ..._report.wording.words import SAME_CALLS, Words, blaming, words
from ..rules.cause_not_logged import OnlyAftermath, Stopped, TimeoutElsewhere
from ..rules.first_cause import Death, OwnFault
from ..rules.gave_up import BrokenLink, FailedStart, LostPeer, NamedAbsent
from ..rules.reported_mismatch import CallsDiffer, SizesDiffer
from ..rules.stack_positions import Shape, StackPositions
from ..rules.stuck_watchdog import StuckWatchdog

_MOST_ROWS = 6
_LONGEST_HEADLINE = 140
_ADVICE = {
    Sign.OUT_OF_MEMORY: "Lower its peak memory. If only some ranks run out, look for a longer"
    " batch there, or another process on that GPU.",
    Sign.DEVICE_ERROR: "CUDA reports errors late: rerun with CUDA_LAUNCH_BLOCKING=1 to get the"
    " line. If it keeps to one GPU, check dmesg for Xid errors.",
    Sign.SHARED_GPU: "Give each rank its own GPU: call torch.cuda.set_device(local_rank) first, and"
    " start no more ranks on a node than it has GPUs.",
    Sign.BACKEND_ERROR: "Rerun with NCCL_DEBUG=WARN, and read its first warning.",
}
_NAME_THE_PARAMETERS = "TORCH_DISTRIBUTED_DEBUG=INFO makes DDP name them."


@words.register
def _own_fault(fault: OwnFault, run: Run) -> Words:
    events, first = fault.events, fault.events[0]
    if first.sign is Sign.UNUSED_PARAMETERS:
        return _unused_parameters(events)
    summary, notes = first.text, []
    if first.sign is Sign.SHARED_GPU and first.context:
        summary = first.context
    elif first.context:
        notes.append(f"Behind it: {first.context}")
    if len(summary) > _LONGEST_HEADLINE:
        start = summary[:_LONGEST_HEADLINE]
        start = start.rpartition(". ")[0] or start.rpartition(" ")[0]
        notes.insert(0, f"It goes on: {summary[len(start) :].lstrip('. ')}")
        summary = start
    headline = f"{summary} (on {who(events, 'a rank that is not named')})"
    notes += _ends(events, run)
    return Words(headline, _ADVICE.get(first.sign, ""), notes, nameless_rows(events))


def _ends(events: Sequence[Event], run: Run) -> list[str]:
    """How and where the first of these ranks ended, if the launcher says."""
    for end in run.evidence.events:
        if end.sign is Sign.EXITED and end.rank is not None and end.rank == events[0].rank:
            where = f", on {end.host}" if end.host else ""
            return [f"Rank {end.rank} then {end_text(end.exit_code)}{where}."]
    return []


def _unused_parameters(events: Sequence[Event]) -> Words:
    advice = "Use them in the loss on every rank, or pass find_unused_parameters=True to DDP."
    lacking: dict[str, list[Event]] = {}
    for event in events:
        if names := event.values.get("names"):
            lacking.setdefault(shortened(names.split(", ")), []).append(event)
        elif indices := event.values.get("indices"):
            lacking.setdefault(f"parameters {shortened(indices.split())}", []).append(event)
    if not any("names" in event.values for event in events):
        advice += f" {_NAME_THE_PARAMETERS}"
    notes = [sentence(f"{who(e)} gave DDP no gradient for {names}") for names, e in lacking.items()]
    return Words(f"DDP never got some gradients on {who(events)}", advice, notes[:5])


@words.register
def _death(death: Death, run: Run) -> Words:
    events = death.events
    code = next((event.exit_code for event in events if event.exit_code is not None), None)
    host = next((event.host for event in events if event.host), "its host")
    quotes = {event.sign: event.text for event in reversed(events)}
    headline, notes, advice = f"{who(events)} {end_text(code)}", [], ""
    if Sign.FATAL in quotes:
        notes.append(f"Its last words: {quotes[Sign.FATAL]}")
    elif code is None:
        notes.append(events[0].text)
    if Sign.HOST_OUT_OF_MEMORY in quotes:
        headline += f", as {host} ran out of memory"
        notes.append(f"The log says: {quotes[Sign.HOST_OUT_OF_MEMORY]}")
        advice = "Ask for more memory, or use less: fewer loader workers, or sharded checkpoints."
    elif code in (-signal.SIGKILL, None):
        advice = f"Look for the out-of-memory killer on {host}."
    elif code == -signal.SIGBUS:
        advice = (
            f"Check that /dev/shm is not full on {host}, and that no mapped file was cut short."
        )
    elif code in (-signal.SIGSEGV, -signal.SIGABRT) and not any(event.stack for event in events):
        advice = "Rerun with PYTHONFAULTHANDLER=1 to get the line."
    if not any(event.rank is not None for event in events):
        notes.append("The log does not say which rank that was.")
    return Words(headline, advice, notes, nameless_rows(events))


@words.register
def _calls_differ(mismatch: CallsDiffer, run: Run) -> Words:
    calls, culprits = mismatch.calls, mismatch.culprits
    ranks = f"{ranks_text(calls)} disagree" if calls else "the ranks disagree"
    if culprits:
        ranks = f"{ranks_do(culprits, 'disagrees')} with {ranks_text(calls.keys() - {*culprits})}"
    topic, advice = "which collective comes next", SAME_CALLS
    if len(kinds := {(call.number, call.op) for call in calls.values()}) == 1:
        shapes = {call.shape for call in calls.values()}
        topic = f"the {kinds.pop()[1]}'s {'shape' if len(shapes) > 1 else 'dtype'}"
        advice = "Give the tensor one shape and dtype on every rank: pad it, or cast it."
    return Words(f"{ranks} on {topic}, says torch's debug mode", blaming(mismatch, advice))


@words.register
def _sizes_differ(mismatch: SizesDiffer, run: Run) -> Words:
    sent, expected = mismatch.event.values["sent"], mismatch.event.values["expected"]
    return Words(
        f"gloo aborted {who([mismatch.event])}, which got {sent} bytes and expected {expected}",
        "The ranks' calls differ, and this need not be the odd one. Run the job under `distrepro"
        " watch`, which names it.",
    )


def _peers(events: Sequence[Event]) -> str:
    addresses = {event.values["address"]: None for event in events if "address" in event.values}
    return shortened(list(addresses))


@words.register
def _broken_link(link: BrokenLink, run: Run) -> Words:
    first = link.events[0]
    reporter = f"{who(link.events)} on {first.host}" if first.host else who(link.events)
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
    events, first = absent.events, absent.events[0]
    late = ranks_text(absent.absent) if absent.absent else "a member of the group"
    advice = f"Look at what {late} did last. If it is only slow, raise the timeout."
    if first.sign is Sign.BARRIER_MISSED:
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
    return Words(
        f"the watchdog of {who(stuck.events)} got stuck{f' for {seconds} s' if seconds else ''}",
        "A CUDA call blocked there, or a thread held the GIL. Check dmesg for Xid errors.",
    )


@words.register
def _failed_start(start: FailedStart, run: Run) -> Words:
    event, values = start.event, start.event.values
    if event.sign is Sign.STORE_UNREACHABLE:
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
def _whereabouts(found: StackPositions, run: Run) -> Words:
    waiting, outside = found.waiting, found.outside
    calls = shortened(list({event.call: None for event in waiting if event.call}))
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
def _stopped(stopped: Stopped, run: Run) -> Words:
    event = stopped.event
    why = ""
    if reason := event.values.get("reason"):
        why = f": {reason.lower()}"
    elif event.exit_code:
        why = f", with {end_text(event.exit_code).rpartition(' of ')[2]}"
    return Words(
        f"the job was stopped from outside{why}",
        "No failure shows before that. If the job had hung, give it a timeout that ends sooner, or"
        " take every rank's stack with `py-spy dump`.",
        [f"The log says: {event.text}"],
        nameless_rows([event]),
    )


@words.register
def _only_aftermath(found: OnlyAftermath, run: Run) -> Words:
    return Words("too little evidence for a verdict", notes=[f"The log says: {found.event.text}"])


def who(events: Sequence[Event], nameless: str = "a rank") -> str:
    """Their ranks, or else whatever tells their processes apart."""
    if ranks := [event.rank for event in events if event.rank is not None]:
        return ranks_text(ranks)
    return shortened(list({event.process: None for event in events if event.process})) or nameless


def nameless_rows(events: Sequence[Event]) -> list[str]:
    """A table of the events that have a stack but no rank, and so no place among the sites."""
    alike: dict[tuple[str, ...], list[Event]] = defaultdict(list)
    for event in events:
        if event.rank is None and event.stack:
            frame = own_frames(event.stack)[-1]
            alike[event_text(event), place_text(frame), frame.code].append(event)
    rows = []
    for cells, some in sorted(alike.items(), key=lambda row: len(row[1]))[:_MOST_ROWS]:
        count = "a process" if len(some) == 1 else f"{len(some)} processes"
        rows.append((who(some, count), *cells))
    return ["\n".join(f"  {line}" for line in table(rows))] if rows else []
