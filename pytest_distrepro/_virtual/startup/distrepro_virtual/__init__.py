"""Adapts torch, and the libraries that bring GPU kernels of their own, to virtual GPUs.

Each library is adapted as soon as it has been imported. Nothing here imports it any sooner, so a
Python process that never uses torch pays nothing.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

IS_WEIGHTLESS = os.environ.get("DISTREPRO_VIRTUAL_WEIGHTLESS") == "1"

# For each of their modules, our module and the function in it that is called with theirs.
_ADAPTERS = {
    "torch": "torch_itself.adapt",
    "triton.language.extra.libdevice": "triton_kernels.adapt_libdevice",
    "triton.runtime.autotuner": "triton_kernels.adapt_autotuner",
    "triton.runtime.interpreter": "triton_kernels.adapt_interpreter",
    "bitsandbytes": "bitsandbytes_kernels.adapt",
    "deepspeed.ops.adam.fused_adam": "deepspeed_kernels.adapt_adam",
    "deepspeed.ops.lamb.fused_lamb": "deepspeed_kernels.adapt_lamb",
    "deepspeed.ops.lion.fused_lion": "deepspeed_kernels.adapt_lion",
    "kernels": "notices.refuse_hub_kernels",
    "torchtitan.distributed.cuda_graph": "torch_itself.switch_off_torchtitans_graphs",
}
_WEIGHTLESS_ADAPTERS = {
    "safetensors": "saving.adapt_safetensors_reading",
    "safetensors.torch": "saving.adapt_safetensors_writing",
    "torch.distributed.tensor._sharding_prop": "torch_itself.scan_each_list_once",
    "huggingface_hub.hf_api": "checkpoints.refuse_uploads",
}


def watch_imports() -> None:
    adapters = dict(_ADAPTERS)
    if IS_WEIGHTLESS:
        adapters |= _WEIGHTLESS_ADAPTERS
        import_module(f"{__name__}.checkpoints").protect()
    sys.meta_path[:0] = _AdaptingFinder(adapters), _FlashAttentionFinder()


class _FlashAttentionFinder:
    """Finds our `flash_attn` and its metadata, even after `sys.path` has been replaced."""

    _FOLDER = os.path.dirname(__path__[0])  # noqa: PTH120  pathlib is slow to import.

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._FOLDER]) if name == "flash_attn" else None

    def find_distributions(self, context: Any = None) -> Any:
        from importlib.metadata import DistributionFinder

        name = getattr(context, "name", None)
        return PathFinder.find_distributions(
            DistributionFinder.Context(name=name, path=[self._FOLDER])
        )


class _AdaptingFinder:
    """A finder that leaves the search to the others, and adds a step to the loader they choose."""

    def __init__(self, adapters: dict[str, str]) -> None:
        self._adapters = adapters
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._adapters or name in self._searching:
            return None
        from importlib.util import find_spec

        self._searching.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._searching.remove(name)
        if spec and spec.loader:
            spec.loader = _AdaptingLoader(spec.loader, self._adapters[name])  # type: ignore[assignment]
        return spec


class _AdaptingLoader:
    def __init__(self, loader: Any, adapter: str) -> None:
        self._loader = loader
        self._adapter = adapter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        ours, _, function = self._adapter.partition(".")
        getattr(import_module(f"{__name__}.{ours}"), function)(module)
