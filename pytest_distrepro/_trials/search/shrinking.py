"""The random search. Each new bug among the drawn configurations is shrunk, one axis at a time.

To *shrink* is to look for a simpler configuration that has the same bug. Hypothesis's own shrinker
does not suit, because it takes hundreds of examples and stops the search soon after the first bug.
Here each example costs a world, and the first bug is nearly always the harmless imbalance.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ..._storage.journal import Bug
from .answers import SearchAnswers
from .workload import Configuration, Workload, fitting, values_of

_MOST_SCANNED = 32  # This many values of one axis may be tried one by one.

# Given an axis's value and its choices, it yields the simpler values to try, in order.
_Candidates = Callable[[Any, Sequence[Any]], Iterator[Any]]


def search_at_random(
    answers: SearchAnswers, workload: Workload, drawn: Iterable[Configuration]
) -> None:
    for configuration in drawn:
        answers.runner.planned.append(configuration)
        answers.of(configuration)
        while bugs := answers.unshrunk():  # Shrinking one bug may turn up another.
            bug = bugs[0]
            _shrink(answers, workload, bug)
            answers.shrunk.add(bug)
            _vary_each_axis(answers, workload, answers.smallest(bug))


def _shrink(answers: SearchAnswers, workload: Workload, bug: Bug) -> None:
    """Shrink in long strides while they help, and then by single steps.

    The single steps are needed because halving passes over a bug that shows at every third value.
    """
    while True:
        if _simplify_each_axis(answers, workload, bug, _in_strides):
            continue
        if not _simplify_each_axis(answers, workload, bug, _one_by_one):
            return


def _simplify_each_axis(
    answers: SearchAnswers, workload: Workload, bug: Bug, candidates: _Candidates
) -> bool:
    """Give each axis its first candidate that keeps the bug. Return whether anything changed."""
    before = answers.smallest(bug)
    for axis in workload.searched:
        current = answers.smallest(bug)
        values = candidates(getattr(current, axis), workload.choices(current, axis))
        combinations = (workload.changed(current, axis, value) for value in values)
        for candidate in fitting(workload, combinations):
            if answers.of(candidate).bug == bug:
                answers.runner.prefer(candidate, bug)
                break
    return bool(answers.smallest(bug) != before)


def _one_by_one(value: Any, choices: Sequence[Any]) -> Iterator[Any]:
    for choice in choices[:_MOST_SCANNED]:
        if choice == value:
            return
        yield choice


def _in_strides(value: Any, choices: Sequence[Any]) -> Iterator[Any]:
    """Yield the simplest choice, and then ones that come ever closer to the value itself.

    For 16 among the numbers from 1, these are 1, 9, 13 and 15. Values other than integers have no
    such scale, so each simpler one is yielded.
    """
    position = choices.index(value) if value in choices else len(choices)
    distance = position
    while distance:
        yield choices[position - distance]
        if type(value) is int:
            distance //= 2
        else:
            distance -= 1


def _vary_each_axis(
    answers: SearchAnswers, workload: Workload, configuration: Configuration
) -> None:
    """Change each axis alone, to learn which of them matter."""
    for axis in workload.searched:
        current = getattr(configuration, axis)
        others = [value for value in workload.choices(configuration, axis) if value != current]
        if not others:
            continue
        for neighbour in fitting(workload, [values_of(configuration) | {axis: others[0]}]):
            answers.of(neighbour)
