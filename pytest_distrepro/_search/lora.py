"""The built-in workload: one training step of LoRA under FSDP2."""

from __future__ import annotations

import random
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import hypothesis
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir

from .._launch.forkserver.messages import Job
from .._launch.launcher import Launcher
from .._model.errors import InputError
from .._reproduce.confirm import Reproducer
from .._reproduce.lora import LoraRepro, write_reproducers
from ..lora import LoraCase
from ..lora._case import FAMILIES, unit_names
from ..strategies import lora_cases
from .axes import AXES
from .step import step_job
from .workload import FailedCase, Settings

_PATIENCE = 50  # Draws in a row that bring no new case, after which there are taken to be none.
_COUNTS = ("r", "depth", "accumulation", "replicas")
_FIXED_UNLESS_GIVEN = ("vocab", "routing")


class LoraWorkload:
    """A `Workload` whose cases are `LoraCase`s."""

    def __init__(self, axes: dict[str, list[Any]], *, allow_frozen: bool = False) -> None:
        self.axes = axes
        self.defaults = {field.name: field.default for field in fields(LoraCase)}
        self.searched = tuple(AXES)
        self.identity = repr(LoraCase(model=axes["model"][0])._geometry)
        self._allow_frozen = allow_frozen

    def case(self, settings: Settings) -> LoraCase:
        return LoraCase(**settings)

    def draw(self, seed: int) -> Iterator[LoraCase]:
        given: dict[str, Any] = {
            name: st.sampled_from(values) if len(values) > 1 else values[0]
            for name, values in self.axes.items()
        }
        seeds, seen, fruitless = random.Random(seed), set[LoraCase](), 0
        try:
            strategy = lora_cases(**given)
            while (fruitless := fruitless + 1) < _PATIENCE:
                for case in _smallest_and_one_more(strategy, seeds.getrandbits(64)):
                    if case not in seen:
                        seen.add(case)
                        fruitless = 0
                        yield case
        except hypothesis.errors.InvalidArgument as error:
            raise InputError(str(error)) from None
        except hypothesis.errors.Unsatisfiable:
            raise InputError("no configuration fits together with these axes") from None

    def choices(self, case: LoraCase, axis: str) -> Sequence[Any]:
        value, default = getattr(case, axis), self.defaults[axis]
        if axis in self.axes or axis in _FIXED_UNLESS_GIVEN:
            return self.axes.get(axis, [value])
        if axis == "replicas":
            return range(1, (case.world_size or 2) // 2 + 1)
        if axis in _COUNTS:
            return range(1, value + 2)
        if isinstance(value, bool):
            return [default, not default]
        less = [tuple(part for part in value if part != dropped) for dropped in value or ()]
        nearby = [*filter(None, less), value]
        if axis == "targets":
            return list(dict.fromkeys([("attn",), *nearby, tuple(FAMILIES)]))
        return list(dict.fromkeys([default, *nearby]))

    def changed(self, case: LoraCase, axis: str, value: Any) -> Settings:
        settings = asdict(case) | {axis: value}
        depth = settings["depth"]
        layers = [index for index in settings["adapter_layers"] or () if index < depth]
        frozen = [unit for unit in settings["frozen"] if unit in unit_names(depth)]
        fitted: dict[str, Any] = {"adapter_layers": layers or None, "frozen": frozen}
        shards, rest = divmod(settings["world_size"], settings["replicas"])
        if rest or shards < 2:
            fitted["replicas"] = 1
        return settings | {name: fitted[name] for name in fitted.keys() - {axis, *self.axes}}

    def job(self, case: LoraCase) -> Job:
        return step_job(case)

    def reproduce(
        self, failed: Sequence[FailedCase], folder: Path, launcher: Launcher
    ) -> list[Reproducer]:
        repros = [LoraRepro(**each._asdict(), allow_frozen=self._allow_frozen) for each in failed]
        return write_reproducers(repros, folder, launcher)


def _smallest_and_one_more(strategy: st.SearchStrategy[LoraCase], seed: int) -> list[LoraCase]:
    """A longer run would spend most of its examples on small changes to a few of them."""
    drawn: list[LoraCase] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=2,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def draw(case: LoraCase) -> None:
        drawn.append(case)

    with tempfile.TemporaryDirectory() as home:
        set_hypothesis_home_dir(home)  # Or it would leave its caches in the user's folder.
        try:
            draw()
        finally:
            set_hypothesis_home_dir(None)
    return drawn
