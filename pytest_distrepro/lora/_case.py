"""One configuration of LoRA under FSDP2, as a plain value."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pytest_distrepro.lora import _targets
from pytest_distrepro.lora._geometry import BUILT_IN, SAVEABLE, Geometry, geometry_of
from pytest_distrepro.lora._outline import EMBEDDING, HEAD
from pytest_distrepro.lora._targets import TRANSFORMERS_NAMES

if TYPE_CHECKING:
    from peft import LoraConfig

ROUTINGS = ("adapter", "expert")
# Several times the deepest published model.
MAX_DEPTH = 1024


class ConflictError(ValueError):
    """Axes that are each valid do not fit together."""


@dataclass(frozen=True, repr=False, kw_only=True)
class LoraCase:
    """What to train and how to shard it. Equal configurations compare equal, however spelled.

    The FSDP2 units are "tok_embeddings", "layers.0" and on, "norm, output", and the root.
    """

    r: int = 8
    """The LoRA rank."""
    targets: Collection[str] = ("attn", "mlp")
    """Families (attn, mlp, unembed) or matrices (q, k, v, o, gate, up, down) that get adapters.
    A transformers model also takes PEFT's spellings, such as "qkv_proj" and "all-linear".
    Empty means no LoRA: every weight trains."""
    world_size: int | None = None
    """The number of ranks. None takes the world that the case is built in."""
    model: str = "tiny"
    """Either "tiny", "agpt-2b", or a transformers config.json, its folder or its hub name."""
    depth: int | None = None
    """The number of blocks, in place of the model's own."""
    vocab: int | None = None
    """The size of the vocabulary, in place of the model's own."""
    adapter_layers: Collection[int] | None = None
    """The blocks that get adapters. None means all."""
    frozen: Collection[str] = ()
    """Units to freeze by hand, adapters included."""
    reshard_after_forward: bool = True
    keep_frozen_gathered: bool = False
    """Do not reshard units that have nothing to train."""
    mixed_precision: bool = False
    """Gather and compute in bfloat16, reduce in float32."""
    activation_checkpointing: bool = False
    accumulation: int = 1
    """Microbatches in a step. Only the last one syncs gradients."""
    replicas: int = 1
    """Above 1, HSDP on a mesh of (replicas, world_size / replicas)."""
    routing: str | None = None
    """A real bug: the last rank's batch skips an "adapter", or an "expert" that is its own unit."""
    dora: bool = False
    """Give each adapter DoRA's magnitude vector."""
    modules_to_save: Collection[str] = ()
    """Modules that train whole, as a copy beside the frozen one. The end of a name matches."""

    def __post_init__(self) -> None:
        for name in ("r", "accumulation", "replicas"):
            check_count(name, getattr(self, name))
        for name in ("world_size", "depth", "vocab"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(field.default, bool) and not isinstance(value, bool):
                raise ValueError(f"{field.name} must be True or False, not {value!r}")
        for name, normalise in _NORMALISERS.items():
            object.__setattr__(self, name, normalise(getattr(self, name)))
        object.__setattr__(self, "targets", self._normal_targets())
        object.__setattr__(self, "modules_to_save", self._normal_modules_to_save())
        self._check_axes_fit()

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in self._shown_fields().items())
        return f"LoraCase({', '.join(shown)})"

    def _shown_fields(self) -> dict[str, Any]:
        """Return r, the targets, and the other fields that are not at their defaults."""
        shown = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name in ("r", "targets") or value != field.default:
                shown[field.name] = value
        return shown

    def to_peft(self) -> LoraConfig:
        """Return the same adapters as a PEFT `LoraConfig`. A built-in model's get Llama's names."""
        if not self.targets:
            raise ValueError(f"{self} has no LoRA targets, so it has no LoraConfig")
        try:
            import peft  # noqa: F401
        except ImportError as error:
            raise ImportError(f"to_peft needs PEFT ({error}): pip install peft") from None
        from pytest_distrepro.lora import _adapters

        return _adapters.config_for(self)

    def _normal_targets(self) -> tuple[str, ...]:
        """Return the targets in one spelling, so that equal cases compare equal."""
        names = _targets.words(_members("targets", self.targets))
        if self.model in BUILT_IN or (self._geometry and _targets.is_llamas(names)):
            return _targets.llama_targets(names)
        return _targets.peft_targets(names)

    def _normal_modules_to_save(self) -> tuple[str, ...]:
        names = _targets.words(_members("modules_to_save", self.modules_to_save))
        if self.model in BUILT_IN:
            names = [SAVEABLE.get(name, name) for name in names]
            if unknown := [name for name in names if name not in SAVEABLE.values()]:
                raise ValueError(
                    f"{self.model} has no {unknown[0]} to save:"
                    f" choose from {', '.join(SAVEABLE.values())}"
                )
        return tuple(sorted(set(names)))

    @cached_property
    def _geometry(self) -> Geometry | None:
        """Return the model's sizes, or None if only transformers can tell them."""
        own = geometry_of(self.model)
        return own and replace(own, depth=self.depth or own.depth, vocab=self.vocab or own.vocab)

    @property
    def _depth(self) -> int | None:
        return self._geometry.depth if self._geometry else self.depth

    @property
    def _matrices(self) -> tuple[str, ...]:
        return _targets.matrices_of(self.targets)

    @property
    def _saved(self) -> tuple[str, ...]:
        """Return the modules of a built-in model that `modules_to_save` matches."""
        ends = tuple(self.modules_to_save)
        return tuple(ours for ours, theirs in SAVEABLE.items() if theirs.endswith(ends))

    @property
    def _named_units(self) -> list[str]:
        """Return the units that `frozen` and `adapter_layers` name, which the model must have."""
        with_adapters = [f"layers.{index}" for index in self.adapter_layers or ()]
        return [*self.frozen, *with_adapters]

    def _plan(self, world_size: int, geometry: Geometry | None = None) -> dict[str, Any]:
        """Return the fields of a `Plan`. The class itself cannot be imported without torch."""
        geometry = geometry or self._geometry
        assert geometry
        plan = asdict(self) | asdict(geometry)
        for name in ("targets", "model", "tied_embeddings", "modules_to_save"):
            del plan[name]
        layers = tuple(self.adapter_layers or range(geometry.depth))
        spelled_out = {"matrices": self._matrices, "adapter_layers": layers, "saved": self._saved}
        return plan | spelled_out | {"world_size": world_size}

    def _check_axes_fit(self) -> None:
        """Raise `ConflictError` if the fields contradict each other, or leave nothing to train."""
        depth = self._depth or MAX_DEPTH  # A depth that is unknown here is checked on building.
        if depth > MAX_DEPTH:
            raise ValueError(f"depth must be at most {MAX_DEPTH}, not {depth}")
        units = set(unit_names(depth))
        for name in self._named_units:
            if name not in units:
                raise ConflictError(f"there is no {name} in a model of depth {depth}")
        if self.world_size is not None and self.world_size % self.replicas:
            raise ConflictError(
                f"replicas={self.replicas} does not divide world_size={self.world_size}"
            )
        if self.routing == "adapter" and not self.targets:
            raise ConflictError("routing='adapter' needs LoRA targets, to have one to skip")
        if not self.targets and (self.dora or self.modules_to_save):
            raise ConflictError("dora and modules_to_save need LoRA targets")
        if "unembed" in self.targets and TRANSFORMERS_NAMES["unembed"] in self.modules_to_save:
            raise ConflictError("lm_head cannot both be a target and be saved whole")

        trained = units
        if self.targets and not self.modules_to_save:
            trained = set()  # Only the units with adapters train.
        if "unembed" in self.targets:
            trained.add(HEAD)
        if set(self.targets) - {"unembed"}:
            trained.update(f"layers.{index}" for index in self.adapter_layers or range(depth))
        if trained <= set(self.frozen):
            raise ConflictError(f"frozen={self.frozen!r} leaves nothing to train")


def unit_names(depth: int) -> list[str]:
    """Return the names of the units that hold parameters, in forward order."""
    return [EMBEDDING, *(f"layers.{index}" for index in range(depth)), HEAD]


def check_count(name: str, value: object, least: int = 1) -> None:
    if type(value) is not int or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")


def _members(name: str, value: object) -> list[Any]:
    """Return the members of a collection. A string counts as one member."""
    if not isinstance(value, Iterable):
        raise ValueError(f"{name} must be a tuple, list or set, not {value!r}")
    return [value] if isinstance(value, str) else list(value)


def _model(value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"model must be a name or the path of a config.json, not {value!r}")
    return os.fsdecode(value)


def _adapter_layers(value: object) -> tuple[int, ...] | None:
    if value is None:
        return None
    layers = _members("adapter_layers", value)
    if not layers:
        raise ValueError("adapter_layers is empty: use None for all, or targets=() for no LoRA")
    for index in layers:
        check_count("each of adapter_layers", index, least=0)
    return tuple(sorted(set(layers)))


def _frozen(value: object) -> tuple[str, ...]:
    """Return the units' names in one spelling, and in forward order."""
    positions = {}
    for given in _members("frozen", value):
        name = re.sub(r",\s*", ", ", str(given))
        if block := re.fullmatch(r"layers\.([0-9]+)", name):
            positions[name] = int(block[1])
        elif name == EMBEDDING:
            positions[name] = -1
        elif name == HEAD:
            positions[name] = MAX_DEPTH
        else:
            raise ValueError(
                f"unknown unit {given!r} in frozen: choose from {EMBEDDING!r}, 'layers.N', {HEAD!r}"
            )
    return tuple(sorted(positions, key=positions.__getitem__))


def _routing(value: object) -> str | None:
    if value is None or value is False:
        return None
    if value is True:
        return ROUTINGS[0]
    if value not in ROUTINGS:
        raise ValueError(f"routing must be None, 'adapter' or 'expert', not {value!r}")
    return str(value)


_NORMALISERS = {
    "model": _model,
    "adapter_layers": _adapter_layers,
    "frozen": _frozen,
    "routing": _routing,
}
