"""One configuration of LoRA under FSDP2, as a plain value."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pytest_distrepro.lora._geometry import Geometry, geometry_of

if TYPE_CHECKING:
    from peft import LoraConfig

FAMILIES = {"attn": ("q", "k", "v", "o"), "mlp": ("gate", "up", "down"), "unembed": ("unembed",)}
MATRICES = tuple(matrix for family in FAMILIES.values() for matrix in family)
TRANSFORMERS_NAMES = {matrix: f"{matrix}_proj" for matrix in MATRICES} | {"unembed": "lm_head"}
ROUTINGS = ("adapter", "expert")
EMBEDDING, HEAD = "tok_embeddings", "norm, output"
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
    Empty means no LoRA: every weight trains."""
    world_size: int | None = None
    """The number of ranks. None takes the world that the case is built in."""
    model: str = "tiny"
    """Either "tiny", "agpt-2b", or the path of a transformers config.json or of its folder."""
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
        self._check_axes_fit()

    def __repr__(self) -> str:
        shown = (
            f"{field.name}={getattr(self, field.name)!r}"
            for field in fields(self)
            if field.name in ("r", "targets") or getattr(self, field.name) != field.default
        )
        return f"LoraCase({', '.join(shown)})"

    def to_peft(self) -> LoraConfig:
        """The same adapters as a PEFT `LoraConfig`, for a model with transformers' Llama names."""
        if not self.targets:
            raise ValueError(f"{self} has no LoRA targets, so it has no LoraConfig")
        try:
            from peft import LoraConfig
        except ImportError as error:
            raise ImportError(f"to_peft needs PEFT ({error}): pip install peft") from None

        names = [TRANSFORMERS_NAMES[matrix] for matrix in self._matrices]
        layers = None if self.adapter_layers is None else list(self.adapter_layers)
        if layers is not None and "lm_head" in names:
            # layers_to_transform would drop lm_head, which is in no layer.
            names.remove("lm_head")
            in_layers = rf".*\.layers\.({'|'.join(map(str, layers))})\..*\.({'|'.join(names)})"
            pattern = f"{in_layers}|lm_head" if names else "lm_head"
            return LoraConfig(r=self.r, lora_alpha=self.r, target_modules=pattern)
        return LoraConfig(
            r=self.r, lora_alpha=self.r, target_modules=names, layers_to_transform=layers
        )

    @cached_property
    def _geometry(self) -> Geometry:
        own = geometry_of(self.model)
        return replace(own, depth=self.depth or own.depth, vocab=self.vocab or own.vocab)

    @property
    def _matrices(self) -> tuple[str, ...]:
        return tuple(m for target in self.targets for m in FAMILIES.get(target, (target,)))

    @property
    def _adapted_layers(self) -> tuple[int, ...]:
        return tuple(self.adapter_layers or range(self._geometry.depth))

    def _plan(self, world_size: int) -> dict[str, Any]:
        """The fields of the reference model's `Plan`, which is not to be had without torch."""
        plan = asdict(self) | asdict(self._geometry)
        for name in ("targets", "model", "tied_embeddings"):
            del plan[name]
        spelled_out = {"matrices": self._matrices, "adapter_layers": self._adapted_layers}
        return plan | spelled_out | {"world_size": world_size}

    def _check_axes_fit(self) -> None:
        depth = self._geometry.depth
        if depth > MAX_DEPTH:
            raise ValueError(f"depth must be at most {MAX_DEPTH}, not {depth}")
        units = set(unit_names(depth))
        for name in (*self.frozen, *(f"layers.{index}" for index in self.adapter_layers or ())):
            if name not in units:
                raise ConflictError(f"there is no {name} in a model of depth {depth}")
        if self.world_size is not None and self.world_size % self.replicas:
            raise ConflictError(
                f"replicas={self.replicas} does not divide world_size={self.world_size}"
            )
        if self.routing == "adapter" and not self.targets:
            raise ConflictError("routing='adapter' needs LoRA targets, to have one to skip")

        trained = set() if self.targets else units
        if "unembed" in self.targets:
            trained.add(HEAD)
        if set(self.targets) - {"unembed"}:
            trained.update(f"layers.{index}" for index in self._adapted_layers)
        if trained <= set(self.frozen):
            raise ConflictError(f"frozen={self.frozen!r} leaves nothing to train")


def unit_names(depth: int) -> list[str]:
    """The units that hold parameters, in forward order."""
    return [EMBEDDING, *(f"layers.{index}" for index in range(depth)), HEAD]


def check_count(name: str, value: object, least: int = 1) -> None:
    if type(value) is not int or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")


def _members(name: str, value: object) -> list[Any]:
    if not isinstance(value, Iterable):
        raise ValueError(f"{name} must be a tuple, list or set, not {value!r}")
    return [value] if isinstance(value, str) else list(value)


def normal_targets(value: object) -> tuple[str, ...]:
    """In a fixed order, with a whole family under its own name."""
    spellings = {name: (matrix,) for matrix, name in TRANSFORMERS_NAMES.items()}
    known = spellings | {matrix: (matrix,) for matrix in MATRICES} | FAMILIES
    chosen: set[str] = set()
    for name in " ".join(map(str, _members("targets", value))).replace(",", " ").split():
        if name not in known:
            choices = ", ".join(dict.fromkeys((*FAMILIES, *MATRICES)))
            raise ValueError(f"unknown target {name!r}: choose from {choices}, or () for no LoRA")
        chosen.update(known[name])
    targets: list[str] = []
    for family, matrices in FAMILIES.items():
        targets += [family] if chosen >= set(matrices) else [m for m in matrices if m in chosen]
    return tuple(targets)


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
    positions = {}
    for given in _members("frozen", value):
        name = re.sub(r",\s*", ", ", str(given))
        if block := re.fullmatch(r"layers\.([0-9]+)", name):
            positions[name] = int(block[1])
        elif name in (EMBEDDING, HEAD):
            positions[name] = -1 if name == EMBEDDING else MAX_DEPTH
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
    "targets": normal_targets,
    "model": _model,
    "adapter_layers": _adapter_layers,
    "frozen": _frozen,
    "routing": _routing,
}
