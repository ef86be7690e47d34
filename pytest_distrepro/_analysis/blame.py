"""Decides which ranks are at fault, when ranks differ."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sized


def minority(acts: Mapping[int, Hashable]) -> tuple[int, ...]:
    """Return the ranks that did not do the commonest thing, or none if there is a tie."""
    commonest = Counter(acts.values()).most_common(2)
    if len(commonest) < 2 or commonest[0][1] == commonest[1][1]:
        return ()
    return tuple(sorted(rank for rank, act in acts.items() if act != commonest[0][0]))


def unless_all(ranks: Collection[int], everyone: Sized) -> tuple[int, ...]:
    """Return the ranks in order, or none if they are everyone, since that singles out nobody."""
    return tuple(sorted(ranks)) if len(ranks) < len(everyone) else ()
