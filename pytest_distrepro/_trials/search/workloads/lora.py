"""The built-in workload: one training step of LoRA under FSDP2."""

from __future__ import annotations

import random
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields, replace
from itertools import product
from pathlib import Path
from typing import Any

import hypothesis
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir

from ...._analysis.assertions import imbalance
from ...._launch.forkserver.messages import Job
from ...._launch.launcher import Launcher
from ...._launch.outcome import Outcome
from ...._model.errors import InputError
from ...._model.spec import WorldSpec
from ...._report.wording import verdict_on_trace
from ...._reproduce.confirm import Reproducer, Symptom
from ...._reproduce.lora import LoraRepro, write_reproducers
from ....lora import LoraCase
from ....lora._case import MAX_DEPTH, ConflictError, unit_names
from ....lora._config import read_config
from ....lora._geometry import BUILT_IN, geometry_of
from ....lora._outline import ModelError, Survey
from ....lora._targets import FAMILIES
from ....strategies import lora_cases
from ...runner import FailedTrial, quietly
from ..workload import AxisValues, CannotRunError, IncompatibleValuesError
from .lora_axes import AXES
from .step import measured, step_job

_PATIENCE = 50  # If this many draws in a row bring no new case, none is taken to be left.
_COUNTS = ("r", "depth", "accumulation", "replicas")
_FIXED_UNLESS_GIVEN = ("vocab", "routing", "dora", "modules_to_save")
_SURVEY_TIMEOUT = 600.0  # Building a model makes no progress that shows.


class LoraWorkload:
    """The `Workload` whose configurations are `LoraCase`s.

    A transformers model is first *surveyed*: it is built once without weights, to learn which
    targets it has and which depths differ in their kinds of block. `spelled_targets` are checked
    then as the user wrote them, because a case may hold them under other names.
    """

    def __init__(
        self,
        axes: dict[str, list[Any]],
        *,
        allow_frozen: bool = False,
        spelled_targets: Sequence[tuple[str, ...]] = (),
    ) -> None:
        (self._model,) = axes["model"]
        self.axes = axes
        self.defaults: dict[str, Any] = {field.name: field.default for field in fields(LoraCase)}
        self.searched = tuple(AXES)
        self.leading: tuple[str, ...] = ("world_size", "r", "targets")
        self.options: Mapping[str, str] = {name: axis.option for name, axis in AXES.items()}
        self.unset_words: Mapping[str, str] = {"routing": "off", "adapter_layers": "all"}
        self.identity = repr(geometry_of(self._model) or read_config(self._model))
        self._allow_frozen = allow_frozen
        self._spelled_targets = spelled_targets
        self._survey: Survey | None = None

    def prepare(self, launcher: Launcher, spec: WorldSpec) -> None:
        if self._model in BUILT_IN:
            return
        depth = self.axes.get("depth", [None])[-1]  # A kind of block may first come late.
        vocab = self.axes.get("vocab", [None])[0]
        extras = product(self.axes.get("dora", [False]), self.axes.get("modules_to_save", [()]))
        variants = [
            LoraCase(model=self._model, depth=depth, vocab=vocab, dora=dora, modules_to_save=saved)
            for dora, saved in extras
        ]
        spec = replace(spec, timeout=_SURVEY_TIMEOUT, faults=())
        self._survey = measured(launcher, spec, "survey", variants, self._spelled_targets)

    @property
    def _simplest_targets(self) -> tuple[str, ...]:
        if not self._survey:
            return ("attn",)
        return (*self._survey.families, *self._survey.names)[:1]

    def _surveyed_strategies(self) -> dict[str, Any]:
        """Return strategies for the axes whose values depend on a transformers model."""
        if not self._survey:
            return {}
        families, names, depths = self._survey
        sets = []
        for offered in (families, names):
            if offered:
                sets.append(st.sets(st.sampled_from(offered), min_size=1))
        if not {"dora", "modules_to_save"} & self.axes.keys():  # Both need some targets.
            sets.append(st.just(set()))
        strategies: dict[str, Any] = {"targets": st.one_of(sets)}
        if not {"frozen", "adapter_layers"} & self.axes.keys():  # Both may need more blocks.
            strategies["depth"] = st.sampled_from(depths)
        return strategies

    def configuration(self, values: AxisValues) -> LoraCase:
        if self._survey and self._survey.families and "targets" not in values:
            usual = [name for name in self.defaults["targets"] if name in self._survey.families]
            values = {**values, "targets": usual or self._simplest_targets}
        try:
            return LoraCase(**values)
        except ConflictError as error:
            raise IncompatibleValuesError(str(error)) from None

    def draw(self, seed: int) -> Iterator[LoraCase]:
        strategies = self._surveyed_strategies()
        for name, values in self.axes.items():
            strategies[name] = st.sampled_from(values) if len(values) > 1 else values[0]
        seeds = random.Random(seed)
        seen: set[LoraCase] = set()
        fruitless = 0
        try:
            strategy = lora_cases(**strategies)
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
        value = getattr(case, axis)
        default = self.defaults[axis]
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

        nearby = [*_less_one_each(value or ()), value]
        if axis != "targets":
            return list(dict.fromkeys([default, *nearby]))
        families = self._survey.families if self._survey else tuple(FAMILIES)
        sets = (self._simplest_targets, *nearby, families or value)
        # A case puts its targets into one spelling, which shows the sets that are the same.
        normal = [LoraCase(model=case.model, targets=targets).targets for targets in sets]
        return list(dict.fromkeys(normal))

    def changed(self, case: LoraCase, axis: str, value: Any) -> AxisValues:
        """Change one axis, and make the others fit it, unless the user has set them.

        A smaller depth drops the blocks that are gone from `frozen` and `adapter_layers`. The
        replicas go back to one if they no longer divide the world into two shards or more.
        Otherwise such a change would conflict, and shrinking could not make it.
        """
        values = asdict(case) | {axis: value}
        depth = values["depth"] or MAX_DEPTH
        layers = [index for index in values["adapter_layers"] or () if index < depth]
        frozen = [unit for unit in values["frozen"] if unit in unit_names(depth)]
        adjusted: dict[str, Any] = {"adapter_layers": layers or None, "frozen": frozen}
        shards, rest = divmod(values["world_size"], values["replicas"])
        if rest or shards < 2:
            adjusted["replicas"] = 1
        for name in adjusted.keys() - {axis, *self.axes}:
            values[name] = adjusted[name]
        return values

    def job(self, case: LoraCase) -> Job:
        return step_job(case)

    def judge(self, case: LoraCase, outcome: Outcome, launcher: Launcher) -> Symptom | None:
        if outcome.rank_failure and self._model not in BUILT_IN:
            _refuse_unless_distributed(case, outcome, launcher)
        if outcome.errors:
            return Symptom.of(outcome)
        # Balance is judged only of a step that ended: one that hangs owes many reduce-scatters.
        for log in outcome.run.ranks:
            if finding := imbalance(log.records, self._allow_frozen):
                return Symptom(finding.kind.value, verdict_on_trace(finding).message)
        return None

    def reproduce(
        self, failures: Sequence[FailedTrial], folder: Path, *, launcher: Launcher
    ) -> list[Reproducer]:
        repros = []
        for failure in failures:
            case = failure.trial.subject
            assert isinstance(case, LoraCase)
            repro = LoraRepro(
                case,
                failure.trial.spec,
                failure.symptom,
                allow_frozen=self._allow_frozen,
                environment=failure.environment,
            )
            repros.append(repro)
        return write_reproducers(repros, folder, launcher)


def _less_one_each(parts: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """Yield each set that lacks one of the parts, unless it is empty."""
    for dropped in parts:
        if others := tuple(part for part in parts if part != dropped):
            yield others


def _refuse_unless_distributed(case: LoraCase, outcome: Outcome, launcher: Launcher) -> None:
    """Raise `CannotRunError` if a rank's exception has nothing to do with the other ranks.

    None of the user's code runs here. So if the step fails on one rank too, the fault lies in how
    we run this model, and is not a finding.
    """
    assert outcome.rank_failure
    _, failure = outcome.rank_failure
    why = failure.message.partition("\n")[0]
    if failure.type_name == ModelError.__name__:
        raise CannotRunError(why.partition(": ")[2])
    alone = replace(case, world_size=1, replicas=1, routing=None)
    spec = replace(outcome.spec, size=1, faults=())
    again = quietly(launcher)(spec, step_job(alone)).rank_failure
    if again and again[1].type_name == failure.type_name:
        raise CannotRunError(f"our training step fails on one rank too, with {why}")


def _smallest_and_one_more(strategy: st.SearchStrategy[LoraCase], seed: int) -> list[LoraCase]:
    """Draw two cases. A longer run would spend most examples on small changes to a few of them."""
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
        set_hypothesis_home_dir(home)  # Otherwise it leaves its caches in the user's folder.
        try:
            draw()
        finally:
            set_hypothesis_home_dir(None)
    return drawn
