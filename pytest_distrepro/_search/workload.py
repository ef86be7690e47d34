"""What a search needs to know of the program that it searches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from .._launch.forkserver.messages import Job
from .._launch.launcher import Launcher
from .._launch.outcome import Outcome
from .._model.errors import InputError
from .._model.spec import WorldSpec
from .._reproduce.confirm import Reproducer, Symptom
from ..lora._case import ConflictError

MOST_CASES = 100_000

# One configuration: a hashable value with an attribute for each axis, among them `world_size`.
# Its repr names it in the journal and in reports.
Case = Any
Settings = Mapping[str, Any]  # A value for each axis.


def settings_of(case: Case) -> dict[str, Any]:
    return {name: value for name, value in vars(case).items() if not name.startswith("_")}


class CannotRunError(Exception):
    """A case never got to be tried, which is no finding about it. The message is one line."""


class FailedCase(NamedTuple):
    case: Case
    spec: WorldSpec
    symptom: Symptom
    environment: Mapping[str, str]


class Workload(Protocol):
    axes: dict[str, list[Any]]  # The values that were asked for, simplest first.
    defaults: dict[str, Any]  # Of every field of a case.
    searched: tuple[str, ...]  # The axes that a search may change, in the order to shrink them.
    leading: tuple[str, ...]  # The axes that have a column of their own in the table.
    identity: str  # What results depend on besides the axes, such as the model's sizes.

    def prepare(self, launcher: Launcher, spec: WorldSpec) -> None:
        """Before the first case. Raises `InputError` for what can be known not to work."""

    def case(self, settings: Settings) -> Case:
        """Raises `ConflictError` if the settings do not fit together."""

    def draw(self, seed: int) -> Iterator[Case]:
        """Distinct cases at random, the smallest first."""

    def choices(self, case: Case, axis: str) -> Sequence[Any]:
        """The values of an axis that lie about this case's, simplest first."""

    def changed(self, case: Case, axis: str, value: Any) -> Settings:
        """With one axis changed, and those that depend on it made to fit, unless asked for."""

    def job(self, case: Case) -> Job: ...

    def judge(self, case: Case, outcome: Outcome, launcher: Launcher) -> Symptom | None:
        """How the case failed, if it did. May raise `CannotRunError`."""

    def reproduce(
        self, failed: Sequence[FailedCase], folder: Path, launcher: Launcher
    ) -> list[Reproducer]: ...


def fitting(workload: Workload, combinations: Iterable[Settings]) -> Iterator[Case]:
    for settings in combinations:
        with suppress(ConflictError):
            yield workload.case(settings)


def grid(workload: Workload) -> tuple[list[Case], list[str]]:
    """Every combination that fits together, and why each of the others does not."""
    if (size := prod(map(len, workload.axes.values()))) > MOST_CASES:
        raise InputError(f"the grid has {size} configurations, over the limit of {MOST_CASES}")
    cases, conflicts = [], []
    for values in product(*workload.axes.values()):
        try:
            cases.append(workload.case(dict(zip(workload.axes, values, strict=True))))
        except ConflictError as error:
            conflicts.append(str(error))
    if not cases:
        raise InputError(f"no configuration fits together: {conflicts[0]}")
    return cases, conflicts
