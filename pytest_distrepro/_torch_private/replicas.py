"""The private torch names by which replicas are found and read.

A *replica* is one rank's copy of a parameter or a buffer that other ranks hold too. DDP, FSDP1 and
FSDP2 each have their own way of saying which tensors those are, and over which group.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from .lazy import is_dtensor, is_fsdp1

RUNNING_NORM = _NormBase  # Batch and instance norms, whose buffers are running statistics.
OPTIMIZER_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__  # Around every `step`.


@contextmanager
def unobserved() -> Iterator[None]:
    """Keep our ops from autograd, autocast and the program's modes, such as a FLOP counter."""
    with (
        torch.no_grad(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
    ):
        yield


def without_modes() -> tuple[Any, Any]:
    """Return the two contexts that hide an op from the program's modes, and cost little."""
    return torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch()


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a DTensor, without autograd. Any other tensor is its own."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def has_plain_memory(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's bytes can be read as they lie.

    They cannot if it is sparse, wraps other tensors, is on another kind of device or was freed.
    """
    if tensor.layout is not torch.strided or not (tensor.is_cpu or tensor.is_cuda):
        return False
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python) or tensor.is_quantized:
        return False
    return not nn.parameter.is_lazy(tensor) and tensor.untyped_storage().nbytes() > 0


def writes_to(tensor: torch.Tensor) -> int:
    """Return how often a tensor has been written in place. An inference tensor does not count."""
    return 0 if tensor.is_inference() else tensor._version


def ddp_ignores(model: Any) -> set[str]:
    """Return the names of the parameters and buffers that DDP leaves to each rank.

    DDP's own list also has those that it merely reduces later, and spells the root's `x` as `.x`.
    """
    delayed = set(map(id, model._delay_all_reduce_params))
    ignored = {name.removeprefix(".") for name in model.parameters_to_ignore}
    for name, parameter in model.module.named_parameters():
        if id(parameter) in delayed:
            ignored.discard(name)
    return ignored


def module_in(wrapper: Any) -> nn.Module | None:
    """Return a DDP wrapper's module. It has none if its constructor raised."""
    module: nn.Module | None = vars(wrapper).get("_modules", {}).get("module")
    return module


def ddp_runs_local_sgd(model: Any) -> bool:
    hooks = getattr(model, "_comm_hooks", ())
    return any(getattr(hook, "__name__", "") == "post_localSGD_hook" for hook, _ in hooks)


def ignored_by_fully_shard(frame: FrameType | None) -> list[nn.Parameter]:
    """Return the `ignored_params` of the `fully_shard` call that this frame is below.

    They are found by name, because the helper that is handed them changes from release to release.
    """
    while frame and "ignored_params" not in frame.f_code.co_varnames:
        frame = frame.f_back
    if frame is None:
        return []
    return list(frame.f_locals["ignored_params"] or ())


def is_root(state: Any) -> bool:
    """Return whether a state of either FSDP is the outermost. The first forward pass decides."""
    return bool(state._is_root)


def is_nested(state: Any) -> bool:
    """Return whether a state is known to lie within another. Before a forward pass, none is."""
    return state._is_root is False


def sharded_modules(state: Any) -> tuple[nn.Module, ...]:
    return tuple(state._modules)


def _units_under(root: Any) -> Iterator[Any]:
    """Yield the units under a root state of FSDP2, the outermost first."""
    for state in root._state_ctx.all_states:
        for unit in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
            if unit is not None:
                yield unit


def sharded_by_unsharded(root: Any) -> dict[int, nn.Parameter]:
    """Return FSDP2's shards, by the id of what its modules hold in their place when gathered."""
    shards = {}
    for unit in _units_under(root):
        for managed in unit.fsdp_params:
            if (unsharded := getattr(managed, "_unsharded_param", None)) is not None:
                shards[id(unsharded)] = managed.sharded_param
            if (between := getattr(managed, "_sharded_post_forward_param", None)) is not None:
                shards[id(between)] = managed.sharded_param
    return shards


def data_parallel_groups(root: Any) -> list[Any]:
    """Return the groups over which an FSDP2 model is sharded and replicated.

    They are read from its outermost unit, because inner ones may be experts with other groups.
    """
    for unit in _units_under(root):
        names = ("shard_process_group", "replicate_process_group")
        groups = [getattr(unit.mesh_info, name, None) for name in names]
        return list(filter(None, groups))
    return []


def fsdp1_groups(wrapper: Any) -> list[Any]:
    """Return an FSDP1 wrapper's group, and with hybrid sharding also its group across nodes."""
    return list(filter(None, [wrapper.process_group, getattr(wrapper, "_inter_node_pg", None)]))


def fsdp1_replica_groups(wrapper: Any) -> list[Any]:
    """Return the groups whose ranks hold the same shard as this one.

    With one rank to shard over, FSDP1 turns a hybrid strategy into `NO_SHARD`. The program has
    still declared the ranks of the other group to be replicas.
    """
    groups = fsdp1_groups(wrapper)
    if wrapper._handle.uses_sharded_strategy:
        return groups[1:]  # The ranks of the first group hold different shards.
    return groups


def fsdp1_wrapper_of(parameter: torch.Tensor, root: nn.Module) -> Any:
    """Return the wrapper whose flat parameter this is, if any."""
    if not is_flattened(parameter):
        return None
    for _, wrapper in fsdp1_units(root):
        if flat_parameter(wrapper) is parameter:
            return wrapper
    return None


def fsdp1_units(root: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield each wrapper that has parameters, with its name in the unwrapped model."""
    for name, module in root.named_modules():
        if is_fsdp1(module) and module._handle:
            yield unwrapped_name(name), module


def unwrapped_name(name: str) -> str:
    """Return a dotted name without the parts that FSDP1 and activation checkpointing add."""
    wrappers = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")
    return ".".join(part for part in name.split(".") if part not in wrappers)


def flat_parameter(wrapper: Any) -> nn.Parameter:
    parameter: nn.Parameter = wrapper._handle.flat_param
    return parameter


def shard_of(flat: Any) -> torch.Tensor:
    """Return this rank's part of a flat parameter, whose own data may be gathered or cast."""
    shard: torch.Tensor = getattr(flat, "_local_shard", flat)
    return shard


def originals_in(flat: Any) -> list[nn.Parameter]:
    """Return what an optimizer holds in place of a flat parameter, with `use_orig_params`."""
    return list(flat._params or ())


def is_flattened(parameter: torch.Tensor) -> bool:
    """Return whether FSDP1 has taken a parameter into a flat one, or it is such a flat one."""
    return bool(getattr(parameter, "_fsdp_flattened", False))


def fsdp1_ignores(wrapper: Any) -> list[nn.Parameter]:
    return list(wrapper._ignored_params)
