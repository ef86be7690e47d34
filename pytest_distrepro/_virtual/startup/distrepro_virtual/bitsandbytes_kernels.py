"""Runs bitsandbytes' operators by its own implementations in plain torch, not its CUDA library."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

import torch

from .notices import refusal, say_once
from .registry import as_kernel

_LIBRARY = torch.library.Library("bitsandbytes", "IMPL")
_ANY_DEVICE = torch._C.DispatchKey.CompositeExplicitAutograd


def adapt(bitsandbytes: ModuleType) -> None:
    _remove_compilation(bitsandbytes.default_ops)
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("bitsandbytes::"):
            reference = _reference_for(name.partition("::")[2], bitsandbytes.cpu_ops)
            _LIBRARY.impl(name, as_kernel(_announced(reference)), "CUDA", allow_override=True)

    # Paged optimizers keep their state in CUDA's managed memory. Here it is ordinary memory.
    optimizer = sys.modules["bitsandbytes.optim.optimizer"].Optimizer8bit
    optimizer.get_state_buffer = lambda _self, p, dtype=torch.float32: torch.zeros_like(
        p, dtype=dtype
    )
    vars(sys.modules["bitsandbytes.functional"])["lib"] = _MissingLibrary()


def _remove_compilation(module: ModuleType) -> None:
    """Unwrap the helpers that it compiles, which would be traced anew for each shape."""
    for name, function in list(vars(module).items()):
        if "compiled_fn" in getattr(getattr(function, "__code__", None), "co_freevars", ()):
            setattr(module, name, function.__wrapped__)


def _reference_for(name: str, cpu_kernels: ModuleType) -> Callable[..., Any]:
    operator_name, _, overload = name.partition(".")
    operator = getattr(torch.ops.bitsandbytes, operator_name).default
    if overload == "out":
        return partial(_into_last_argument, operator)
    if operator.has_kernel_for_dispatch_key(_ANY_DEVICE):
        return partial(operator._op_dk, _ANY_DEVICE)
    # The 8-bit optimizers are registered for the CPU alone, but are plain torch too.
    return getattr(cpu_kernels, f"_{name}_cpu", partial(_refuse, name))


def _into_last_argument(operator: Callable[..., torch.Tensor], *args: Any) -> None:
    *inputs, out = args
    out.copy_(operator(*inputs).view_as(out))


def _announced(reference: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        say_once("On virtual GPUs bitsandbytes' own plain-torch code stands in for its kernels.")
        return reference(*args, **kwargs)

    return run


def _refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    raise refusal(f"bitsandbytes' {name}", "use its 4-bit layers or its optimizers")


class _MissingLibrary:
    """Takes the place of the CUDA library, for the few functions that call it directly."""

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        return partial(_refuse, name)
