"""The private torch names by which a process forgets one world before the next."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from .lazy import DTENSOR


def has_had_subgroups() -> bool:
    """Return whether any group has been made beside the default one, even if it is gone by now."""
    return bool(c10d._world.group_count > 1 or len(c10d._world.pg_map) > 1)


def default_device() -> torch.device | None:
    """Return the default device, or None unless the program has set one.

    `torch.get_default_device` will not do, because it may start CUDA and never returns None.
    """
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context.device if context else None


def forget_dtensor_seed() -> None:
    """Make DTensor broadcast a seed again at its next random op, as in a new process."""
    if random := sys.modules.get(f"{DTENSOR}._random"):
        vars(random)["_rng_tracker"] = None


def forget_meshes() -> None:
    """Clear DTensor's cached results, which keep their meshes and those meshes' groups alive."""
    if DTENSOR not in sys.modules:
        return
    from torch.distributed.tensor import debug  # A slow import, which few processes need.

    debug._clear_sharding_prop_cache()


def version_of(tensor: torch.Tensor) -> int | None:
    """Return how often a tensor has been written in place. An inference tensor does not count."""
    return None if tensor.is_inference() else tensor._version


def settings() -> dict[str, object]:
    """Return torch's global settings that have no public getter, under the names of a report."""
    modes = [type(mode).__name__ for mode in torch.overrides._get_current_function_mode_stack()]
    dynamo = sys.modules.get("torch._dynamo.utils")
    return {
        "the global hooks of modules or optimizers": _global_hooks(),
        "the precision of matrix products": [
            torch._C._get_fp32_precision_getter(backend, "matmul") for backend in ("cuda", "mkldnn")
        ],
        "torch's function or dispatch modes": (
            [name for name in modes if name != "DeviceContext"],  # That one is restored.
            torch._C._len_torch_dispatch_stack(),
        ),
        "torch.compile's caches": bool(dynamo and any(dynamo.counters.values())),
        "torch.compile's settings": _changed_compiler_settings(),
    }


def _global_hooks() -> list[list[int]]:
    """Return the ids in each table of hooks that apply to all modules or to all optimizers."""
    tables = []
    for module in ("torch.nn.modules.module", "torch.optim.optimizer"):
        for name, value in vars(sys.modules[module]).items():
            if name.startswith("_global_") and isinstance(value, dict):
                tables.append(list(value))
    return tables


def _changed_compiler_settings() -> dict[str, str]:
    """Return the settings of Dynamo and Inductor that are not at their defaults."""
    changed = {}
    for module in ("torch._dynamo.config", "torch._inductor.config"):
        config = sys.modules.get(module)
        if config is None:
            continue
        for name in config._config:
            if not config._is_default(name):
                changed[name] = repr(getattr(config, name))
    return changed


def store_state() -> tuple[int, object] | None:
    """Return the number of keys in the default group's store, and the store's timeout."""
    if not c10d.is_initialized():
        return None
    store: Any = c10d._get_default_store()
    return store.num_keys(), store.timeout
