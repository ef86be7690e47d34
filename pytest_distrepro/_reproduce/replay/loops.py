"""Folds the repeats in a sequence into loops."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Hashable, Sequence
from typing import NamedTuple

# A loop's next pass starts at one of the next few places where its first item comes again.
# Longer passes are found in a later round, once their inner loops have shrunk them.
_CANDIDATES = 32


class Loop(NamedTuple):
    times: int
    body: tuple[Hashable, ...]


def folded(items: Sequence[Hashable]) -> tuple[Hashable, ...]:
    """Return the items with each run of repeats replaced by a `Loop`. Loops may nest.

    For example, a a b a a b becomes a loop of two passes, whose body is a loop over a and then b.
    This is what keeps the script of a long training run short.
    """
    while len(shorter := _fold_once(items)) < len(items):
        items = shorter
    return tuple(items)


def _fold_once(items: Sequence[Hashable]) -> list[Hashable]:
    """At each position, take the loop that covers the most items, or else the item itself."""
    places: dict[Hashable, list[int]] = {}
    for position, item in enumerate(items):
        places.setdefault(item, []).append(position)
    result: list[Hashable] = []
    start = 0
    while start < len(items):
        again = places[items[start]]
        first = bisect_right(again, start)
        period, times = 1, 1
        for place in again[first : first + _CANDIDATES]:
            length = place - start
            if length % period == 0 and length < period * times:
                continue  # This is only several passes of the loop that is already found.
            passes = _passes(items, start, length)
            if passes > 1 and length * passes > period * times:
                period, times = length, passes
        if times > 1:
            result.append(Loop(times, folded(items[start : start + period])))
        else:
            result.append(items[start])
        start += period * times
    return result


def _passes(items: Sequence[Hashable], start: int, period: int) -> int:
    """Count how often the `period` items from `start` come in a row."""
    end = start + period
    while end < len(items) and items[end] == items[end - period]:
        end += 1
    return (end - start) // period
