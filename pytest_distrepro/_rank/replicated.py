"""Describes the argument of `assert_replicated`: a name, a form and a digest for each leaf."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping

import torch
import torch.distributed as dist
from torch import nn

from .._model.replicas import Value
from .._record.replicas.digests import bytes_of, pieces_of
from .._torch_private import replicas as private
from .._torch_private.lazy import is_dtensor

_DEEPEST = 100


def members_of(group: object, world_size: int) -> tuple[int, ...]:
    """Return the ranks of the `group` that the user has passed. A rank outside it gets none."""
    __tracebackhide__ = True
    if group is None:
        return tuple(range(world_size))
    if isinstance(group, dist.ProcessGroup):
        return tuple(sorted(dist.get_process_group_ranks(group)))
    if group == dist.GroupMember.NON_GROUP_MEMBER:  # What `new_group` gives the other ranks.
        return ()
    raise TypeError(
        f"assert_replicated takes a process group, such as mesh.get_group(...), not {group!r}"
    )


def values_in(value: object, name: str = "value", depth: int = 0) -> Iterator[Value]:
    """Yield a description of each tensor and plain value within `value`, named by its path."""
    __tracebackhide__ = True
    if depth > _DEEPEST:
        raise ValueError(f"assert_replicated takes at most {_DEEPEST} levels of nesting")
    if isinstance(value, torch.Tensor):
        yield _of_tensor(name, value)
    elif isinstance(value, nn.Module):
        prefix = f"{name}." if depth else ""
        for path, tensor in _state_of(value):
            yield _of_tensor(prefix + path, tensor)
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from values_in(inner, f"{name}[{key!r}]", depth + 1)
    elif isinstance(value, list | tuple | Iterator):
        for index, inner in enumerate(value):
            yield from values_in(inner, f"{name}[{index}]", depth + 1)
    elif value is None or isinstance(value, int | float | str):  # As in an optimizer's state.
        yield Value(name, type(value).__name__, hashlib.sha256(repr(value).encode()).digest())
    else:
        raise TypeError(
            "assert_replicated takes a tensor, a module, or dicts and lists of them,"
            f" and {name} is a {type(value).__name__}"
        )


def _state_of(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a module's parameters and buffers, except the running statistics of its norms.

    Each rank gathers those from its own batches, so they rightly differ.
    """
    yield from module.named_parameters()
    for path, inner in module.named_modules():
        if not isinstance(inner, private.RUNNING_NORM):
            yield from inner.named_buffers(path, recurse=False)


def _of_tensor(name: str, tensor: torch.Tensor) -> Value:
    """Describe a tensor. A DTensor also names its shard, since only like shards are compared."""
    __tracebackhide__ = True
    form = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    part: tuple[int, ...] = ()
    if is_dtensor(tensor):
        places = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=False)
        part = tuple(place for place, placement in places if not placement.is_replicate())
    data = private.local(tensor).detach()
    if hasattr(data, "wait"):  # What a functional collective returns.
        data = data.wait()
    with private.unobserved():
        if data.layout is not torch.strided:
            data = data.to_dense()
        if not data.numel():
            return Value(name, form, b"", part)
        if not private.has_plain_memory(data):
            raise TypeError(
                f"assert_replicated cannot read {name}, a {type(data).__name__} on {data.device}"
            )
        digest = hashlib.sha256()
        for piece in pieces_of(data):
            digest.update(bytes_of(piece).cpu().numpy().data)
        return Value(name, form, digest.digest(), part)
