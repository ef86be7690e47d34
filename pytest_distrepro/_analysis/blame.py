"""Who is at fault, when ranks differ."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping

from .._model.text import ranks_do, sentence


def minority(acts: Mapping[int, Hashable]) -> tuple[int, ...]:
    """The ranks that did not do the commonest thing. None of them, if there is a tie."""
    commonest = Counter(acts.values()).most_common(2)
    if len(commonest) < 2 or commonest[0][1] == commonest[1][1]:
        return ()
    return tuple(sorted(rank for rank, act in acts.items() if act != commonest[0][0]))


def odd_ones_out(culprits: Iterable[int]) -> str:
    """A sentence to put before the advice, with its trailing space; or nothing."""
    if not (ranks := tuple(culprits)):
        return ""
    return sentence(ranks_do(ranks, "is the odd one out", "are the odd ones out")) + " "
