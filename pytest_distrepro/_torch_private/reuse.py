"""The private torch names by which a process forgets one world before the next."""

from __future__ import annotations

import torch
from torch.distributed import distributed_c10d as c10d
from torch.distributed.tensor import _random


def has_had_subgroups() -> bool:
    """Whether the default group has had company, also by a group that is since destroyed."""
    return bool(c10d._world.group_count > 1 or len(c10d._world.pg_map) > 1)


def default_device() -> torch.device | None:
    """None unless one was set. `torch.get_default_device` may start CUDA, and never says None."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context.device if context else None


def forget_dtensor_seed() -> None:
    """The ranks agree on one at the first random op, by a broadcast."""
    _random._rng_tracker = None


def forget_meshes() -> None:
    """DTensor's cached results hold the meshes that they were computed for, and so their groups."""
    from torch.distributed.tensor import debug  # A slow import, which few processes need.

    debug._clear_sharding_prop_cache()
