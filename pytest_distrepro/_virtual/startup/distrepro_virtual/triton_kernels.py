"""Triton kernels run only in Triton's own interpreter, which gets the maths that it lacks."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

# Of one float, and named alike in CUDA's libdevice and in torch.
_ELEMENTWISE = {
    *("abs", "ceil", "floor", "trunc", "sqrt", "rsqrt", "erf", "erfc", "erfinv", "lgamma"),
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
}


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def adapt_launches(jit: ModuleType) -> None:
    launcher_for = jit.KernelInterface.__getitem__

    def refuse_unless_interpreted(kernel: Any, grid: Any) -> Any:
        if _is_interpreted():
            return launcher_for(kernel, grid)
        raise RuntimeError(
            f"Virtual GPUs do not support Triton kernels, such as {kernel}: "
            "use torch's own operators, or set TRITON_INTERPRET=1."
        )

    jit.KernelInterface.__getitem__ = refuse_unless_interpreted


def adapt_libdevice(libdevice: ModuleType) -> None:
    """Its functions are blanks for the compiler to fill in. In the interpreter they return None."""
    if _is_interpreted():
        for name, _ in inspect.getmembers(libdevice, inspect.isfunction):
            setattr(libdevice, name, _computing(name) if name in _ELEMENTWISE else _refusing(name))


def _computing(name: str) -> Callable[[Any], Any]:
    def compute(block: Any) -> Any:
        import torch

        handle = block.handle.clone()
        handle.data[...] = getattr(torch, name)(torch.from_numpy(handle.data)).numpy()
        return type(block)(handle, block.type)

    return compute


def _refusing(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any) -> NoReturn:
        raise RuntimeError(
            f"Virtual GPUs do not support Triton's libdevice.{name}: use torch's own operators."
        )

    return refuse
