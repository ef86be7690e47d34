"""The random search: each new bug among the drawn cases is shrunk, an axis at a time.

Hypothesis's own shrinker takes hundreds of examples, and stops the search soon after the first
bug. Here an example is a world, and the first bug is nearly always the harmless imbalance.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any

from .answers import Answers, Bug
from .workload import Case, Workload, fitting, settings_of

_MOST_SCANNED = 32  # Values of one axis that are tried one by one.

_Candidates = Callable[[Any, Sequence[Any]], Iterator[Any]]


def search_at_random(answers: Answers, workload: Workload, cases: Iterable[Case]) -> None:
    for case in cases:
        answers.planned.append(case)
        answers.of(case)
        while bugs := [bug for bug in answers.smallest if bug not in answers.shrunk]:
            _shrink(answers, workload, bugs[0])
            answers.shrunk.add(bugs[0])
            _vary(answers, workload, answers.smallest[bugs[0]])


def _shrink(answers: Answers, workload: Workload, bug: Bug) -> None:
    """In long strides, then by single steps: a bug at every third r is passed over by halving."""
    while _improved(answers, workload, bug, _simpler) or _improved(answers, workload, bug, _least):
        pass


def _improved(answers: Answers, workload: Workload, bug: Bug, candidates: _Candidates) -> bool:
    before = answers.smallest[bug]
    for axis in workload.searched:
        case = answers.smallest[bug]
        values = candidates(getattr(case, axis), workload.choices(case, axis))
        for candidate in fitting(workload, (workload.changed(case, axis, v) for v in values)):
            if answers.of(candidate).symptom.bug == bug:
                answers.smallest[bug] = candidate
                break
    return bool(answers.smallest[bug] != before)


def _least(value: Any, choices: Sequence[Any]) -> Iterator[Any]:
    return takewhile(lambda choice: choice != value, choices[:_MOST_SCANNED])


def _simpler(value: Any, choices: Sequence[Any]) -> Iterator[Any]:
    """The simplest, then ever closer to the value itself."""
    position = step = choices.index(value) if value in choices else len(choices)
    while step:
        yield choices[position - step]
        step = step // 2 if type(value) is int else step - 1


def _vary(answers: Answers, workload: Workload, case: Case) -> None:
    """Change each axis alone, to learn which of them matter."""
    for axis in workload.searched:
        others = [value for value in workload.choices(case, axis) if value != getattr(case, axis)]
        for neighbour in fitting(
            workload, [settings_of(case) | {axis: value} for value in others[:1]]
        ):
            answers.of(neighbour)
