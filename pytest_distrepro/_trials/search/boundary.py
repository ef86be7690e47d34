"""Finds where the result changes along one axis, without assuming that it changes only once.

The configurations differ in that axis alone, and a *position* is an index into their list. An
*edge* lies between two tried positions whose results differ, with no tried position between them.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from ..._storage.journal import Result
from .answers import SearchAnswers
from .workload import Configuration

_SURVEYED = 9  # This many evenly spaced values are tried before any bisection.


class PositionSpan(NamedTuple):
    """Neighbouring positions, of which all that were tried had one result."""

    first: int
    last: int
    result: Result
    tried: int


def search_boundary(answers: SearchAnswers, line: Sequence[Configuration], repeats: int) -> None:
    """Find the edges, and run both sides of each `repeats` times."""
    while (position := _next_position(answers, line, repeats)) is not None:
        answers.again(line[position])


def _next_position(
    answers: SearchAnswers, line: Sequence[Configuration], repeats: int
) -> int | None:
    """Choose what to run from all the answers so far, or return None if nothing is left to run."""
    for step in range(_SURVEYED):
        position = round(step * (len(line) - 1) / (_SURVEYED - 1))
        if line[position] not in answers.records:
            return position

    edges = [(low.last, high.first) for low, high in pairwise(spans(answers, line))]
    if not edges:
        return _middle_of_widest_gap(_tried(answers, line))
    for low, high in edges:
        if high - low > 1:
            return (low + high) // 2

    # A repeat that fails moves its edge, and the bisection above then goes on from there.
    for edge in edges:
        for position in edge:
            if len(answers.records[line[position]]) < repeats:
                return position
    return None


def _middle_of_widest_gap(tried: Sequence[int]) -> int | None:
    """Return the untried position to try while all results are alike, or None if none is left."""
    gaps = [(high - low, low) for low, high in pairwise(tried)]
    width, low = max(gaps, default=(0, 0))
    if width <= 1:
        return None
    return low + width // 2


def _tried(answers: SearchAnswers, line: Sequence[Configuration]) -> list[int]:
    return [position for position, each in enumerate(line) if each in answers.records]


def spans(answers: SearchAnswers, line: Sequence[Configuration]) -> list[PositionSpan]:
    """Split the tried positions at each edge."""

    def result_at(position: int) -> Result:
        return answers.of(line[position]).result

    found = []
    for result, alike in groupby(_tried(answers, line), result_at):
        positions = list(alike)
        found.append(PositionSpan(positions[0], positions[-1], result, len(positions)))
    return found
