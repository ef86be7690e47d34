"""Works out which LoRA configurations send a message of a given size.

FSDP2 pads each parameter's first dimension to a multiple of the number of ranks. A unit's
all-gather carries all its parameters, and its reduce-scatter those that train.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import combinations
from typing import NamedTuple

from .. import lora
from .._launch.forkserver.messages import Job
from .._launch.launcher import Launcher
from .._model.spec import WorldSpec
from .._rank.bodies import Call
from ..lora._case import EMBEDDING, FAMILIES, HEAD, MATRICES, normal_targets
from ..lora._geometry import BUILT_IN, Geometry

HIGHEST_R = 2048
OPS = ("reduce_scatter", "all_gather")
BLOCK, ROOT = "layers.0", ""  # One block stands for all. The root holds tied embeddings.
USUAL_TARGETS = (
    ("attn", "mlp"),
    ("attn",),
    ("mlp",),
    ("q", "v"),
    ("q", "k", "v"),
    ("unembed",),
)
_SIMULATION_TIMEOUT = 600.0  # Sharding makes no progress that shows, and takes long in big worlds.
_ONE_TEMPLATE = {
    "PYTHONHASHSEED": "1"
}  # Else torch is also imported for odd ranks: there are none.

Targets = tuple[str, ...]


class Message(NamedTuple):
    """None is unknown."""

    ranks: int
    op: str | None
    numel_in: int | None
    numel_out: int | None

    def fits(self, sent: Message) -> bool:
        return all(own in (None, other) for own, other in zip(self, sent, strict=True))


@dataclass(frozen=True)
class Match:
    r: int | None  # None: the unit has no adapter.
    targets: Targets  # Those within the unit. Others do not change its messages.
    unit: str
    message: Message
    confirmed: bool | None = None  # None: not simulated.

    def case(self, model: str, depth: int | None = None) -> lora.LoraCase:
        case = lora.LoraCase(
            model=model, targets=self.targets, world_size=self.message.ranks, depth=depth
        )
        return replace(case, r=self.r) if self.r else case


class SimulationError(Exception):
    pass


class UnsupportedError(SimulationError):
    """The model cannot be built that way anywhere, so a reproducer would fail too."""


def every_target_set() -> list[Targets]:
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
    wanted: Message, geometry: Geometry, sizes: Mapping[str, int], target_sets: Sequence[Targets]
) -> Iterator[Match]:
    """`sizes` has each unit's elements without adapters."""
    ranks = wanted.ranks

    def fitting(r: int | None, targets: Targets, unit: str, trained: int) -> Iterator[Match]:
        whole = sizes[unit] + (trained if r else 0)
        scatter = Message(ranks, "reduce_scatter", trained, trained // ranks)
        gather = Message(ranks, "all_gather", whole // ranks, whole)
        return (Match(r, targets, unit, sent) for sent in (scatter, gather) if wanted.fits(sent))

    for unit, targets in dict.fromkeys(_parts(target_sets, HEAD if HEAD in sizes else ROOT)):
        shapes = [geometry.shape(m) for name in targets for m in FAMILIES.get(name, (name,))]
        inputs = sum(columns for _, columns in shapes)
        outputs = _padded(((rows, 1) for rows, _ in shapes), ranks)
        for r in range(1, HIGHEST_R + 1):
            yield from fitting(r, targets, unit, _padded([(r, inputs)], ranks) + r * outputs)
    for unit, size in sizes.items():
        yield from fitting(None, (), unit, size)


def _parts(target_sets: Sequence[Targets], head: str) -> Iterator[tuple[str, Targets]]:
    """Each set's targets, by the unit that holds their adapters."""
    for targets in target_sets:
        if in_block := tuple(name for name in targets if name != "unembed"):
            yield BLOCK, in_block
        if "unembed" in targets:
            yield head, ("unembed",)


class Simulator:
    """Runs one training step of a model of one block, without weights."""

    def __init__(self, launcher: Launcher, model: str) -> None:
        self._launcher, self._model = launcher, model
        self._sent: dict[lora.LoraCase, set[tuple[str, Message]]] = {}

    def sizes(self, ranks: int) -> dict[str, int]:
        """As `llama_sizes`, with whatever else the real model holds: biases, norms, experts."""
        case = lora.LoraCase(model=self._model, targets=(), world_size=ranks, depth=1)
        gathers = (each for each in sorted(self._messages(case)) if each[1].op == "all_gather")
        return {unit: message.numel_out or 0 for unit, message in gathers}

    def confirms(self, match: Match) -> bool:
        return (match.unit, match.message) in self._messages(match.case(self._model, depth=1))

    def _messages(self, case: lora.LoraCase) -> set[tuple[str, Message]]:
        if case not in self._sent:
            ranks = case.world_size or 1
            spec = WorldSpec(ranks, "fake", _SIMULATION_TIMEOUT, _ONE_TEMPLATE)
            job = Job(Call.of(_step, case), None if case.model in BUILT_IN else _import_models)
            outcome = self._launcher.run(spec, job, lambda *_: None)
            if outcome.errors:
                failure = outcome.run.ranks[0].failure
                if failure and failure.type_name == "ValueError":
                    raise UnsupportedError(failure.message.removeprefix("ValueError: "))
                raise SimulationError(outcome.errors[0].headline.removesuffix(" (on rank 0)"))
            self._sent[case] = {
                (
                    _reference_name(record.unit),
                    Message(ranks, record.op, record.numel_in, record.numel_out),
                )
                for record in outcome.run.ranks[0].records
                if record.unit is not None and record.op in OPS
            }
        return self._sent[case]


def _reference_name(unit: str) -> str:
    """transformers has "model.embed_tokens", "model.layers.0" and "model.norm, lm_head"."""
    if unit.endswith(BLOCK):
        return BLOCK
    return HEAD if "," in unit else EMBEDDING if unit else ROOT


def _step(case: lora.LoraCase) -> None:
    lora.train_step(lora.build(case))


def _import_models() -> None:
    with suppress(ImportError):  # Building the model says what to install.
        import_module("peft")
