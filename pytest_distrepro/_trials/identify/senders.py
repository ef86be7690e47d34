"""Works out which LoRA configurations send a message of a given size.

FSDP2 pads each parameter's first dimension to a multiple of the number of ranks. A unit's
all-gather carries all its parameters, and its reduce-scatter those that train.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from ... import lora
from ..._launch.launcher import Launcher
from ..._model import backends
from ..._model.spec import WorldSpec
from ...lora._geometry import Geometry
from ...lora._outline import EMBEDDING, HEAD, ROOT, Unit, Weight, Weights
from ...lora._targets import FAMILIES, Targets, matrices_of
from ..search.workloads.step import measured, step_job

HIGHEST_R = 2048
OPS = ("reduce_scatter", "all_gather")
_SIMULATION_TIMEOUT = 600.0  # Sharding makes no progress that shows, and takes long in big worlds.
_ONE_TEMPLATE = {"PYTHONHASHSEED": "1"}  # Or torch is also imported for odd ranks: there are none.


class MessageSize(NamedTuple):
    """What a collective carries. A field that is None is unknown, and fits any value."""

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
    """A configuration, and the unit in it that sends the message."""

    r: int | None  # None if the unit has no adapter.
    targets: Targets  # Only the unit's own targets, since others do not change its messages.
    unit: Unit
    message: MessageSize
    confirmed: bool | None = None  # None if it was not simulated.
    r_is_free: bool = False  # The unit trains only modules to save, so any r would do.

    @property
    def configuration(self) -> str:
        if self.r and self.r_is_free:
            return "modules to save, with any r and targets"
        if self.r:
            return f"r={self.r}, targets {','.join(self.targets)}"
        if self.message.op == "reduce_scatter":  # With LoRA, such a unit has nothing to reduce.
            return "no LoRA"
        return "no adapter in the unit"

    def case(self, template: lora.LoraCase) -> lora.LoraCase:
        """Return a case that sends the message. `template` has the model and its other options."""
        if not self.r:
            return lora.LoraCase(model=template.model, targets=(), world_size=self.message.ranks)
        return replace(template, r=self.r, targets=self.targets, world_size=self.message.ranks)


class Scales(NamedTuple):
    """A model's weights, and those that each set of targets adds and trains."""

    base: Weights
    adapters: Mapping[Targets, Weights]


class SimulationError(Exception):
    """A match could not be simulated. The message is one line."""


def llama_scales(case: lora.LoraCase, geometry: Geometry, sets: Sequence[Targets]) -> Scales:
    """Calculate the weights of a model with no biases and two norms in a block, without torch."""
    names = tuple(f"layers.{index}" for index in range(geometry.depth))
    block = Unit(names, names[0], 1)
    if geometry.tied_embeddings:  # A weight can be in only one unit, so the root keeps both.
        embedding = head = Unit((ROOT,), ROOT, 1)
    else:
        embedding = Unit((EMBEDDING,), EMBEDDING, 1)
        head = Unit((HEAD,), HEAD, 1)
    norm = Weight(geometry.dim, 1)
    vocabulary = Weight(*geometry.shape("unembed"))
    saveable = {
        "attn_norm": (block, norm),
        "mlp_norm": (block, norm),
        "tok_embeddings": (embedding, vocabulary),
        "norm": (head, norm),
        "output": (head, vocabulary),
    }
    base: Weights = {}
    for name, (unit, weight) in saveable.items():
        if name != "output" or not geometry.tied_embeddings:
            base.setdefault(unit, {})[name] = weight
    for matrix in (*FAMILIES["attn"], *FAMILIES["mlp"]):
        base[block][matrix] = Weight(*geometry.shape(matrix))

    def adapters(targets: Targets) -> Weights:
        added: Weights = {}
        for matrix in matrices_of(targets):
            outputs, inputs = geometry.shape(matrix)
            weights = added.setdefault(head if matrix == "unembed" else block, {})
            weights[f"{matrix}.A"] = Weight(1, inputs, rows_per_r=1)
            weights[f"{matrix}.B"] = Weight(outputs, 1, columns_per_r=1)
            if case.dora:
                weights[f"{matrix}.magnitude"] = Weight(outputs, 1)
        for name in case._saved:
            unit, weight = saveable[name]
            added.setdefault(unit, {})[name] = weight
        return added

    return Scales(base, {targets: adapters(targets) for targets in sets})


def matches(wanted: MessageSize, scales: Scales) -> Iterator[Match]:
    """Yield each unit, set of targets and r that sends the message, and then those with no LoRA.

    Padding lets several values of r give one size, so each r is tried. A message never shrinks as
    r grows, so the trying stops once the trained weights alone are too many for the message.
    """
    ranks = wanted.ranks
    sizes = {unit: _padded(weights, 1, ranks) for unit, weights in scales.base.items()}

    def fitting(r: int | None, targets: Targets, unit: Unit, trained: int) -> Iterator[Match]:
        whole = sizes[unit]
        if r:  # Adapters come on top of the model's own weights.
            whole += trained
        scatter = MessageSize(ranks, "reduce_scatter", trained, trained // ranks)
        gather = MessageSize(ranks, "all_gather", whole // ranks, whole)
        for sent in (scatter, gather):
            if wanted.fits(sent):
                yield Match(r, targets, unit, sent)

    seen = set()
    for targets, units in scales.adapters.items():
        for unit, weights in units.items():
            # An earlier set may put the same into this unit, and differ only elsewhere.
            if (key := (unit, frozenset(weights.items()))) in seen:
                continue
            seen.add(key)
            grows = any(weight.rows_per_r or weight.columns_per_r for weight in weights.values())
            highest = HIGHEST_R if grows else 1
            for r in range(1, highest + 1):
                trained = _padded(weights, r, ranks)
                if trained > ranks * (wanted.numel_in or wanted.numel_out or trained):
                    break
                for match in fitting(r, targets, unit, trained):
                    yield replace(match, r_is_free=not grows)
    for unit, size in sizes.items():
        yield from fitting(None, (), unit, size)


def _padded(weights: Mapping[str, Weight], r: int, ranks: int) -> int:
    return sum(weight.padded(r, ranks) for weight in weights.values())


class Simulator:
    """Builds a model without weights, and runs one training step of its first blocks."""

    def __init__(self, launcher: Launcher, template: lora.LoraCase) -> None:
        self._launcher = launcher
        self._template = template
        self._messages = cache(self._simulate)

    def scales(self, asked: Sequence[Targets], usual: Sequence[Targets], every: bool) -> Scales:
        """Measure what `llama_scales` calculates, with any biases, norms and experts."""
        arguments = self._template, asked, usual, every
        return Scales(*measured(self._launcher, _spec(1), "weigh", *arguments))

    def confirms(self, match: Match) -> bool:
        case = replace(match.case(self._template), depth=match.unit.depth)
        return (match.unit.traced, match.message) in self._messages(case)

    def _simulate(self, case: lora.LoraCase) -> set[tuple[str, MessageSize]]:
        ranks = case.world_size or 1
        outcome = self._launcher.run(_spec(ranks), step_job(case), lambda *_: None)
        if outcome.rank_failure:
            raise SimulationError(outcome.rank_failure[1].message.partition("\n")[0])
        if outcome.errors:
            raise SimulationError(outcome.errors[0].headline)
        sent = set()
        for record in outcome.run.ranks[0].records:
            if record.unit is not None and record.op in OPS:
                message = MessageSize(ranks, record.op, record.numel_in, record.numel_out)
                sent.add((record.unit, message))
        return sent


def _spec(ranks: int) -> WorldSpec:
    return WorldSpec(ranks, backends.FAKE.name, _SIMULATION_TIMEOUT, _ONE_TEMPLATE)
