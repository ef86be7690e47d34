"""The private names by which a program's training is recorded and steered."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.data.dataloader import _BaseDataLoaderIter

from .replicas import local, shard_of

MODULE_CALL = nn.Module, "_call_impl"  # Unlike a global forward hook, it sees keyword arguments.
EPOCH_START = _BaseDataLoaderIter, "__init__"
# `torch.nn.functional` looks its dropouts up here at each call, however it was imported itself.
DROPOUT_OWNERS = torch._VF, torch
_DROPOUTS = ("dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout")
DROPOUT_NAMES = (*_DROPOUTS, *(f"{name}_" for name in _DROPOUTS))
# `clip_grad_norm_` calls the first, and some trainers call the second. They are one function.
CLIPPING = (nn.utils.clip_grad, "_clip_grads_with_norm_"), (nn.utils, "clip_grads_with_norm_")
# These functions take a prediction and then its target. `torch.nn.functional` calls the former.
_LOSSES = "binary_cross_entropy cross_entropy_loss huber_loss l1_loss mse_loss nll_loss_nd"
TAKING_TARGETS = (
    *((torch._C._nn, name) for name in (*_LOSSES.split(), "smooth_l1_loss")),
    (torch, "binary_cross_entropy_with_logits"),
    (torch.Tensor, "__sub__"),
)

flatten, unflatten = tree_flatten, tree_unflatten  # Of nested lists, tuples and dicts.


def wrap_collate(iterator: Any, wrap: Callable[[Any], Any]) -> None:
    """Replace the function that a new loader iterator gives each list of samples to."""
    iterator._collate_fn = wrap(iterator._collate_fn)


def own_parameters(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    for name, parameter in module._parameters.items():
        if parameter is not None:
            yield name, parameter


def local_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return the plain tensor that holds this rank's part of a DTensor or a flat parameter."""
    values = local(shard_of(tensor))
    return values.trigger_wait() if isinstance(values, AsyncCollectiveTensor) else values


def local_ranges(tensor: DTensor) -> tuple[tuple[int, int], ...]:
    """Return where this rank's part lies in each dimension of the whole."""
    shape, offsets = compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    if len(offsets) != tensor.ndim:  # The rank is not in the mesh.
        return ((0, 0),) * tensor.ndim
    return tuple((offset, offset + size) for offset, size in zip(offsets, shape, strict=True))


class Fragment(NamedTuple):
    """A stretch of a flattened parameter, which lies in a larger flat tensor."""

    holder: torch.Tensor  # What the optimizer is given for it.
    flat: torch.Tensor
    start_in_flat: int
    start_in_whole: int
    size: int
    shape: tuple[int, ...]  # Of the whole parameter.
    mirrors: tuple[torch.Tensor, ...] = ()  # Copies of it that the forward pass computes with.


def fsdp1_fragments(wrapper: nn.Module) -> Iterator[tuple[nn.Module, str, Fragment]]:
    """Yield each parameter that an FSDP1 wrapper has flattened, with its module and name."""
    if not isinstance(wrapper, FullyShardedDataParallel) or not wrapper._handle:
        return
    flat: Any = wrapper._handle.flat_param
    fragments = {}
    for place, (name, module, _) in enumerate(flat._param_infos):
        shard = flat._shard_param_infos[place]
        fragments[module, name] = Fragment(
            holder=flat._params[place] if flat._params else flat,
            flat=flat,
            start_in_flat=shard.offset_in_shard or 0,
            start_in_whole=shard.intra_param_start_idx or 0,
            size=shard.numel_in_shard or 0,
            shape=tuple(flat._shapes[place]),
        )
        yield module, name, fragments[module, name]
    for tied in flat._shared_param_infos:
        yield tied.module, tied.param_name, fragments[tied.prim_module, tied.prim_param_name]


def deepspeed_fragment(parameter: Any) -> Fragment | None:
    """Return this rank's part of a parameter, if DeepSpeed has partitioned it or its master."""
    if hasattr(parameter, "ds_tensor"):
        return _zero_3_fragment(parameter)
    if "_hp_mapping" not in vars(parameter):  # This name is DeepSpeed's, and not torch's.
        return None
    mapping = vars(parameter)["_hp_mapping"]
    shape = tuple(parameter.shape)
    if mapping is None:  # Other ranks have all of it.
        return Fragment(parameter, parameter, 0, 0, 0, shape)
    masters = mapping.hp_fragment._base
    in_flat, in_whole = mapping.hp_fragment_address, mapping.lp_fragment_address
    mirrors = (mapping.lp_fragment,)
    return Fragment(masters, masters, in_flat.start, in_whole.start, in_flat.numel, shape, mirrors)


def _zero_3_fragment(parameter: Any) -> Fragment:
    partition = parameter.ds_tensor
    shape = tuple(parameter.ds_shape)
    place = torch.distributed.get_rank(parameter.ds_process_group)
    start = min(place * partition.ds_numel, parameter.ds_numel)
    size = min(partition.ds_numel, parameter.ds_numel - start)  # The last one is padded.
    optimizer: Any = getattr(parameter, "_z3_optimizer", None)
    position = optimizer and optimizer.grad_position.get(optimizer.get_param_id(parameter))
    if not position:
        return Fragment(parameter, partition, 0, start, size, shape)
    group, start_in_flat, _ = position
    masters = optimizer.fp32_partitioned_groups_flat[group]
    gathered = parameter.data.view(-1)[start : start + size]  # It is empty unless it is kept.
    mirrors = tuple(each for each in (partition[:size], gathered) if each.numel() == size)
    return Fragment(masters, masters, start_in_flat, start, size, shape, mirrors)
