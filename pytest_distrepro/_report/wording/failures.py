"""Words for ranks that did not get to their end."""

from __future__ import annotations

import re
import signal
from collections import defaultdict

from ..._analysis.rules.not_checked import Unrecorded
from ..._analysis.rules.rank_crash import Crash
from ..._analysis.rules.rank_error import Raised
from ..._model.findings import Finding, State
from ..._model.run import Run
from ..._model.text import ranks_text
from ..phrases import ranks_do, sentence
from .log_events import end_text
from .words import Words, words

_MOST_MESSAGES = 5
# What to do about an exception of torch's, by words from its message.
_ADVICE = {
    "default process group twice": (
        "The default group is ready in a dist test. To make it yourself, pass init=False."
    ),
    "No backend type associated with device type cpu": (
        "NCCL carries only GPU tensors. Move the tensor to the rank's GPU, which in a test is"
        ' dist_world.device, or make the call on a group from new_group(backend="gloo"). A test'
        ' that is meant for CPUs can say backend="gloo".'
    ),
    "A CPU backend must be enabled for async save": (
        'Pass async_save a process_group from new_group(backend="gloo").'
    ),
    "not safe to split any process groups": (
        "Pass device_id to init_process_group. In a test, make that call yourself, with init=False."
    ),
}
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")


@words.register
def _crash(crash: Crash, run: Run) -> Words:
    code = crash.exit_code
    who = ranks_text(crash.culprits)
    if run.ranks[crash.culprits[0]].exit_code is None:  # Only its parent has seen how.
        return Words(
            f"{who} died without a word", "SIGKILL does that: look for the out-of-memory killer."
        )
    headline = f"{who} {end_text(code)} before the test was over"
    if code == -signal.SIGKILL and not crash.asked_for:
        advice = "Nothing in the rank asked for that. Look for the out-of-memory killer."
        return Words(headline, advice)
    return Words(headline)


@words.register
def _raised(raised: Raised, run: Run) -> Words:
    who = ranks_text(raised.failures)
    failure = next(iter(raised.failures.values()))
    if ours := failure.finding:
        return Words(ours.headline, ours.advice, ours.notes, ours.details, ours.sections)
    if failure.verb != "fail":
        return Words(
            f"only {who} called {failure.verb}: {failure.message}",
            f"A test that did not run on every rank has not passed: {failure.verb} on all.",
        )

    # Messages that differ only in an object's address are the same.
    variants: dict[str, list[int]] = defaultdict(list)
    for rank, each in raised.failures.items():
        variants[_ADDRESS.sub("0x...", each.message)].append(rank)
    others = list(variants.items())[1:_MOST_MESSAGES]
    notes = [f"On {ranks_text(ranks)}: {_first_line(message)}" for message, ranks in others]
    if len(variants) > _MOST_MESSAGES:
        notes.append(f"... and {len(variants) - _MOST_MESSAGES} more messages.")

    advice = _advice_for(failure.message)
    if run.virtual and failure.type_name == "OutOfMemoryError":
        notes = []  # The ranks' messages are long, and differ only in their figures.
        advice = "To learn how much the job needs, run it again with a larger --gpu-memory."
    when = "" if failure.when == "call" else f" in {failure.when}"
    summary = _first_line(failure.message) or "an exception"
    details = [failure.traceback] if failure.traceback else []
    return Words(f"{summary} (on {who}{when})", advice, notes, details)


@words.register
def _unrecorded(found: Unrecorded, run: Run) -> Words:
    return Words(
        f"not every call was checked: on {ranks_text(found.ranks)}, {found.reason}",
        "The program went on without the recorder. This says nothing against the program.",
    )


def first_tracebacks(finding: Finding, run: Run) -> list[str]:
    """Return the traceback of the first exception that came before a finding, if there is one."""
    exceptions = {}
    for site in finding.sites:
        if site.act is not State.RAISED_EARLIER:
            continue
        if exception := run.ranks[site.rank].pending_exception:
            exceptions[site.rank] = exception
    if not exceptions:
        return []

    first = next(iter(exceptions.values()))
    alike = [rank for rank, exception in exceptions.items() if exception.stack == first.stack]
    lead = f"{ranks_do(alike, 'was', 'were')} still handling this exception"
    if first.when == "thread":
        lead = f"{ranks_text(alike)} had lost a thread to this exception"
    return [f"{sentence(lead)}\n{first.traceback}"]


def _advice_for(message: str) -> str:
    for part, advice in _ADVICE.items():
        if part in message:
            return advice
    return ""


def _first_line(message: str) -> str:
    return message.strip().partition("\n")[0]
