"""Reads and writes what one rank holds of a parameter, whichever library has split it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ..._model.training import Array, Box, Summand
from ..._storage.arrays import ArrayFolder
from ..._torch_private import training as private
from ..._torch_private.replicas import has_plain_memory, is_flattened

Key = tuple[int, int | None, int]  # Tells one shard from another.


def array_of(tensor: torch.Tensor) -> Array:
    """Return a tensor's elements on the host. All floats but float64 become float32."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    is_wide = tensor.dtype is torch.float64 or not tensor.is_floating_point()
    dtype = torch.float64 if is_wide else torch.float32
    return tensor.detach().to_dense().cpu().to(dtype).reshape(-1).numpy()


def rounding_of(dtype: torch.dtype) -> float:
    """Return the largest relative error of rounding a number to this dtype."""
    return torch.finfo(dtype).eps / 2 if dtype.is_floating_point else 0.0


@dataclass(frozen=True, eq=False)
class Shard:
    holder: torch.Tensor  # What an optimizer holds for it.
    memory: torch.Tensor  # What has its values.
    shape: tuple[int, ...]  # Of the whole parameter if there is a box.
    box: Box | None
    span: slice | None = None  # Its place in `memory`, if that has other parameters too.
    mirrors: tuple[torch.Tensor, ...] = ()  # Copies that the forward pass computes with.

    @property
    def key(self) -> Key:
        return id(self.holder), self.span.start if self.span else None, self.size

    @property
    def size(self) -> int:
        return self.box.size if self.box else math.prod(self.shape)

    @property
    def is_readable(self) -> bool:
        memory = private.local_values(self.memory)
        return has_plain_memory(memory) and memory.is_floating_point() and self.size > 0

    def values(self) -> torch.Tensor:
        """Return the tensor itself, and no copy."""
        memory = private.local_values(self.memory).data
        return memory.view(-1)[self.span] if self.span else memory

    def write(self, array: Array) -> None:
        for tensor in (self.values(), *self.mirrors):
            tensor.data.copy_(torch.from_numpy(array).view(tensor.shape))

    def save_gradient(self, folder: ArrayFolder) -> str | Summand | None:
        gradient = self.holder.grad
        if gradient is None:
            return None
        values = private.local_values(gradient)
        if self.span and self.holder is self.memory:
            values = values.reshape(-1)[self.span]
        name = folder.save(array_of(values))
        placements = getattr(self.holder, "placements", None)
        if isinstance(gradient, DTensor) and gradient.placements != placements:
            return _summand(name, gradient)
        return name


def _summand(name: str, gradient: DTensor) -> Summand:
    """Describe a gradient that torch would redistribute, since we must not issue a collective."""
    mesh, weight = gradient.device_mesh, 1.0
    for dimension, placement in enumerate(gradient.placements):
        if placement.is_replicate() or placement.is_partial("avg"):
            weight /= mesh.size(dimension)
    return Summand(name, _box_of(gradient), weight, tuple(mesh.mesh.flatten().tolist()))


def _box_of(tensor: DTensor) -> Box:
    return Box(tuple(tensor.shape), private.local_ranges(tensor))


def shard_of(tensor: torch.Tensor) -> Shard:
    if fragment := private.deepspeed_fragment(tensor):
        return _from_fragment(fragment)
    box = _box_of(tensor) if isinstance(tensor, DTensor) else None
    return Shard(tensor, tensor, tuple(tensor.shape), box)


def _from_fragment(fragment: private.Fragment) -> Shard:
    holder, flat, in_flat, in_whole, size, shape, mirrors = fragment
    box = Box.between(in_whole, in_whole + size, math.prod(shape))
    return Shard(holder, flat, shape, box, slice(in_flat, in_flat + size), mirrors)


def is_whole_tensor(tensor: Any) -> bool:
    """Return whether `shard_of` can describe it. Only their wrapper knows what FSDP1's are."""
    return not is_flattened(tensor) and not nn.parameter.is_lazy(tensor)


def shards_in(root: nn.Module) -> Iterator[tuple[nn.Module, str, Shard]]:
    """Yield each parameter under a module: the module that has it, its name there, its shard."""
    for module in nn.Module.modules(root):
        for owner, name, fragment in private.fsdp1_fragments(module):
            yield owner, name, _from_fragment(fragment)
        for name, parameter in private.own_parameters(module):
            if is_whole_tensor(parameter):
                yield module, name, shard_of(parameter)
