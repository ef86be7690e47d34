"""The random search: Hypothesis draws the cases, and each new bug is shrunk an axis at a time.

Hypothesis's own shrinker takes hundreds of examples, and stops the search soon after the first
bug. Here an example is a world, and the first bug is nearly always the harmless imbalance.
"""

from __future__ import annotations

import random
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import hypothesis
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir

from .._model.errors import InputError
from ..lora import LoraCase
from ..lora._case import unit_names
from ..strategies import lora_cases
from .axes import AXES, DEFAULTS, Axes, fitting
from .results import Results, Signature, signature

_PATIENCE = 50  # Draws in a row that bring no new case, after which there are taken to be none.
_COUNTS = ("r", "depth", "accumulation", "replicas")
_FIXED_UNLESS_GIVEN = ("vocab", "routing")


def draw_cases(axes: Axes, seed: int) -> Iterator[LoraCase]:
    """Distinct cases, the smallest first, until new ones no longer come."""
    given: dict[str, Any] = {
        name: st.sampled_from(values) if len(values) > 1 else values[0]
        for name, values in axes.items()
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


def search_at_random(results: Results, axes: Axes, cases: Iterable[LoraCase]) -> None:
    for case in cases:
        results.planned.append(case)
        results.of(case)
        while bugs := [bug for bug in results.smallest if bug not in results.shrunk]:
            _shrink(results, axes, bugs[0])
            results.shrunk.add(bugs[0])
            _vary(results, axes, results.smallest[bugs[0]])


def _shrink(results: Results, axes: Axes, bug: Signature) -> None:
    def improves(name: str) -> bool:
        case = results.smallest[bug]
        changes = [_with(case, axes, name, value) for value in _simpler(case, axes, name)]
        for candidate in fitting(changes):
            if signature(results.of(candidate)) == bug:
                results.smallest[bug] = candidate
                return True
        return False

    while [name for name in AXES if improves(name)]:
        pass


def _vary(results: Results, axes: Axes, case: LoraCase) -> None:
    """Change each axis alone, to learn which of them matter."""
    for name in AXES:
        others = [value for value in _choices(case, axes, name) if value != getattr(case, name)]
        for neighbour in fitting([asdict(case) | {name: value} for value in others[:1]]):
            results.of(neighbour)


def _choices(case: LoraCase, axes: Axes, name: str) -> Sequence[Any]:
    """The values of an axis that lie about this case's, simplest first."""
    value = getattr(case, name)
    if name in axes or name in _FIXED_UNLESS_GIVEN:
        return axes.get(name, [value])
    if name == "replicas":
        return range(1, (case.world_size or 2) // 2 + 1)
    if name in _COUNTS:
        return range(1, value + 2)
    if isinstance(value, bool):
        return [DEFAULTS[name], not DEFAULTS[name]]
    simplest = ("attn",) if name == "targets" else DEFAULTS[name]
    less = [tuple(part for part in value if part != dropped) for dropped in value or ()]
    beyond = [("attn", "mlp", "unembed")] if name == "targets" else []
    return list(dict.fromkeys([simplest, *filter(None, less), value, *beyond]))


def _simpler(case: LoraCase, axes: Axes, name: str) -> Iterator[Any]:
    choices, value = _choices(case, axes, name), getattr(case, name)
    position = step = choices.index(value) if value in choices else len(choices)
    while step:  # The simplest, then ever closer to the case's own value.
        yield choices[position - step]
        step = step // 2 if type(value) is int else step - 1


def _with(case: LoraCase, axes: Axes, name: str, value: Any) -> Mapping[str, Any]:
    """The case with one axis changed, and the searched axes that depend on it made to fit."""
    changed = asdict(case) | {name: value}
    depth = changed["depth"]
    layers = [index for index in changed["adapter_layers"] or () if index < depth]
    shards, rest = divmod(changed["world_size"], changed["replicas"])
    fitted = {
        "adapter_layers": layers or None,
        "frozen": [unit for unit in changed["frozen"] if unit in unit_names(depth)],
        "replicas": 1 if rest or shards < 2 else changed["replicas"],
    }
    return changed | {key: part for key, part in fitted.items() if key not in (name, *axes)}
