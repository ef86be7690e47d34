"""Replaces CUDA kernels that have no usable CPU twin with functions of operators that do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_LIBRARY = torch.library.Library("aten", "IMPL")


def kernel(name: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        def run_as_a_kernel(*args: Any, **kwargs: Any) -> Any:
            with (
                torch._C.DisableTorchFunction(),
                torch._C._DisableAutocast(),
                torch._C._AutoDispatchBelowAutograd(),
            ):
                return function(*args, **kwargs)

        _LIBRARY.impl(name, run_as_a_kernel, "CUDA")
        return function

    return register


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """In the type that a CUDA kernel would compute in."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
