"""Words for what ended a dead job: an error, a death, or a stop from outside."""

from __future__ import annotations

import signal
from collections import defaultdict
from collections.abc import Sequence

from ..._model.events import LogEvent, LogEventKind
from ..._model.run import Run
from ..._model.text import place_text, ranks_text, shortened
from ..._report.phrases import sentence
from ..._report.wording.log_events import end_text, signal_name
from ..._report.wording.words import Words, words
from ..rules.first_cause import Death, OwnFault
from ..rules.stopped import Stopped
from .speakers import nameless_rows, who

_LONGEST_HEADLINE = 140
_MOST_NOTES = 5
_ADVICE = {
    LogEventKind.MISSING_MODULE: "Install it on every node, for the Python that the ranks run.",
    LogEventKind.PORT_IN_USE: "Another job has that port, or processes that are left of one. End"
    " them, or choose another port with --master-port or MASTER_PORT.",
    LogEventKind.NO_SUCH_DEVICE: "It asked for a GPU that it cannot see. Start no more ranks on a"
    " node than CUDA_VISIBLE_DEVICES lists there, and choose the GPU by LOCAL_RANK, not RANK.",
    LogEventKind.SHARED_GPU: "Give each rank its own GPU: call torch.cuda.set_device(local_rank)"
    " first, and start no more ranks on a node than it has GPUs.",
    LogEventKind.OUT_OF_MEMORY: "Lower its peak memory. If only some ranks run out, look for a"
    " longer batch there, or another process on that GPU.",
    LogEventKind.OUT_OF_SHARED_MEMORY: "Make /dev/shm larger, as with Docker's --shm-size, or use"
    " fewer loader workers.",
    LogEventKind.DEVICE_ASSERTION: "Most often an index is out of range, such as a label or a token"
    " id. CUDA reports errors late: rerun with CUDA_LAUNCH_BLOCKING=1 to get the line.",
    LogEventKind.DEVICE_ERROR: "CUDA reports errors late: rerun with CUDA_LAUNCH_BLOCKING=1 to get"
    " the line. If it keeps to one GPU, check dmesg for Xid errors.",
}
# By a part of a process's last words.
_ADVICE_FOR_OUTPUT = {
    "arguments: --local": "torch.distributed.launch passes --local-rank, with a hyphen. Start the"
    " script with torchrun, and read LOCAL_RANK from the environment.",
    "error: unrecognized arguments": "Check the script's options. The launcher's own must come"
    " before the script's name.",
    "Memory access fault by GPU": "A kernel used memory that is not its own. Rerun with"
    " AMD_SERIALIZE_KERNEL=3 and PYTHONFAULTHANDLER=1 to get the line.",
}
_TIME_LIMITS = ("TIME LIMIT", "walltime", "RUNLIMIT")


@words.register
def _own_fault(fault: OwnFault, run: Run) -> Words:
    events = fault.events
    first = events[0]
    if first.kind is LogEventKind.UNUSED_PARAMETERS:
        return _unused_parameters(events)
    if first.kind is LogEventKind.INTERRUPTED:
        return Words(
            f"{who(events)} was interrupted, and the other ranks timed out waiting for it",
            "To stop a job, send the signal to its launcher, which passes it on to every rank.",
            [f"The log says: {first.text}"],
            nameless_rows(events),
        )

    summary = first.text
    notes = []
    if first.kind is LogEventKind.SHARED_GPU and first.context:
        summary = first.context
    elif first.context:
        notes.append(f"Behind it: {first.context}")
    if first.kind is LogEventKind.PORT_IN_USE and "port" in first.values:
        notes.insert(0, f"The log says: {summary}")
        summary = f"port {first.values['port']} is already in use"
    elif first.kind is LogEventKind.SYNTAX_ERROR and first.stack:
        summary += f", at {place_text(first.stack[-1])}"
    summary, rest = _split_long(summary)
    if rest:
        notes.insert(0, f"It goes on: {rest}")

    copies = sum(event.copies for event in events)
    nameless = "a rank that is not named" if copies == 1 else "several ranks that are not named"
    where = f"on {who(events, nameless)}"
    ranks = {event.rank for event in events} - {None}
    if first.is_launcher:
        where = "in the launcher"
    elif ranks and len(ranks) < first.copies:
        where += ", and seemingly on others"
        notes.append(f"The log has it {first.copies} times, with no rank's name.")
    notes += _how_it_ended(first, run)
    return Words(f"{summary} ({where})", _advice_for(first), notes, nameless_rows(events))


def _split_long(text: str) -> tuple[str, str]:
    """Return as much of the text as fits a headline, and the rest."""
    if len(text) <= _LONGEST_HEADLINE:
        return text, ""
    start = text[:_LONGEST_HEADLINE]
    start = start.rpartition(". ")[0] or start.rpartition(" ")[0] or start
    return start, text[len(start) :].lstrip(". ")


def _advice_for(error: LogEvent) -> str:
    if error.kind is not LogEventKind.BACKEND_ERROR:
        return _ADVICE.get(error.kind, "")
    if "nccl" in error.text.lower():
        return "Rerun with NCCL_DEBUG=WARN, and read its first warning."
    return "Check MASTER_ADDR, the port and the network interface, and how the other ranks ended."


def _how_it_ended(error: LogEvent, run: Run) -> list[str]:
    """Return a note on how the error's rank ended, if the launcher says."""
    ends = []
    for event in run.evidence.events:
        if event.kind is LogEventKind.EXITED and event.rank is not None:
            ends.append(event)
    for end in ends:
        if end.rank == error.rank:
            where = f", on {end.host}" if end.host else ""
            return [f"Rank {end.rank} then {end_text(end.exit_code)}{where}."]
    failed = [end for end in ends if not end.late]
    if error.rank is None and failed:
        ranks = ranks_text(end.rank for end in failed if end.rank is not None)
        return [f"The launcher then saw {ranks} fail."]
    return []


def _unused_parameters(events: Sequence[LogEvent]) -> Words:
    lacking: dict[str, list[LogEvent]] = defaultdict(list)
    for event in events:
        if names := event.values.get("names"):
            lacking[shortened(names.split(", "))].append(event)
        elif indices := event.values.get("indices"):
            lacking[f"parameters {shortened(indices.split())}"].append(event)
    notes = []
    for listed, alike in lacking.items():
        notes.append(sentence(f"{who(alike)} gave DDP no gradient for {listed}"))

    advice = "Use them in the loss on every rank, or pass find_unused_parameters=True to DDP."
    if not any("names" in event.values for event in events):
        advice += " TORCH_DISTRIBUTED_DEBUG=INFO makes DDP name them."
    return Words(f"DDP never got some gradients on {who(events)}", advice, notes[:_MOST_NOTES])


@words.register
def _death(death: Death, run: Run) -> Words:
    events = death.events

    # Several lines tell of one death. Of each fact, the earliest line that has it counts.
    code = None
    host = "its host"
    output = None
    quotes = {}
    for event in reversed(events):
        if event.exit_code is not None:
            code = event.exit_code
        host = event.host or host
        output = event.final_output or output
        quotes[event.kind] = event.text

    headline = f"{who(events)} {end_text(code)}"
    advice = _advice_for_signal(code, host, has_stack=any(event.stack for event in events))
    notes = []
    if LogEventKind.HOST_OUT_OF_MEMORY in quotes:
        headline += f", as {host} ran out of memory"
        notes.append(f"The log says: {quotes[LogEventKind.HOST_OUT_OF_MEMORY]}")
        advice = "Ask for more memory, or use less: fewer loader workers, or sharded checkpoints."
    elif LogEventKind.FATAL in quotes:
        notes.append(f"Its last words: {quotes[LogEventKind.FATAL]}")
    elif code is None:
        notes.append(events[0].text)
    elif output and output.is_error and (code > 0 or code == -signal.SIGABRT):
        start, rest = _split_long(output.text)
        headline += f", after: {start}"
        if rest:
            notes.append(f"It goes on: {rest}")
        advice = _advice_for_output(output.text) or advice
    elif output:
        notes.append(f"The last output before that: {output.text}")
    if all(event.rank is None for event in events):
        notes.append("The log does not say which rank that was.")
    return Words(headline, advice, notes, nameless_rows(events))


def _advice_for_output(text: str) -> str:
    for part, advice in _ADVICE_FOR_OUTPUT.items():
        if part in text:
            return advice
    return ""


def _advice_for_signal(code: int | None, host: str, *, has_stack: bool) -> str:
    if code in (-signal.SIGKILL, None):
        return f"Look for the out-of-memory killer on {host}."
    if code == -signal.SIGBUS:
        return f"Check that /dev/shm is not full on {host}, and that no mapped file was cut short."
    if code in (-signal.SIGSEGV, -signal.SIGABRT) and not has_stack:
        return "Rerun with PYTHONFAULTHANDLER=1 to get the line."
    return ""


@words.register
def _stopped(stopped: Stopped, run: Run) -> Words:
    headline, advice = _how_it_was_stopped(stopped.event)
    notes = [f"The log says: {stopped.event.text}"]
    if stopped.silence:
        headline += f", after it had printed nothing for {stopped.silence / 60:.0f} minutes"
        advice = "It had most likely hung. A shorter timeout for the process group would say where."
    else:
        notes.append("The log shows no failure before that.")
    return Words(headline, advice, notes, nameless_rows([stopped.event]))


def _how_it_was_stopped(stop: LogEvent) -> tuple[str, str]:
    """Return a headline, and the advice for a job that was healthy until then."""
    reason = stop.values.get("reason")
    if reason in _TIME_LIMITS:
        advice = "Ask for more time, or save a checkpoint before the limit and resume from it."
        return "the job was stopped at its time limit", advice
    if reason:
        where = f" on {stop.host}" if stop.host else ""
        return f"the scheduler stopped the job: {reason.lower()}{where}", ""
    if stop.values.get("cancelled") == "JOB":
        return "the job was cancelled, as by scancel", ""
    if stop.exit_code == -signal.SIGINT:
        return "the job was interrupted with Ctrl-C or SIGINT", ""
    if stop.exit_code == -signal.SIGHUP:
        advice = "torchrun heeds SIGHUP even under nohup. Start it in tmux, or with setsid."
        return "the job was stopped by SIGHUP, as when its terminal closes", advice
    if stop.exit_code:
        return f"the job was stopped from outside, with {signal_name(-stop.exit_code)}", ""
    return "the job was stopped from outside", ""
