"""The private torch names that tell which NCCL backend a group has, and how it is getting on."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def cuda_backend(process_group: Any) -> str:
    """Return the name of the backend that carries a group's CUDA tensors, or "" if none does.

    This is the implementation's own name, so a group that was asked for as "nccl" may give "nccl2".
    """
    for device in process_group._device_types:
        if device.type == "cuda":
            return str(process_group._get_backend(device).name())
    return ""


def is_nccl2_in_use() -> bool:
    """Return whether any of this process's groups has nccl2, or its variant "nccl-lazy"."""
    names = map(cuda_backend, list(c10d._world.pg_map))
    return any(name in ("nccl2", "nccl-lazy") for name in names)


def is_eager(process_group: Any, options: Any = None) -> bool:
    """Return whether a group set up its communicator as it was made, given its `pg_options`."""
    return process_group.bound_device_id is not None and not _is_put_off(options)


def splits_default_group(backend: str, options: Any, *, is_member: bool) -> bool:
    """Return whether `new_group` will split the default group's communicator on this rank.

    Up to torch 2.14, ranks outside the new group split even if its members, who make a gloo group,
    do not. Later releases look at the backend that was asked for.
    """
    default: Any = dist.group.WORLD
    if not is_eager(default, options):
        return False
    split_source: Any = c10d._get_split_source
    if len(inspect.signature(split_source).parameters) > 1:
        return split_source(default, backend) is not None
    return split_source(default) is not None and ("nccl" in backend or not is_member)


def _is_put_off(options: Any) -> bool:
    return bool(getattr(options, "lazy_init", False))


def flight_recorder(backend: str) -> str:
    """Return an NCCL backend's flight recorder as JSON, or "" if it has none.

    ProcessGroupNCCL's polls the events of each call that it lists, and waits for none.
    """
    bindings: Any = torch._C._distributed_c10d
    if backend == "nccl" and hasattr(bindings, "_dump_nccl_trace_json"):
        return str(bindings._dump_nccl_trace_json().decode())
    if "backend" in bindings._dump_fr_trace_json.__doc__:
        return str(bindings._dump_fr_trace_json(backend=backend).decode())
    return ""


def is_idle(card: int, handle: int) -> bool:
    """Return whether a stream has finished all its work. The handle 0 is the default stream's."""
    stream = torch.cuda.ExternalStream(handle, card) if handle else torch.cuda.default_stream(card)
    return bool(stream.query())


def abort_communicators(names: Collection[str]) -> None:
    """Abort the NCCL backends of the groups that torch knows by these names, past our hooks."""
    for process_group, name in list(c10d._world.pg_names.items()):
        if name in names and "nccl" in cuda_backend(process_group):
            process_group._get_backend(torch.device("cuda")).abort()
