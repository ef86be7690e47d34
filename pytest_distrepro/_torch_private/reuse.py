"""The private torch names by which a process forgets one world before the next."""

from __future__ import annotations

import sys
from typing import Any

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


def version_of(tensor: torch.Tensor) -> int | None:
    """Return how often a tensor has been written in place. An inference tensor does not count."""
    return None if tensor.is_inference() else tensor._version


def settings() -> dict[str, object]:
    """Return torch's global settings that have no public getter, under the names of a report."""
    owners = sys.modules["torch.nn.modules.module"], sys.modules["torch.optim.optimizer"]
    hooks = [
        list(value)
        for owner in owners
        for name, value in vars(owner).items()
        if name.startswith("_global_") and isinstance(value, dict)
    ]
    modes = [type(mode).__name__ for mode in torch.overrides._get_current_function_mode_stack()]
    compilers = (sys.modules.get(f"torch.{name}.config") for name in ("_dynamo", "_inductor"))
    dynamo = sys.modules.get("torch._dynamo.utils")
    return {
        "the global hooks of modules or optimizers": hooks,
        "the precision of matrix products": [
            torch._C._get_fp32_precision_getter(backend, "matmul") for backend in ("cuda", "mkldnn")
        ],
        "torch's function or dispatch modes": (
            [name for name in modes if name != "DeviceContext"],  # That one is restored.
            torch._C._len_torch_dispatch_stack(),
        ),
        "torch.compile's caches": bool(dynamo and any(dynamo.counters.values())),
        "torch.compile's settings": {
            name: repr(getattr(config, name))
            for config in filter(None, compilers)
            for name in config._config
            if not config._is_default(name)
        },
    }


def store_state() -> tuple[int, object] | None:
    """Return the number of keys in the default group's store, and the store's timeout."""
    if not c10d.is_initialized():
        return None
    store: Any = c10d._get_default_store()
    return store.num_keys(), store.timeout
