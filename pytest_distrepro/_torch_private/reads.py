"""The private torch names that the log of reads leans on."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _python_dispatch
from torch.utils.data import dataloader

LOADER_ITERATOR = dataloader._BaseDataLoaderIter
COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")

# Called with an operator and its arguments. It must run the operator, and return the result.
OperatorHook = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class OperatorMode(_python_dispatch.TorchDispatchMode):
    """Sends each operator on plain tensors through a hook, on the thread that enters the mode."""

    supports_higher_order_operators = True

    def __init__(self, hook: OperatorHook) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._hook = hook

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Its wrapper would add frames of torch's between a call and its record.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if FakeTensor in types or not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        # For `detach`, torch also lists subclasses that handle no operator, such as `Parameter`.
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # A DTensor then calls operators on its local tensors.
        return self._hook(func, args, kwargs)


class Schema(NamedTuple):
    namespace: str
    name: str
    arguments: tuple[str, ...]
    written: frozenset[str]  # The arguments that it changes in place.
    outs: frozenset[str]  # Those of them that it never reads.
    run: Callable[..., Any]  # Runs the operator, with no Python frame in between.


def schema_of(operator: Any) -> Schema:
    arguments = operator._schema.arguments
    namespace, _, name = operator._schema.name.partition("::")
    return Schema(
        namespace,
        name,
        tuple(each.name for each in arguments),
        frozenset(each.name for each in arguments if each.alias_info and each.alias_info.is_write),
        frozenset(each.name for each in arguments if each.is_out),
        operator._op,
    )


def outside_modes() -> AbstractContextManager[object]:
    return _python_dispatch._disable_current_modes()


def has_plain_storage(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's values lie in a storage of its own, as strided elements."""
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
        return False
    is_wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    return not is_wrapper and torch._C._has_storage(tensor)


def switch_off_compilation() -> None:
    """Make `torch.compile` do nothing, without paying for an import of dynamo."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    if "torch._dynamo" in sys.modules:  # Something may have been compiled already.
        torch.compiler.set_stance("force_eager")


def dataset_of(iterator: Any) -> Any:
    return iterator._dataset
