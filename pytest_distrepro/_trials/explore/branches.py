"""Finds the line at which two ranks parted, and the read that decided it.

The two ranks' lines are followed side by side. Where they differ, the rank that is earlier in the
source is moved on, until both are on the same line again:

    if rank == 0:            # They differ after this line, and meet again at the next `if`.
        log(loss)            # Neither has communicated in between, so that is harmless.
    if loss.isnan():         # They differ after this line, and meet again at the top of the loop.
        continue             # One has made a call in between that the other has not,
    loss.backward()          # so this is where they parted.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._model.findings import Finding, Section, Site, Topic
from ..._model.reads import POSSIBLE_EVENTS, Branch, Line, Mark, Read, Step
from ..._model.records import TRANSFERS, Collective, Stack
from ..._model.run import Run
from ..._record.stacks import frame_at
from .survey import ReadSurvey
from .syntax import ASKS_FOR_RANK, statement_at

_RETURNED = math.inf  # The order of a frame that is being left.
_LONGEST_SLICE = 2000  # How many lines before a branch are searched for the read behind it.


class _FramePosition(NamedTuple):
    """Where one frame is. A loop's first line is ordered after its body when it comes again."""

    order: float
    line: Line


class _PathMoment(NamedTuple):
    """A rank at the start of a statement. Two ranks are at one place if their positions agree."""

    positions: tuple[_FramePosition, ...]  # The outermost frame's comes first.
    calls: int  # How many the rank had issued before this line.
    step: int  # Its index among the rank's steps.

    @property
    def stack(self) -> Stack:
        return tuple(frame_at(*position.line) for position in self.positions)


class _Path:
    """The lines that one rank ran, and those of its calls that the other rank should make too."""

    def __init__(self, survey: ReadSurvey, rank: int, other: int) -> None:
        self.rank = rank
        self.steps = survey.steps[rank]
        self.moments = list(_moments(self.steps))
        self.functions = {_function(moment.positions[-1]) for moment in self.moments}
        self.calls = _shared_calls(survey.run, rank, other)

    def calls_between(self, first: int, last: int) -> list[tuple[object, ...]]:
        """Describe the calls from one moment up to another, which may lie past the end."""
        start = self.moments[first].calls
        end = self.moments[last].calls if last < len(self.moments) else float("inf")
        signatures = []
        for index, call in self.calls.items():
            if start <= index < end:
                signatures.append(_signature(call))
        return signatures

    def cut_after(self, call: int) -> None:
        self.moments = [moment for moment in self.moments if moment.calls <= call]
        self.calls = {index: each for index, each in self.calls.items() if index <= call}


class Parting(NamedTuple):
    """The sections that a finding gains. Each is None if it could not be found."""

    read: Section | None
    branch: Section | None


def parting_of(survey: ReadSurvey, finding: Finding, odd: int | None = None) -> Parting:
    """Compare the rank that `finding` blames, or the `odd` one, with a rank that differs."""
    odd, usual = _pair(survey.run, finding, odd)
    one, other = _Path(survey, odd, usual), _Path(survey, usual, odd)
    is_of_size = _cut_at_conflict(one, other)
    places, is_certain = _last_divergence(one, other)
    branch = None
    ends = [(one, len(one.moments) - 1), (other, len(other.moments) - 1)]
    if places and (is_certain or not is_of_size):
        sites = (_branch_site(one, places[0]), _branch_site(other, places[1]))
        branch = Section(sites, topic=Topic.BRANCH if is_certain else Topic.LAST_BRANCH)
        at_branch = [(one, places[0] - 1), (other, places[1] - 1)]
        ends = at_branch if is_certain else at_branch + ends
    for path, end in ends:
        if read := _read_behind(survey, path, end):
            return Parting(Section((Site(path.rank, read, read.stack),), topic=Topic.READ), branch)
    return Parting(None, branch)


def _pair(run: Run, finding: Finding, odd: int | None) -> tuple[int, int]:
    """Return the odd rank, and the last rank whose calls are not the same as that one's."""
    histories = []
    for log in run.ranks:
        histories.append(tuple((*_signature(call), call.stack) for call in log.records))
    if odd is None:
        counts = Counter(histories)
        rarest = min(reversed(range(len(histories))), key=lambda rank: counts[histories[rank]])
        odd = next(iter(finding.culprits), rarest)
    involved = {site.rank for site in finding.sites}
    others = [rank for rank in range(len(histories)) if rank != odd]
    return odd, max(others, key=lambda r: (r in involved, histories[r] != histories[odd], r))


def _shared_calls(run: Run, rank: int, other: int) -> dict[int, Collective]:
    calls = {}
    for index, record in enumerate(run.ranks[rank].records):
        if record.op not in TRANSFERS and other in run.groups[record.group].ranks:
            calls[index] = record
    return calls


def _signature(call: Collective) -> tuple[object, ...]:
    """Return what must be equal in a call on two ranks."""
    has_own_sizes = call.splits is not None or call.op in ("gather", "scatter")
    size = None if has_own_sizes else call.numel_in
    return call.op, call.group, call.dtype, size


def _cut_at_conflict(one: _Path, other: _Path) -> bool:
    """Drop all after the first calls that differ. Return whether only their sizes do."""
    for (index, call), (other_index, other_call) in zip(
        one.calls.items(), other.calls.items(), strict=False
    ):
        if _signature(call) != _signature(other_call):
            one.cut_after(index)
            other.cut_after(other_index)
            is_same_call = (call.op, call.stack) == (other_call.op, other_call.stack)
            return is_same_call and call.unit == other_call.unit
    return False


def _moments(steps: Sequence[Step]) -> Iterator[_PathMoment]:
    """Yield a moment for each statement that a rank began, and for each return.

    When Python comes back to the first line of a loop or a `with`, that line gets an order just
    past the end of its body. A rank that took a `continue` then counts as ahead of one that is
    still in the body. Of nested statements that end on one line, the longer gets the later order.
    """
    frames: list[_FramePosition | None] = []
    calls = 0
    for index, step in enumerate(steps):
        if step is Mark.CALL:
            calls += 1
        elif step is Mark.ENTER:
            frames.append(None)
        elif step is Mark.LEAVE and frames:
            if last := frames[-1]:
                frames[-1] = last._replace(order=_RETURNED)
                yield _PathMoment(tuple(filter(None, frames)), calls, index)
            frames.pop()
        elif isinstance(step, Line) and frames:
            statement = statement_at(step.file, step.line)
            before = frames[-1]
            if before and before.line.line == statement.line:
                continue  # This is another line of the same statement.
            order: float = statement.line
            if before and statement.line < before.line.line <= statement.last_line:
                order = statement.last_line + 1 - 1 / (2 + statement.last_line - statement.line)
            frames[-1] = _FramePosition(order, step._replace(line=statement.line))
            yield _PathMoment(tuple(filter(None, frames)), calls, index)


def _last_divergence(one: _Path, other: _Path) -> tuple[tuple[int, int] | None, bool]:
    """Return the moments at which the paths first differ in a way that changes their calls.

    Also return whether there is such a place. If there is none, a difference took effect later,
    through a flag or the autograd graph, and the last one that asks for no rank is returned.
    """
    i = j = 0
    last = None
    while i < len(one.moments) and j < len(other.moments):
        if one.moments[i].positions == other.moments[j].positions:
            i, j = i + 1, j + 1
            continue
        start = i, j
        i, j = _meeting(one, other, i, j)
        if not all(start):
            continue
        if one.calls_between(start[0] - 1, i) != other.calls_between(start[1] - 1, j):
            return start, True
        if not ASKS_FOR_RANK.search(one.moments[start[0] - 1].stack[-1].code):
            last = start
    if 0 < i == len(one.moments) or 0 < j == len(other.moments):
        return last, False
    return None, False


def _meeting(one: _Path, other: _Path, i: int, j: int) -> tuple[int, int]:
    """Return the moments at which two paths are on one line again, or else their ends."""
    while i < len(one.moments) and j < len(other.moments):
        ours, theirs = one.moments[i].positions, other.moments[j].positions
        if ours == theirs:
            return i, j
        if _is_earlier(ours, theirs, one, other):
            i += 1
        else:
            j += 1
    return len(one.moments), len(other.moments)


def _is_earlier(
    ours: Sequence[_FramePosition], theirs: Sequence[_FramePosition], one: _Path, other: _Path
) -> bool:
    """Return whether `one`, which is at `ours`, should be moved on to catch up with `other`.

    The outermost frame that differs decides. A function that only one rank ever runs, such as a
    callback of rank 0's, has no line to meet at, so the rank that is in it moves on.
    """
    for our_frame, their_frame in zip(ours, theirs, strict=False):
        if our_frame == their_frame:
            continue
        if _function(our_frame) not in other.functions:
            return True
        if _function(their_frame) not in one.functions:
            return False
        return our_frame < their_frame
    return len(ours) < len(theirs)


def _function(position: _FramePosition) -> tuple[str, str]:
    return position.line.file, position.line.function


def _branch_site(path: _Path, place: int) -> Site:
    following = path.moments[place]
    next_line = None if following.positions[-1].order == _RETURNED else following.stack[-1]
    # If a function has just returned, the line that called it is the one that branches.
    stack = path.moments[place - 1].stack[: len(following.positions)]
    return Site(path.rank, Branch(next_line), stack)


def _read_behind(survey: ReadSurvey, path: _Path, end: int) -> Read | None:
    """Return the latest read that the statement of moment `end` depends on.

    A statement is taken to depend on the last one before it that assigns a name which it uses.
    """
    if end < 0:
        return None
    moments = path.moments[max(0, end - _LONGEST_SLICE) : end + 1]
    lines: set[tuple[str, int]] = set()
    wanted: set[str] = set()
    for moment in reversed(moments):
        file, line, _ = moment.positions[-1].line
        statement = statement_at(file, line)
        if not lines or not wanted.isdisjoint(statement.assigns):
            lines.add((file, line))
            wanted = (wanted - statement.assigns) | statement.uses

    stop = len(path.steps)
    if end + 1 < len(path.moments):
        stop = path.moments[end + 1].step
    for step in reversed(path.steps[moments[0].step : stop]):
        if not isinstance(step, Read) or step.kind in POSSIBLE_EVENTS:
            continue
        places = {(frame.file, statement_at(*frame[:2]).line) for frame in step.stack}
        if not lines.isdisjoint(places) and survey.free_sources(path.rank, step):
            return step
    return None
