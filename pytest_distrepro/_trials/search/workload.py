"""What a search needs to know of the program that it searches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, Protocol

from ..._launch.forkserver.messages import Job
from ..._launch.launcher import Launcher
from ..._launch.outcome import Outcome
from ..._model.errors import InputError
from ..._model.spec import WorldSpec
from ..._reproduce.confirm import Reproducer, Symptom
from ..runner import FailedTrial

MOST_CONFIGURATIONS = 100_000

# A hashable value with an attribute for each axis, one of which is `world_size`. Its repr names
# it in the journal and in reports, where it is called a case.
Configuration = Any
AxisValues = Mapping[str, Any]  # A value for each axis, by name.


def values_of(configuration: Configuration) -> dict[str, Any]:
    return {name: value for name, value in vars(configuration).items() if not name.startswith("_")}


class IncompatibleValuesError(Exception):
    """Values that are each valid for their axis do not fit together."""


class CannotRunError(Exception):
    """A configuration never got to be tried, so nothing is known of it. The message is one line."""


class Workload(Protocol):
    """A program with axes. There are two: our own LoRA step, and the user's script."""

    axes: dict[str, list[Any]]  # The values that were asked for, simplest first.
    defaults: dict[str, Any]  # The default of every field of a configuration.
    searched: tuple[str, ...]  # The axes that a search may change, in the order to shrink them.
    leading: tuple[str, ...]  # The axes that have a column of their own in the table.
    options: Mapping[str, str]  # The command's option for each axis that has one.
    unset_words: Mapping[str, str]  # How the user writes an axis's None, if not as "default".
    identity: str  # What results depend on besides the axes, such as the model's sizes.

    def prepare(self, launcher: Launcher, spec: WorldSpec) -> None:
        """Get ready for the first trial. Raise `InputError` for what is sure not to work."""

    def configuration(self, values: AxisValues) -> Configuration:
        """Make a configuration, or raise `IncompatibleValuesError`."""

    def draw(self, seed: int) -> Iterator[Configuration]:
        """Yield distinct configurations at random, beginning with the smallest."""

    def choices(self, configuration: Configuration, axis: str) -> Sequence[Any]:
        """Return the values of an axis that lie around this configuration's, simplest first."""

    def changed(self, configuration: Configuration, axis: str, value: Any) -> AxisValues:
        """Change one axis, and adjust those that depend on it, unless the user has set them."""

    def job(self, configuration: Configuration) -> Job: ...

    def judge(
        self, configuration: Configuration, outcome: Outcome, launcher: Launcher
    ) -> Symptom | None:
        """Return how the configuration failed, if it did, or raise `CannotRunError`."""

    def reproduce(
        self, failures: Sequence[FailedTrial], folder: Path, *, launcher: Launcher
    ) -> list[Reproducer]:
        """Write and confirm reproducers. The subject of each trial is its configuration."""


def option_of(workload: Workload, axis: str) -> str:
    """Return what the user calls an axis."""
    return workload.options.get(axis, axis)


def fitting(workload: Workload, combinations: Iterable[AxisValues]) -> Iterator[Configuration]:
    """Yield a configuration for each combination whose values fit together."""
    for values in combinations:
        with suppress(IncompatibleValuesError):
            yield workload.configuration(values)


def grid(workload: Workload) -> tuple[list[Configuration], list[str]]:
    """Return every combination that fits together, and the reason why each other one does not."""
    size = prod(len(values) for values in workload.axes.values())
    if size > MOST_CONFIGURATIONS:
        raise InputError(
            f"the grid has {size} configurations, over the limit of {MOST_CONFIGURATIONS}"
        )
    configurations, conflicts = [], []
    for combination in product(*workload.axes.values()):
        values = dict(zip(workload.axes, combination, strict=True))
        try:
            configurations.append(workload.configuration(values))
        except IncompatibleValuesError as error:
            conflicts.append(str(error))
    if not configurations:
        raise InputError(f"no configuration fits together: {conflicts[0]}")
    return configurations, conflicts
