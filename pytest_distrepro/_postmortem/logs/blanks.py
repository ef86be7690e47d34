"""Turns the blanks of a recognised message into an event's facts."""

from __future__ import annotations

import re
import signal
from dataclasses import replace

from ..._model.events import Fingerprint, Sign
from ..calls import MOST_RANKS, plain_dtype, plain_op
from .facts import Said
from .speakers import optional_int

# As shells, Slurm and faulthandler spell them.
_DESCRIPTIONS = {
    "killed": signal.SIGKILL,
    "terminated": signal.SIGTERM,
    "aborted": signal.SIGABRT,
    "segmentation": signal.SIGSEGV,
    "bus": signal.SIGBUS,
    "illegal": signal.SIGILL,
    "floating": signal.SIGFPE,
    "interrupt": signal.SIGINT,
    "hangup": signal.SIGHUP,
}
_FINGERPRINT = re.compile(
    r"Rank (?P<place>\d{1,9}) is running (?:inconsistent )?collective: CollectiveFingerPrint\("
    r"(?:SequenceNumber=(?P<number>\d{1,18}),? ?)?OpType=(?P<op>\w+)"
    r"(?:, TensorShape=\[(?P<shape>[\d, ]*)\], TensorDtypes=(?P<dtype>\w+))?"
)


def filled_in(said: Said, match: re.Match[str]) -> list[Said]:
    """`said` itself, and a copy for each further task that the message is about."""
    event = said.event
    blanks = {name: text.strip() for name, text in match.groupdict().items() if text is not None}
    numbers = {name: int(blanks.pop(name)) for name in ("rank", "local", "pid") if name in blanks}
    said.speaker = said.speaker._replace(
        rank=numbers.get("rank", said.speaker.rank),
        local=numbers.get("local", said.speaker.local),
        pid=numbers.get("pid", said.speaker.pid),
        host=blanks.pop("host", said.speaker.host),
    )
    if "place" in blanks:
        said.place = int(blanks.pop("place"))
    event.named = tuple(map(int, re.findall(r"\d{1,9}", blanks.pop("named", ""))))
    if "code" in blanks:
        event.exit_code = unwrapped(int(blanks.pop("code")))
    if event.sign is Sign.HOST_OUT_OF_MEMORY:
        event.exit_code = -signal.SIGKILL
    if "signal" in blanks:
        event.exit_code = _signal_code(blanks.pop("signal"))
    if event.sign is Sign.CALLS_DIFFER:
        _add_fingerprints(said, match.string)
    tasks = _tasks(blanks.pop("tasks", ""))
    event.values = blanks
    copies = [said, *(replace(said, event=replace(event)) for _ in tasks[1:])]
    for each, task in zip(copies, tasks, strict=False):
        each.speaker = each.speaker._replace(task=task)
    return copies


def unwrapped(status: int) -> int:
    """A shell passes a child's signal on as 128 more, and `sys.exit(-9)` as 256 less."""
    for number in _DESCRIPTIONS.values():
        if status in (128 + number, 256 - number) and status != 255:
            return -number
    return status


def _signal_code(text: str) -> int | None:
    name = text.removeprefix("Signals.")
    if name.isdigit():
        return -int(name)
    first_word = re.split(r"\W", name.lower())[0]
    found = signal.Signals.__members__.get(name) or _DESCRIPTIONS.get(first_word)
    return -int(found) if found else None


def _tasks(listed: str) -> list[int]:
    tasks: list[int] = []
    for first, last in re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", listed):
        tasks += range(int(first), min(int(last or first), MOST_RANKS) + 1)
    return tasks[:MOST_RANKS]


def _add_fingerprints(said: Said, text: str) -> None:
    """The speaker's call comes first. The keys count within the group."""
    for found in _FINGERPRINT.finditer(text):
        dtype = found["dtype"] and plain_dtype(found["dtype"])
        call = Fingerprint(
            optional_int(found["number"]), plain_op(found["op"]), found["shape"], dtype
        )
        said.event.fingerprints[int(found["place"])] = call
    said.place = next(iter(said.event.fingerprints), None)
