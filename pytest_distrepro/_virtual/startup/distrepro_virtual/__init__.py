"""Adapts torch and Triton to virtual GPUs, each as soon as it has been imported."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .triton_kernels import adapt_launches, adapt_libdevice


def watch_imports() -> None:
    sys.meta_path.insert(0, _AfterImport("torch", _adapt_torch))
    sys.meta_path.insert(0, _AfterImport("triton.runtime.jit", adapt_launches))
    sys.meta_path.insert(0, _AfterImport("triton.language.extra.libdevice", adapt_libdevice))


class _AfterImport:
    """A finder that leaves the search to the others, and adds a step to the loader they choose."""

    def __init__(self, name: str, adapt: Callable[[ModuleType], None]) -> None:
        self._name, self._adapt = name, adapt
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        from importlib.util import find_spec

        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            spec.loader = _AdaptingLoader(spec.loader, self._adapt)  # type: ignore[assignment]
        return spec


class _AdaptingLoader:
    def __init__(self, loader: Any, adapt: Callable[[ModuleType], None]) -> None:
        self._loader, self._adapt = loader, adapt

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._adapt(module)


def _adapt_torch(torch: ModuleType) -> None:
    built_for = os.environ.get("DISTREPRO_VIRTUAL_TORCH")
    if torch.__version__ != built_for:
        raise ImportError(
            f"These virtual GPUs were built for torch {built_for}, and {sys.executable} has "
            f"{torch.__version__}: start them from the environment that the program runs in."
        )
    ctypes.PyDLL(os.environ["DISTREPRO_VIRTUAL_KERNELS"]).wrapCudaKernels()
    from . import attention, compilers, norms, operators  # noqa: F401  They register kernels.

    compilers.adapt()
    _count_saving_as_reading(torch.Tensor)


def _count_saving_as_reading(tensor_type: Any) -> None:
    """Pickling reads the storage with no operator, so the race detector would not see it."""
    reduce = tensor_type._reduce_ex_internal

    def read_and_reduce(tensor: Any, protocol: int) -> Any:
        if type(tensor) is tensor_type and tensor.is_cpu:
            tensor.resolve_neg()  # It does nothing, and counts as a read.
        return reduce(tensor, protocol)

    tensor_type._reduce_ex_internal = read_and_reduce
