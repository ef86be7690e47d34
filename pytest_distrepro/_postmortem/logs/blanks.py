"""Turns the blanks of a recognised message into an entry's facts. `messages` lists their names."""

from __future__ import annotations

import re
import signal
from dataclasses import replace

from ..._model.events import Fingerprint, LogEventKind
from ..calls import MOST_RANKS, plain_dtype, plain_op
from .entries import LogEntry
from .speakers import optional_int

# The first word of each signal's description, as shells, Slurm and faulthandler print it.
_DESCRIPTIONS = {
    "killed": signal.SIGKILL,
    "terminated": signal.SIGTERM,
    "aborted": signal.SIGABRT,
    "segmentation": signal.SIGSEGV,
    "bus": signal.SIGBUS,
    "illegal": signal.SIGILL,
    "floating": signal.SIGFPE,
    "interrupt": signal.SIGINT,
    "keyboardinterrupt": signal.SIGINT,
    "hangup": signal.SIGHUP,
}
_FINGERPRINT = re.compile(
    r"Rank (?P<place>\d{1,9}) is running (?:inconsistent )?collective: CollectiveFingerPrint\("
    r"(?:SequenceNumber=(?P<number>\d{1,18}),? ?)?OpType=(?P<op>\w+)"
    r"(?:, TensorShape=\[(?P<shape>[\d, ]*)\], TensorDtypes=(?P<dtype>\w+))?"
)


def fill_in(entry: LogEntry, match: re.Match[str]) -> list[LogEntry]:
    """Fill in the entry. Return it, and a copy for each further task that the message is about."""
    event = entry.event
    blanks = {name: text.strip() for name, text in match.groupdict().items() if text is not None}

    for name in ("rank", "local", "pid"):
        if name in blanks:
            entry.speaker = entry.speaker._replace(**{name: int(blanks.pop(name))})  # type: ignore[arg-type]
    if "host" in blanks:
        entry.speaker = entry.speaker._replace(host=blanks.pop("host"))
    if "place" in blanks:
        entry.place = int(blanks.pop("place"))
    event.named = tuple(map(int, re.findall(r"\d{1,9}", blanks.pop("named", ""))))

    if "code" in blanks:
        event.exit_code = exit_code_of(int(blanks.pop("code")))
    if event.kind is LogEventKind.HOST_OUT_OF_MEMORY:
        event.exit_code = -signal.SIGKILL
    if "signal" in blanks:
        event.exit_code = _exit_code_of_signal(blanks.pop("signal"))
    if event.kind is LogEventKind.CALLS_DIFFER:
        _add_fingerprints(entry, match.string)

    tasks = _tasks(blanks.pop("tasks", ""))
    event.values = blanks
    copies = [entry, *(replace(entry, event=replace(event)) for _ in tasks[1:])]
    for copy, task in zip(copies, tasks, strict=False):
        copy.speaker = copy.speaker._replace(task=task)
    return copies


def exit_code_of(status: int) -> int:
    """Return a status as a negative signal, if that is what it stands for.

    A shell passes a child's signal on as 128 more, and `sys.exit(-9)` gives 256 less.
    """
    for number in _DESCRIPTIONS.values():
        if status in (128 + number, 256 - number) and status != 255:
            return -number
    return status


def _exit_code_of_signal(text: str) -> int | None:
    name = text.removeprefix("Signals.")
    if name.isdigit():
        return -int(name)
    first_word = re.split(r"\W", name.lower())[0]
    found = signal.Signals.__members__.get(name) or _DESCRIPTIONS.get(first_word)
    return -int(found) if found else None


def _tasks(listed: str) -> list[int]:
    """Return the numbers in a list such as "0-3,7"."""
    tasks: list[int] = []
    for first, last in re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", listed):
        tasks += range(int(first), min(int(last or first), MOST_RANKS) + 1)
    return tasks[:MOST_RANKS]


def _add_fingerprints(entry: LogEntry, text: str) -> None:
    """The speaker's own call comes first. The ranks are counted within the group."""
    for found in _FINGERPRINT.finditer(text):
        number, op = optional_int(found["number"]), plain_op(found["op"])
        dtype = found["dtype"] and plain_dtype(found["dtype"])
        call = Fingerprint(number, op, found["shape"], dtype)
        entry.event.fingerprints[int(found["place"])] = call
    entry.place = next(iter(entry.event.fingerprints), None)
