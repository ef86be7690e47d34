"""Decides which answers to change, and which of them can share a rerun.

A line is tried once or twice, however many steps the program takes. Changes at different sources
share a rerun, since most of them steer no collective. The user's own lines come first.
"""

from __future__ import annotations

import linecache
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..._model.frames import is_library, own_frames
from ..._model.reads import PRAGMA, Answer, Change, Read, ReadKind, Source
from ..._model.records import Frame, Stack
from .survey import ReadSurvey
from .syntax import branches_on_rank, communicates, handlers_at, statement_at

# These libraries read the clock and the disk only to show or store what they are given.
_DISPLAYS = re.compile(r"-packages/(tqdm|rich|tensorboard|tensorboardX|wandb)/")
_ANY_ERROR = frozenset({"Exception", "BaseException"})
_OS_ERROR = frozenset({"OSError", "IOError", "EnvironmentError"})
# For each error that can be injected, the names that catch it, besides those that catch anything.
_CAUGHT_AS = {
    (ReadKind.ALLOCATION, "", Answer.HAPPENS): {"OutOfMemoryError", "RuntimeError"},
    (ReadKind.IO, "OSError", Answer.HAPPENS): _OS_ERROR,
    (ReadKind.IO, "OSError", Answer.MISSING): {"FileNotFoundError"},
    (ReadKind.IO, "JSONDecodeError", Answer.HAPPENS): {"JSONDecodeError", "ValueError"},
    (ReadKind.IO, "UnpicklingError", Answer.HAPPENS): {"UnpicklingError", "PickleError"},
}
# These are meant to upset the flow of the program, and would hide what shares their rerun.
_TRIED_ALONE = (ReadKind.LOADER, ReadKind.SIGNAL, ReadKind.ALLOCATION, ReadKind.IO)
# Early stopping acts only on several results in a row, so these answers are given from then on.
_LASTING = (Answer.LARGE, Answer.LOW, Answer.ALL_EQUAL, Answer.NONE_EQUAL)
_CLOCK_JUMPS = 3
_MOST_SOURCES_IN_LIBRARY = 2  # The newest are kept. Each costs several reruns.


class Candidate(NamedTuple):
    """A change to try, and the read that it is meant for."""

    read: Read
    source: Source
    change: Change
    line: Frame  # The line that decides: the read's, or for an error the one in the `try`.


Batch = list[Candidate]


class _Visit(NamedTuple):
    read: Read
    source: Source
    line: Frame


class RerunPlan(NamedTuple):
    batches: list[Batch]  # The reruns to begin with, the most promising first.
    changes: dict[Frame, set[Change]]  # By the line that they are for. Lines may share one.


def plan(survey: ReadSurvey) -> RerunPlan:
    """Choose the changes to try, and sort them into reruns.

    A read is changed on the last rank that made it. The user's own lines come first, then those of
    libraries, and then the user's lines again on rank 0, where the code asks which rank it is on.
    A library's files come last, since a change there mostly ends the run before it has trained.
    """
    own: Batch = []
    library: Batch = []
    on_first_rank: Batch = []
    library_files: Batch = []
    for by_rank in _visits(survey).values():
        last = max(by_rank)
        read, _, line = by_rank[last][0]
        if is_library(line.file) and read.kind in (ReadKind.FILE, ReadKind.IO):
            if _is_near_communication(line, read.stack):
                library_files += _candidates(survey, last, by_rank[last])
            continue
        if is_library(line.file):
            library += _candidates(survey, last, by_rank[last])
            continue
        own += _candidates(survey, last, by_rank[last])
        # Programs give rank 0 decisions of its own, which a change on another rank never reaches.
        if last != 0 and 0 in by_rank and any(map(branches_on_rank, own_frames(read.stack))):
            on_first_rank += _candidates(survey, 0, by_rank[0])

    planned = RerunPlan([], defaultdict(set))
    seen: set[Change] = set()
    for candidates in (own, library, on_first_rank, library_files):
        fresh = []
        for candidate in reversed(candidates):  # The later read of a source tells more.
            planned.changes[candidate.line].add(candidate.change)
            if candidate.change not in seen:
                seen.add(candidate.change)
                fresh.append(candidate)
        planned.batches.extend(_batched(reversed(fresh)))
    return planned


def _visits(survey: ReadSurvey) -> dict[object, dict[int, list[_Visit]]]:
    """Sort what could be changed by the thing that is to be tried, and then by rank."""
    visits: dict[object, dict[int, list[_Visit]]] = defaultdict(lambda: defaultdict(list))
    is_wanted: dict[int, bool] = {}  # By the read's site.
    for rank in survey.everyone:
        for read in survey.reads(rank):
            if read.point.site not in is_wanted:
                is_wanted[read.point.site] = _may_steer(read)
            if not is_wanted[read.point.site]:
                continue
            sources = survey.free_sources(rank, read)
            if is_library(read.stack[-1].file):
                sources = sources[-_MOST_SOURCES_IN_LIBRARY:]
            for source in sources:
                if read.kind not in (ReadKind.ALLOCATION, ReadKind.IO):
                    key = read.point.site, source.point.site, source.is_exchanged
                    visits[key][rank].append(_Visit(read, source, read.stack[-1]))
                    continue
                for answer in source.answers:
                    # One error is enough for each line that has a handler around it.
                    line = _line_that_catches(read, answer)
                    if line and not visits[line, read.name, answer][rank]:
                        visit = _Visit(read, source._replace(answers=(answer,)), line)
                        visits[line, read.name, answer][rank].append(visit)
    return visits


def _may_steer(read: Read) -> bool:
    own = own_frames(read.stack)[-1]
    if PRAGMA in linecache.getline(own.file, own.line):
        return False
    frame = read.stack[-1]
    if _DISPLAYS.search(frame.file):
        return False
    is_number = read.kind in (ReadKind.VALUE, ReadKind.CLOCK, ReadKind.MEMORY)
    if is_number and not is_library(frame.file):
        return not statement_at(frame.file, frame.line).only_prints
    return True


def _is_near_communication(line: Frame, stack: Stack) -> bool:
    """Return whether a library's function, or its caller, could act on a file with a collective.

    Loading a model or a dataset looks at a hundred files, deep in code that knows of no ranks.
    """
    frames = stack[: stack.index(line) + 1]
    functions = [frame for frame in frames if not frame.function.endswith(("comp>", "genexpr>"))]
    return any(not is_library(frame.file) or communicates(frame) for frame in functions[-2:])


def _line_that_catches(read: Read, answer: Answer | float) -> Frame | None:
    """Return the line in whose `try` an error would be caught, or None if it would fail loudly.

    A library's catch-all around a file is passed over: those are many, and guard optional extras.
    """
    assert isinstance(answer, Answer)
    names = _CAUGHT_AS[read.kind, read.name, answer]
    for frame in reversed(read.stack):
        in_library = is_library(frame.file)
        for handler in handlers_at(frame):
            is_named = not handler.catches.isdisjoint(names)
            if not is_named and handler.catches.isdisjoint(_ANY_ERROR):
                continue
            if handler.only_raises or (in_library and handler.ends_in_raise):
                break
            if is_named:
                return frame
            is_passed_over = answer is Answer.MISSING or (in_library and read.kind is ReadKind.IO)
            if is_passed_over:
                return None
            return frame
    return None


def _candidates(survey: ReadSurvey, rank: int, visits: Sequence[_Visit]) -> Iterator[Candidate]:
    distinct = list({visit.source.point: visit for visit in reversed(visits)}.values())
    distinct.sort(key=lambda visit: visit.source.point.visit)
    first = distinct[0]
    second = distinct[1] if len(distinct) > 1 else first
    middle = distinct[len(distinct) // 2]

    def candidate(visit: _Visit, answer: Answer | float, times: int = 1) -> Candidate:
        site, number = visit.source.point
        ranks = survey.changing_with(rank, visit.source.point)
        if not survey.is_always_changed_with(ranks, site):
            times = 1
        change = Change(ranks, site, range(number, number + times), answer)
        return Candidate(visit.read, visit.source, change, visit.line)

    kind = first.read.kind
    is_of_tensor = kind in (ReadKind.VALUE, ReadKind.SIZE)
    found = []
    for answer in dict.fromkeys(first.source.answers):
        if is_of_tensor and answer in _LASTING:
            found.append(candidate(second, answer, sys.maxsize // 2))
        elif kind is ReadKind.CLOCK:
            found.append(candidate(first, answer, _CLOCK_JUMPS))
        elif kind is ReadKind.LOADER:
            found.append(candidate(second, answer))
        else:
            found.append(candidate(first, answer))
    yield from found

    # A second try, for programs that compare with what they have seen before.
    if is_of_tensor and Answer.LARGE in first.source.answers and len(distinct) > 2:
        yield candidate(distinct[-1], Answer.LARGE)
    if kind in (ReadKind.SIGNAL, ReadKind.FILE, ReadKind.MEMORY):
        yield candidate(middle, middle.source.answers[0])
    # What a rank has received can take an extreme only if all the senders do.
    if first.source.is_exchanged:
        for each in found:
            yield each._replace(change=each.change._replace(ranks=survey.everyone))


def _batched(candidates: Iterable[Candidate]) -> list[Batch]:
    """Put each candidate into the first batch that has none for the same source or read."""
    shared: list[Batch] = []
    alone: list[Batch] = []
    for candidate in candidates:
        if candidate.read.kind in _TRIED_ALONE and not is_library(candidate.line.file):
            alone.append([candidate])
            continue
        for batch in shared:
            if not any(_clash(candidate, other) for other in batch):
                batch.append(candidate)
                break
        else:
            shared.append([candidate])
    return [*shared[:1], *alone, *shared[1:]]


def _clash(one: Candidate, other: Candidate) -> bool:
    return one.change.site == other.change.site or one.read.point.site == other.read.point.site
