"""Works out which LoRA configurations send a message of a given size.

FSDP2 pads each parameter's first dimension to a multiple of the number of ranks. A unit's
all-gather carries all its parameters, and its reduce-scatter those that train.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations
from typing import NamedTuple

from .. import lora
from .._launch.launcher import Launcher
from .._model import backends
from .._model.errors import InputError
from .._model.spec import WorldSpec
from ..lora._case import EMBEDDING, FAMILIES, HEAD, MATRICES, normal_targets
from ..lora._geometry import Geometry
from .step import step_job

HIGHEST_R = 2048
OPS = ("reduce_scatter", "all_gather")
BLOCK, ROOT = "layers.0", ""  # One block stands for all. The root holds tied embeddings.
USUAL_TARGETS = ("attn,mlp", "attn", "mlp", "q,v", "q,k,v", "unembed")
_SIMULATION_TIMEOUT = 600.0  # Sharding makes no progress that shows, and takes long in big worlds.
_ONE_TEMPLATE = {"PYTHONHASHSEED": "1"}  # Or torch is also imported for odd ranks: there are none.

Targets = tuple[str, ...]


class MessageSize(NamedTuple):
    """What a collective carries. None is unknown."""

    ranks: int
    op: str | None
    numel_in: int | None
    numel_out: int | None

    def fits(self, sent: MessageSize) -> bool:
        return all(own in (None, other) for own, other in zip(self, sent, strict=True))

    def __str__(self) -> str:
        sizes = {"in": self.numel_in, "out": self.numel_out}
        known = " and ".join(f"{numel} {side}" for side, numel in sizes.items() if numel)
        return f"{self.op or 'a message'} of {known} on {self.ranks} ranks"


@dataclass(frozen=True)
class Match:
    r: int | None  # None: the unit has no adapter.
    targets: Targets  # Those within the unit. Others do not change its messages.
    unit: str
    message: MessageSize
    confirmed: bool | None = None  # None: not simulated.

    @property
    def configuration(self) -> str:
        if self.r:
            return f"r={self.r}, targets {','.join(self.targets)}"
        return "no LoRA" if self.message.op == "reduce_scatter" else "no adapter in the unit"

    def case(self, model: str, depth: int | None = None) -> lora.LoraCase:
        case = lora.LoraCase(
            model=model, targets=self.targets, world_size=self.message.ranks, depth=depth
        )
        return replace(case, r=self.r) if self.r else case


class SimulationError(Exception):
    pass


class UnsupportedError(SimulationError):
    """The model cannot be built that way anywhere, so a reproducer would fail too."""


def target_sets(given: Sequence[str]) -> list[Targets]:
    if "any" not in given:
        return list(map(normal_targets, given))
    sizes = range(1, len(MATRICES) + 1)
    return [normal_targets(some) for size in sizes for some in combinations(MATRICES, size)]


def _padded(shapes: Iterable[tuple[int, int]], ranks: int) -> int:
    return sum(-(-rows // ranks) * ranks * columns for rows, columns in shapes)


def llama_sizes(geometry: Geometry, ranks: int) -> dict[str, int]:
    """By unit, the padded elements of a model with no biases and two norms in a block."""
    norm, vocabulary = (geometry.dim, 1), geometry.shape("unembed")
    matrices = map(geometry.shape, (*FAMILIES["attn"], *FAMILIES["mlp"]))
    units = {BLOCK: [norm, norm, *matrices]}
    if geometry.tied_embeddings:
        units[ROOT] = [vocabulary, norm]
    else:
        units |= {EMBEDDING: [vocabulary], HEAD: [norm, vocabulary]}
    return {unit: _padded(shapes, ranks) for unit, shapes in units.items()}


def matches(
    wanted: MessageSize, geometry: Geometry, sizes: Mapping[str, int], sets: Sequence[Targets]
) -> Iterator[Match]:
    """`sizes` has each unit's elements without adapters."""
    ranks = wanted.ranks

    def fitting(r: int | None, targets: Targets, unit: str, trained: int) -> Iterator[Match]:
        whole = sizes[unit] + (trained if r else 0)
        scatter = MessageSize(ranks, "reduce_scatter", trained, trained // ranks)
        gather = MessageSize(ranks, "all_gather", whole // ranks, whole)
        return (Match(r, targets, unit, sent) for sent in (scatter, gather) if wanted.fits(sent))

    for unit, targets in dict.fromkeys(_parts(sets, HEAD if HEAD in sizes else ROOT)):
        shapes = [geometry.shape(m) for name in targets for m in FAMILIES.get(name, (name,))]
        inputs = sum(columns for _, columns in shapes)
        outputs = _padded(((rows, 1) for rows, _ in shapes), ranks)
        for r in range(1, HIGHEST_R + 1):
            yield from fitting(r, targets, unit, _padded([(r, inputs)], ranks) + r * outputs)
    for unit, size in sizes.items():
        yield from fitting(None, (), unit, size)


def _parts(sets: Sequence[Targets], head: str) -> Iterator[tuple[str, Targets]]:
    """Each set's targets, by the unit that holds their adapters."""
    for targets in sets:
        if in_block := tuple(name for name in targets if name != "unembed"):
            yield BLOCK, in_block
        if "unembed" in targets:
            yield head, ("unembed",)


class Simulator:
    """Runs one training step of a model of one block, without weights."""

    def __init__(self, launcher: Launcher, model: str) -> None:
        self._launcher, self._model = launcher, model
        self._messages = cache(self._simulate)

    def sizes(self, ranks: int) -> dict[str, int]:
        """As `llama_sizes`, with whatever else the real model holds: biases, norms, experts."""
        case = lora.LoraCase(model=self._model, targets=(), world_size=ranks, depth=1)
        gathers = (each for each in sorted(self._messages(case)) if each[1].op == "all_gather")
        return {unit: message.numel_out or 0 for unit, message in gathers}

    def confirms(self, match: Match) -> bool:
        return (match.unit, match.message) in self._messages(match.case(self._model, depth=1))

    def _simulate(self, case: lora.LoraCase) -> set[tuple[str, MessageSize]]:
        ranks = case.world_size or 1
        spec = WorldSpec(ranks, backends.FAKE.name, _SIMULATION_TIMEOUT, _ONE_TEMPLATE)
        try:
            outcome = self._launcher.run(spec, step_job(case), lambda *_: None)
        except InputError as error:  # transformers is not installed.
            raise SimulationError(error) from None
        if outcome.rank_failure:
            if type(raised := outcome.exception()) is ValueError:
                raise UnsupportedError(raised)
            raise SimulationError(outcome.rank_failure[1].message.partition("\n")[0])
        if outcome.errors:
            raise SimulationError(outcome.errors[0].headline)
        return {
            (_reference_name(each.unit), MessageSize(ranks, each.op, each.numel_in, each.numel_out))
            for each in outcome.run.ranks[0].records
            if each.unit is not None and each.op in OPS
        }


def _reference_name(unit: str) -> str:
    """transformers has "model.embed_tokens", "model.layers.0" and "model.norm, lm_head"."""
    if unit.endswith(BLOCK):
        return BLOCK
    if "," in unit:
        return HEAD
    return EMBEDDING if unit else ROOT
