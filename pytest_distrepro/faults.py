"""Faults to inject, through the `faults` argument of the `dist` marker or of `dist_run`.

Each strikes the collectives and transfers that match all of its selectors:

- `ranks`: a rank or several. Default: all.
- `op`: a plain name, such as "reduce_scatter".
- `numel`: the input's element count (a receive's output's), or a `range` of them.
- `unit`: an FSDP unit's name.
- `at`: only the nth match on each rank, counted from 1. Default: every match.
- `when_env`: only if the rank's variables have these values. `None` stands for unset.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Literal, TypedDict, Unpack

from ._model.faults import Fault
from ._model.records import LETTERS

__all__ = ["delay", "kill", "stall"]


class _Selectors(TypedDict, total=False):
    ranks: int | Iterable[int]
    op: str
    numel: int | range
    unit: str
    at: int
    when_env: Mapping[str, str | None]


def delay(seconds: float, **selectors: Unpack[_Selectors]) -> Fault:
    """Make the rank join the collective late."""
    if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise ValueError(f"faults.delay: seconds must be a number, 0 or more, not {seconds!r}")
    return _fault("delay", seconds, selectors)


def stall(**selectors: Unpack[_Selectors]) -> Fault:
    """Let the rank join the collective and never finish it, as when the network fails."""
    return _fault("stall", None, selectors)


def kill(**selectors: Unpack[_Selectors]) -> Fault:
    """Kill the rank with SIGKILL just before it would join the collective."""
    return _fault("kill", None, selectors)


def _fault(
    action: Literal["delay", "stall", "kill"], seconds: float | None, selectors: _Selectors
) -> Fault:
    """Check the selectors at once, so that a mistake is raised on the line that has it."""

    def require(name: str, valid: bool, expected: str) -> None:
        if name in selectors and not valid:
            given = selectors.get(name)
            raise ValueError(f"faults.{action}: {name} must be {expected}, not {given!r}")

    known = _Selectors.__annotations__
    if unknown := sorted(selectors.keys() - known):
        raise TypeError(f"faults.{action}: no selector {unknown[0]!r}; use {', '.join(known)}")
    given = selectors.get("ranks", ())
    ranks = tuple(given) if isinstance(given, Iterable) else (given,)
    op = selectors.get("op")
    numel = selectors.get("numel")
    unit = selectors.get("unit")
    at = selectors.get("at")
    when_env = selectors.get("when_env")
    all_ranks = all(isinstance(rank, int) and rank >= 0 for rank in ranks)
    require("ranks", bool(ranks) and all_ranks, "a rank or a list of ranks")
    require("op", isinstance(op, str) and op in LETTERS, f"one of {', '.join(LETTERS)}")
    require("numel", isinstance(numel, int | range), "a number or a range")
    require("unit", isinstance(unit, str), "an FSDP2 unit's name")
    require("at", isinstance(at, int) and at >= 1, "a position, counted from 1")
    require("when_env", isinstance(when_env, Mapping), "a dict of variables")
    variables = tuple(when_env.items()) if when_env else None
    return Fault(action, seconds, ranks or None, op, numel, unit, at, variables)
