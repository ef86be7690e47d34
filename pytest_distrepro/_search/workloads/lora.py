"""The built-in workload: one training step of LoRA under FSDP2."""

from __future__ import annotations

import random
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields, replace
from itertools import product
from pathlib import Path
from typing import Any

import hypothesis
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir

from ..._analysis.assertions import imbalance
from ..._launch.forkserver.messages import Job
from ..._launch.launcher import Launcher
from ..._launch.outcome import Outcome
from ..._model.errors import InputError
from ..._model.spec import WorldSpec
from ..._report.wording import verdict_on_trace
from ..._reproduce.confirm import Reproducer, Symptom
from ..._reproduce.lora import LoraRepro, write_reproducers
from ...lora import LoraCase
from ...lora._case import MAX_DEPTH, unit_names
from ...lora._config import read_config
from ...lora._geometry import BUILT_IN, geometry_of
from ...lora._outline import ModelError, Survey
from ...lora._targets import FAMILIES
from ...strategies import lora_cases
from ..axes import AXES
from ..workload import CannotRunError, FailedCase, Settings
from .step import measured, step_job

_PATIENCE = 50  # Draws in a row that bring no new case, after which there are taken to be none.
_COUNTS = ("r", "depth", "accumulation", "replicas")
_FIXED_UNLESS_GIVEN = ("vocab", "routing", "dora", "modules_to_save")
_SURVEY_TIMEOUT = 600.0  # Building a model makes no progress that shows.


class LoraWorkload:
    """A `Workload` whose cases are `LoraCase`s."""

    def __init__(
        self,
        axes: dict[str, list[Any]],
        *,
        allow_frozen: bool = False,
        spelled_targets: Sequence[tuple[str, ...]] = (),
    ) -> None:
        """A case may hold `spelled_targets` under other names, which would hide a wrong one."""
        self.axes = axes
        self.defaults: dict[str, Any] = {field.name: field.default for field in fields(LoraCase)}
        self.searched = tuple(AXES)
        self.leading: tuple[str, ...] = ("world_size", "r", "targets")
        (self._model,) = axes["model"]
        self.identity = repr(geometry_of(self._model) or read_config(self._model))
        self._allow_frozen, self._spelled = allow_frozen, spelled_targets
        self._survey: Survey | None = None  # Of a transformers model.

    def prepare(self, launcher: Launcher, spec: WorldSpec) -> None:
        if self._model in BUILT_IN:
            return
        # The deepest, since a kind of block may first come late.
        depth, vocab = self.axes.get("depth", [None])[-1], self.axes.get("vocab", [None])[0]
        extras = product(self.axes.get("dora", [False]), self.axes.get("modules_to_save", [()]))
        variants = [
            LoraCase(model=self._model, depth=depth, vocab=vocab, dora=dora, modules_to_save=saved)
            for dora, saved in extras
        ]
        spec = replace(spec, timeout=_SURVEY_TIMEOUT, faults=())
        self._survey = measured(launcher, spec, "survey", variants, self._spelled)

    @property
    def _simplest_targets(self) -> tuple[str, ...]:
        survey = self._survey
        return (*survey.families, *survey.names)[:1] if survey else ("attn",)

    def _unlisted(self) -> dict[str, Any]:
        """For the axes that were not given, and whose values depend on the model."""
        if not self._survey:
            return {}
        families, names, depths = self._survey
        sets = [st.sets(st.sampled_from(some), min_size=1) for some in (families, names) if some]
        if not {"dora", "modules_to_save"} & self.axes.keys():
            sets.append(st.just(set()))
        unlisted: dict[str, Any] = {"targets": st.one_of(sets)}
        if not {"frozen", "adapter_layers"} & self.axes.keys():  # They may need more blocks.
            unlisted["depth"] = st.sampled_from(depths)
        return unlisted

    def case(self, settings: Settings) -> LoraCase:
        if self._survey and self._survey.families and "targets" not in settings:
            usual = [name for name in self.defaults["targets"] if name in self._survey.families]
            settings = {**settings, "targets": usual or self._simplest_targets}
        return LoraCase(**settings)

    def draw(self, seed: int) -> Iterator[LoraCase]:
        given: dict[str, Any] = {
            name: st.sampled_from(values) if len(values) > 1 else values[0]
            for name, values in self.axes.items()
        }
        seeds, seen, fruitless = random.Random(seed), set[LoraCase](), 0
        try:
            strategy = lora_cases(**self._unlisted() | given)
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
        if axis == "depth" and self._survey:
            return list(dict.fromkeys([*self._survey.depths, value]))
        if axis in _COUNTS:
            return range(1, value + 2)
        if isinstance(value, bool):
            return [default, not default]
        less = [tuple(part for part in value if part != dropped) for dropped in value or ()]
        nearby = [*filter(None, less), value]
        if axis == "targets":
            families = self._survey.families if self._survey else tuple(FAMILIES)
            sets = (self._simplest_targets, *nearby, families or value)
            return list(dict.fromkeys(LoraCase(model=case.model, targets=t).targets for t in sets))
        return list(dict.fromkeys([default, *nearby]))

    def changed(self, case: LoraCase, axis: str, value: Any) -> Settings:
        settings = asdict(case) | {axis: value}
        depth = settings["depth"] or MAX_DEPTH
        layers = [index for index in settings["adapter_layers"] or () if index < depth]
        frozen = [unit for unit in settings["frozen"] if unit in unit_names(depth)]
        fitted: dict[str, Any] = {"adapter_layers": layers or None, "frozen": frozen}
        shards, rest = divmod(settings["world_size"], settings["replicas"])
        if rest or shards < 2:
            fitted["replicas"] = 1
        return settings | {name: fitted[name] for name in fitted.keys() - {axis, *self.axes}}

    def job(self, case: LoraCase) -> Job:
        return step_job(case)

    def judge(self, case: LoraCase, outcome: Outcome, launcher: Launcher) -> Symptom | None:
        if outcome.rank_failure and self._model not in BUILT_IN:
            self._refuse_unless_distributed(case, outcome, launcher)
        if outcome.errors:
            return Symptom.of(outcome)
        # Balance is judged only of a step that ended: one that hangs owes many reduce-scatters.
        for log in outcome.run.ranks:
            if finding := imbalance(log.records, self._allow_frozen):
                return Symptom(finding.kind.value, verdict_on_trace(finding).message)
        return None

    def _refuse_unless_distributed(
        self, case: LoraCase, outcome: Outcome, launcher: Launcher
    ) -> None:
        """None of the user's code runs here. What fails on one rank too is our way of running."""
        assert outcome.rank_failure
        failure = outcome.rank_failure[1]
        why = failure.message.partition("\n")[0]
        if failure.type_name == ModelError.__name__:
            raise CannotRunError(why.partition(": ")[2])
        alone = replace(case, world_size=1, replicas=1, routing=None)
        spec = replace(outcome.spec, size=1, faults=())
        again = launcher.run(spec, step_job(alone), echo=lambda *_: None).rank_failure
        if again and again[1].type_name == failure.type_name:
            raise CannotRunError(f"our training step fails on one rank too, with {why}")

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
