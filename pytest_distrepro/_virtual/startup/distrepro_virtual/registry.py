"""Turns a Python function of torch's operators into a stand-in for one GPU kernel.

Its operators are queued on the current stream like any others, so the host still runs ahead. Only
its results take memory on the card, because the real kernel would have had no temporary tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch

from .device import Skip, allocating_scratch, is_large, skipping

_Function = TypeVar("_Function", bound=Callable[..., Any])
ATEN = torch.library.Library("aten", "IMPL")


def kernel(name: str) -> Callable[[_Function], _Function]:
    """Return a decorator that makes a function the kernel of one of aten's operators."""

    def register(function: _Function) -> _Function:
        ATEN.impl(name, as_kernel(function), "CUDA")
        return function

    return register


def as_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hide the function's operators from autograd, autocast and subclasses, and fuse them."""
    run = fused(function)

    def run_as_kernel(*args: Any, **kwargs: Any) -> Any:
        with (
            torch._C.DisableTorchFunction(),
            torch._C._DisableAutocast(),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            return run(*args, **kwargs)

    return run_as_kernel


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep the function's temporaries off the card, and skip it whole if an argument is large."""

    def run_fused(*args: Any, **kwargs: Any) -> Any:
        arguments = [*args, *kwargs.values()]
        is_skipped = any(map(is_large, arguments))
        with skipping(Skip.EVERYTHING) if is_skipped else nullcontext():
            with allocating_scratch():
                results = function(*args, **kwargs)
            if isinstance(results, tuple):
                return tuple(_moved_to_card(result, arguments) for result in results)
            return _moved_to_card(results, arguments)

    return run_fused


def _moved_to_card(result: Any, arguments: list[Any]) -> Any:
    is_new = not any(result is argument for argument in arguments)
    if is_new and isinstance(result, torch.Tensor) and result.is_cuda:
        return result.clone()
    return result


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor in the type that a CUDA kernel would compute in."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
