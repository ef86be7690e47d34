"""Finds where the outcome changes along one axis, without assuming that it changes only once."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from .answers import Answers
from .workload import Case

SURVEY = 9  # Evenly spaced values that are tried before any bisection.


class Span(NamedTuple):
    """Positions on the axis between which all that were tried had one outcome."""

    first: int
    last: int
    outcome: str
    tried: int


def search_boundary(answers: Answers, cases: Sequence[Case], repeats: int) -> None:
    while (position := _next_position(answers, cases, repeats)) is not None:
        answers.again(cases[position])


def _next_position(answers: Answers, cases: Sequence[Case], repeats: int) -> int | None:
    survey = [round(step * (len(cases) - 1) / (SURVEY - 1)) for step in range(SURVEY)]
    for position in survey:
        if cases[position] not in answers.probes:
            return position
    edges = [(low.last, high.first) for low, high in pairwise(spans(answers, cases))]
    for low, high in edges:
        if high - low > 1:
            return (low + high) // 2
    # A repeat that fails moves the edge, and the bisection above then goes on from there.
    for position in (side for edge in edges for side in edge):
        if len(answers.probes[cases[position]]) < repeats:
            return position
    if edges:
        return None
    gaps = [(high - low, low) for low, high in pairwise(_tried(answers, cases))]
    width, low = max(gaps, default=(0, 0))
    return low + width // 2 if width > 1 else None


def _tried(answers: Answers, cases: Sequence[Case]) -> list[int]:
    return [position for position, case in enumerate(cases) if case in answers.probes]


def spans(answers: Answers, cases: Sequence[Case]) -> list[Span]:
    found = []
    for outcome, run in groupby(_tried(answers, cases), lambda at: answers.of(cases[at]).outcome):
        positions = list(run)
        found.append(Span(positions[0], positions[-1], outcome, len(positions)))
    return found
