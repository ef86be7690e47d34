"""The JSON that `distrepro search` prints and writes. Fields may be added, and never renamed."""

from __future__ import annotations

from typing import Any, TypedDict

from .journal import Result

VERSION = 1

# A row has a field for each axis, and these. A script's own axis cannot take one of these names.
ROW_FIELDS = ("case", "outcome", "runs", "numel", "message")
JsonRow = dict[str, Any]


class DistinctFailure(TypedDict):
    """One bug, with the simplest configuration that is known to show it."""

    outcome: Result
    kind: str
    case: str
    shrunk: bool
    injected: bool
    message: str


# An axis whose value decides whether a configuration fails. `alone` is true if no configuration
# contradicts that. This form of definition is needed because `with` is a keyword.
SeparatingAxis = TypedDict(
    "SeparatingAxis",
    {"outcome": Result, "axis": str, "with": list[Any], "not_with": list[Any], "alone": bool},
)


class TriedValue(TypedDict):
    value: Any
    outcome: Result  # The worst of its runs.
    runs: list[Result]
    numel: int | None


class ValueSpan(TypedDict):
    """Neighbouring values of an axis, of which all that were tried had one outcome."""

    first: Any
    last: Any
    outcome: Result
    tried: int
    values: int


class Edge(TypedDict):
    below: TriedValue
    above: TriedValue
    exact: bool  # No untried value lies between the two.


class Boundary(TypedDict):
    axis: str
    tried: int
    values: int
    spans: list[ValueSpan]
    edges: list[Edge]
    monotone: bool | None  # None if the search ended too soon to tell.
    flaky: list[Any]  # The values whose runs disagreed.


class SearchReport(TypedDict):
    version: int
    mode: str
    backend: str
    virtual: bool
    weightless: bool
    seed: int
    complete: bool
    left_out: int  # How many combinations of a grid do not fit together.
    injected: list[str]
    environment: dict[str, str]
    rows: list[JsonRow]
    failures: list[DistinctFailure]
    separating: list[SeparatingAxis]
    axis_changed: bool  # Some configuration differs from a failing one in a single axis.
    boundary: Boundary | None
    reproducers: list[dict[str, Any]]
    notes: list[str]
