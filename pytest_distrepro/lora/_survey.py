"""Measures a transformers model on the meta device, for a search and for `identify`."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import prod

from pytest_distrepro.lora._adapters import Layers
from pytest_distrepro.lora._case import LoraCase
from pytest_distrepro.lora._outline import ROOT, ModelError, Survey, Unit, Weight, Weights
from pytest_distrepro.lora._reference import untied
from pytest_distrepro.lora._skeleton import UnitPaths, is_within
from pytest_distrepro.lora._targets import FAMILIES, Targets, by_unit, subsets
from pytest_distrepro.lora._transformers import adapted, units_of

_MOST_COMBINED = 12
_DEEPEST_DRAWN = 4  # This is the same as in `lora_cases`.


def survey(variants: Sequence[LoraCase], target_sets: Sequence[Targets]) -> Survey:
    """Return the targets and depths that a search of this model may draw.

    Raise `ModelError` unless each variant of the model can be built with each set of targets.
    """
    plain = LoraCase(model=variants[0].model, vocab=variants[0].vocab, targets=())
    whole = adapted(plain)
    least = _least_depth(_kinds(whole))
    depths: list[int | None] = []
    for depth in range(least, max(least + 2, _DEEPEST_DRAWN + 1)):
        if _can_build(replace(plain, depth=depth)):
            depths.append(depth)
    depths = depths or [None]
    variants = [replace(case, depth=case.depth or depths[0]) for case in variants]
    for case in variants:
        for targets in filter(None, target_sets):
            adapted(case, targets)
        if not target_sets:
            whole.check_saved(case)

    def fits_every_variant(name: str) -> bool:
        return all(_can_build(case, (name,)) for case in variants)

    def possible(names: Collection[str]) -> Targets:
        if target_sets:
            return ()
        return tuple(filter(fits_every_variant, names))

    found = Survey(possible(FAMILIES), possible(whole.in_blocks()), tuple(depths))
    if not target_sets and not found.families and not found.names:
        adapted(variants[-1], ("attn",))  # This raises the reason.
    return found


def _can_build(case: LoraCase, targets: Targets | None = None) -> bool:
    try:
        adapted(case, targets)
    except ModelError:
        return False
    return True


def _kinds(layers: Layers) -> list[list[UnitPaths]]:
    """Sort the blocks into kinds. Those of one stack with the same parameters are one kind."""
    kinds: dict[object, list[UnitPaths]] = {}
    for part in layers.parts:
        if part.index is not None:
            (path,) = part.paths
            named = layers.model.get_submodule(path).named_parameters()
            shapes = tuple((name, parameter.shape) for name, parameter in named)
            kinds.setdefault((path.rpartition(".")[0], shapes), []).append(part)
    return list(kinds.values())


def _least_depth(kinds: list[list[UnitPaths]]) -> int:
    """Return the least depth at which a model has a block of every kind."""
    return 1 + max((kind[0].index or 0 for kind in kinds), default=0)


class Scale:
    """Measures a model's units, and the adapters that sets of targets add to them.

    One block of each kind stands for all that are like it, so only the first few blocks are built.
    """

    def __init__(self, case: LoraCase) -> None:
        plain = LoraCase(model=case.model, targets=())
        whole = adapted(plain)
        kinds = _kinds(whole)
        depth: int | None = _least_depth(kinds)
        if not _can_build(replace(plain, depth=depth)):
            depth = None
        self._case = replace(case, depth=depth)
        self.names = tuple(whole.in_blocks())

        stacks = {kind[0].paths[0].rpartition(".")[0] for kind in kinds}
        self._units: dict[tuple[str, ...], Unit] = {(): Unit((ROOT,), ROOT, depth)}
        for part in whole.parts:
            if part.index is None:
                unit = Unit((part.name,), ", ".join(part.paths), depth)
                self._units[part.paths] = unit
        for kind in kinds:
            if len(stacks) == 1:
                names = tuple(part.name for part in kind)
            else:  # An encoder and a decoder each have a "layers.0", so only paths tell them apart.
                names = tuple(part.paths[0] for part in kind)
            unit = Unit(names, kind[0].paths[0], depth)
            self._units[kind[0].paths] = unit
        self.base = self._weights(adapted(replace(plain, depth=depth)), trained_only=False)

    def adapters(self, targets: Targets) -> Weights:
        """Return the trained weights. Their sizes are linear in r, so two builds are enough."""
        at_one = self._weights(adapted(replace(self._case, r=1), targets), trained_only=True)
        at_two = self._weights(adapted(replace(self._case, r=2), targets), trained_only=True)
        for unit, weights in at_one.items():
            for name, weight in weights.items():
                grown = at_two[unit][name]
                weights[name] = weight._replace(
                    rows_per_r=grown.rows - weight.rows,
                    columns_per_r=grown.columns - weight.columns,
                )
        return at_one

    def _weights(self, layers: Layers, *, trained_only: bool) -> Weights:
        """Return the weights by unit. The root has those that no other unit owns."""
        units = units_of(layers)
        apart = untied(units, layers.model)
        owners = []
        for part, unit in zip(layers.parts, units, strict=True):
            if unit in apart:
                owners.append(part.paths)
        found: Weights = {}
        for name, parameter in layers.model.named_parameters():
            owner = _owner_of(name, owners)
            if owner in self._units and (parameter.requires_grad or not trained_only):
                weight = Weight(len(parameter), prod(parameter.shape[1:]))
                found.setdefault(self._units[owner], {})[name] = weight
        return found


def _owner_of(parameter: str, owners: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    """Return the paths of the unit that holds a parameter. No paths stand for the root."""
    for paths in owners:
        if any(is_within(parameter, path) for path in paths):
            return paths
    return ()


def weigh(
    case: LoraCase, asked: Sequence[Targets], usual: Sequence[Targets], every: bool
) -> tuple[Weights, dict[Targets, Weights]]:
    """Return the model's own weights, and the adapters of each set of targets.

    A set that was `asked` for must fit the model. A `usual` one is left out if it does not.
    """
    scale = Scale(case)
    adapters = {}
    for given in asked:
        for targets in by_unit(given):
            adapters[targets] = scale.adapters(targets)

    def try_out(sets: Sequence[Targets]) -> None:
        for targets in sets:
            try:
                weights = scale.adapters(targets)
            except ModelError:
                continue
            if weights not in adapters.values():
                adapters[targets] = weights

    try_out(usual)
    if every or (usual and ("q", "v") not in adapters):  # Its layers are fused, or named otherwise.
        try_out([(name,) for name in scale.names])
    if every:
        adapters |= _unions(adapters, case.model)
        try_out([("unembed",)])
    return scale.base, adapters


def _unions(alone: dict[Targets, Weights], model: str) -> dict[Targets, Weights]:
    """Combine sets of one name each in every way. Adapters add up, so nothing is built."""
    if len(alone) > _MOST_COMBINED:
        raise ModelError(
            f"{model} has {len(alone)} kinds of linear layer, and --targets any takes"
            f" {_MOST_COMBINED}: name the sets to try"
        )
    unions: dict[Targets, Weights] = {}
    for names in subsets([name for (name,) in alone]):
        for name in names:
            for unit, weights in alone[name,].items():
                unions.setdefault(names, {}).setdefault(unit, {}).update(weights)
    return unions
