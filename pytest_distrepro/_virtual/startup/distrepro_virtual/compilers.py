"""`torch.compile` and CUDA graphs, which would both need real device code."""

from __future__ import annotations

import logging
from functools import cache
from typing import Any, NoReturn

import torch


def adapt() -> None:
    torch._TorchCompileInductorWrapper.__call__ = _run_eagerly  # type: ignore[method-assign,assignment]
    torch.cuda.CUDAGraph.__new__ = _refuse_graphs  # type: ignore[method-assign]


def _run_eagerly(_backend: Any, graph: torch.fx.GraphModule, *_: Any, **__: Any) -> Any:
    """Dynamo still traces, so graph breaks, guards and the operators that need it all work."""
    _give_notice()
    return graph.forward


@cache
def _give_notice() -> None:
    # Not a warning, which a test suite may turn into an error.
    logging.getLogger(__name__).warning(
        "On virtual GPUs torch.compile traces as usual, and runs its graphs without Inductor."
    )


def _refuse_graphs(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError("Virtual GPUs do not support CUDA graphs: switch them off.")
