"""Words for hangs that have not happened yet, and for the reads behind a hang."""

from __future__ import annotations

import math
import re

from ..._analysis.latent import LatentHang, NotExplored
from ..._model.findings import MISMATCHES, Site
from ..._model.frames import is_library, own_frames
from ..._model.reads import PRAGMA, Answer, Branch, Read, ReadKind
from ..._model.records import Collective, Meeting, Stack
from ..._model.run import Run
from ..._model.text import place_text, ranks_text
from ..phrases import ranks_do
from .words import Words, words

_ASSIGNED = re.compile(r"([\w.]+)(\[.*\])? *[-+*/]?=(?!=)")
_READS = {
    ReadKind.VALUE: "reads a tensor's value",
    ReadKind.SIZE: "gets a size that follows from data",
    ReadKind.CLOCK: "reads its own clock",
    ReadKind.FILE: "looks at a file",
    ReadKind.MEMORY: "reads its own memory",
    ReadKind.RANDOM: "draws a random number",
    ReadKind.LOADER: "asks its stream for a batch",
    ReadKind.SIGNAL: "has a handler for {name}",
    ReadKind.ALLOCATION: "runs out of memory",
    ReadKind.IO: "gets {name}",
}
# What follows the rank in "if rank 2 ...", in the singular and the plural.
_EVENTS = {
    (ReadKind.CLOCK, Answer.LATER): ("reads a later time", "read a later time"),
    (ReadKind.FILE, Answer.HAPPENS): ("alone finds {name}", "alone find {name}"),
    (ReadKind.FILE, Answer.MISSING): ("does not find {name}", "do not find {name}"),
    (ReadKind.FILE, Answer.LATER): ("sees a newer {name}", "see a newer {name}"),
    (ReadKind.FILE, Answer.LOW): ("lists one file fewer", "list one file fewer"),
    (ReadKind.MEMORY, Answer.SCARCE): ("has almost no memory free", "have almost no memory free"),
    (ReadKind.MEMORY, Answer.HALVED): ("has half the free memory", "have half the free memory"),
    (ReadKind.MEMORY, Answer.LARGE): ("uses more memory", "use more memory"),
    (ReadKind.RANDOM, Answer.LOWEST): ("draws a low number", "draw a low number"),
    (ReadKind.RANDOM, Answer.HIGHEST): ("draws a high number", "draw a high number"),
    (ReadKind.LOADER, Answer.HAPPENS): ("runs out of data first", "run out of data first"),
    (ReadKind.SIGNAL, Answer.HAPPENS): ("is first to handle {name}", "are first to handle {name}"),
    (ReadKind.ALLOCATION, Answer.HAPPENS): ("runs out of memory", "run out of memory"),
    (ReadKind.IO, Answer.HAPPENS): ("alone gets {name}", "alone get {name}"),
    (ReadKind.IO, Answer.MISSING): ("alone misses a file", "alone miss a file"),
}
_REDUCE = "all_reduce the flag with ReduceOp.MAX, so that every rank takes the same branch"
_ON_RANK_0 = "Decide on rank 0, and broadcast the decision."
_ADVICE = {
    ReadKind.VALUE: (
        "Reduce the value or the flag before you branch on it. If it sets a count or a size, agree"
        " on the largest with all_reduce and ReduceOp.MAX."
    ),
    ReadKind.SIZE: (
        "Make the same calls whatever the size is. Exchange the sizes and pad to the largest, or"
        " run an empty batch through the same modules and multiply its result by zero."
    ),
    ReadKind.CLOCK: f"No two clocks pass a deadline together. {_ON_RANK_0} Or count steps instead.",
    ReadKind.FILE: f"Nodes see a file at different times, or not at all. {_ON_RANK_0}",
    ReadKind.MEMORY: "Agree on the least free memory, with all_reduce and ReduceOp.MIN.",
    ReadKind.RANDOM: f"Draw from a generator that has the same seed on every rank. {_ON_RANK_0}",
    ReadKind.LOADER: f"Before each step, note whether the stream has ended, and {_REDUCE}.",
    ReadKind.SIGNAL: f"Let the handler only set a flag. After each step, {_REDUCE}.",
    ReadKind.ALLOCATION: (
        f"Set a flag in the handler. Before the next collective, {_REDUCE}. If the block itself"
        " communicates, let the error end the job."
    ),
    ReadKind.IO: f"Set a flag in the handler and {_REDUCE}, or put other data in place of the bad.",
}
_NAN_ADVICE = f"Before you skip a step, {_REDUCE}. Or run the step with a zero loss."


def read_text(read: Read) -> str:
    return _READS[read.kind].format(name=read.name)


def branch_text(branch: Branch) -> str:
    if branch.next_line is None:
        return "left the function"
    return f"went on to {place_text(branch.next_line)}"


def injection_text(latent: LatentHang) -> str:
    """Say exactly what a rerun changed, for the note that every injection gets."""
    visits, place = latent.applied.change.visits, _place(latent.source.stack)
    if latent.read.kind is ReadKind.SIGNAL:
        return f"a call of the handler for {latent.read.name}, between two collectives"
    when = f"on visit {visits[0]}"
    if len(visits) > 1:
        when = f"from visit {visits[0]} on"
    if latent.read.kind is ReadKind.CLOCK:
        return f"jumps of the clock by 11 days, at {place}, {when}"
    if event := _event(latent, plural=False):
        return f"an answer by which it {event}, at {place}, {when}"
    return f"{_value(latent)} throughout a tensor at {place}, {when}"


def _place(stack: Stack) -> str:
    return place_text(own_frames(stack)[-1]) if stack else "a line of torch's"


def _event(latent: LatentHang, *, plural: bool) -> str | None:
    """Say what happened to the rank, or return None if a tensor was changed."""
    forms = _EVENTS.get((latent.read.kind, latent.applied.change.answer))  # type: ignore[arg-type]
    return forms and forms[plural].format(name=latent.read.name)


def _subject(latent: LatentHang) -> str:
    """Name the changed tensor after the variable that its line assigns."""
    stack = own_frames(latent.source.stack)
    assigned = stack and _ASSIGNED.match(stack[-1].code)
    return f"`{assigned[1]}`" if assigned else "a tensor"


def _value(latent: LatentHang) -> str:
    value = latent.applied.value or 0
    if isinstance(value, bool):
        return str(value)
    return "NaN" if math.isnan(value) else f"{value:g}"


@words.register
def _latent_hang(latent: LatentHang, run: Run) -> Words:
    ranks = latent.ranks
    if event := _event(latent, plural=len(ranks) > 1):
        condition = f"{ranks_text(ranks)} {event} at {_place(latent.read.stack)}"
    else:
        who = "every rank" if len(ranks) == run.size else ranks_text(ranks)
        condition = (
            f"{_subject(latent)} is {_value(latent)} on {who} at {_place(latent.source.stack)}"
        )
    advice = _ADVICE[latent.read.kind]
    if latent.applied.change.answer is Answer.NAN and latent.read.kind is ReadKind.VALUE:
        advice = _NAN_ADVICE
    if latent.applied.change.answer is Answer.MISSING:
        advice = _ADVICE[ReadKind.FILE]
    notes = [
        "The program passed as it is. With this one change it was run twice, and both runs ended"
        f" in {latent.hang.kind}."
    ]
    if note := _library_note(latent.read.stack):
        notes.append(note)
    return Words(f"if {condition}, {_consequence(latent)}", advice, notes)


def _library_note(stack: Stack) -> str | None:
    """Say where a read is that the user cannot edit, and how to pass over it."""
    if not stack or not is_library(stack[-1].file):
        return None
    note = f"The read is in a library, at {place_text(stack[-1])}."
    caller = own_frames(stack)[-1]
    if not is_library(caller.file):
        note += f" To pass over it, add the comment `# {PRAGMA}` at {place_text(caller)}."
    return note


def _consequence(latent: LatentHang) -> str:
    calls: list[Site] = []
    for site in latent.hang.sites:
        if isinstance(site.act, Collective | Meeting) and site.stack:
            calls.append(site)
    calls = [site for site in calls if site.rank not in latent.ranks] or calls
    if not calls:
        return "the job hangs"
    place = _place(calls[0].stack)
    if latent.hang.kind in MISMATCHES:
        return f"the ranks' calls no longer match at {place}"
    waiting = [site.rank for site in calls if _place(site.stack) == place]
    return f"{ranks_do(waiting, 'waits')} for ever at {place}"


@words.register
def _not_explored(found: NotExplored, run: Run) -> Words:
    return Words(
        "the program passed, and was not explored",
        "Exploring needs a program that passes every time, also without torch.compile.",
        [f"The run that was to log its reads failed: {found.reason}."],
    )
