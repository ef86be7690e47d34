"""Connects torch to the virtual device, and replaces the parts of it that need real device code."""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import Any, NoReturn

import torch

from . import IS_WEIGHTLESS
from .notices import refusal, say_once


def adapt(_torch: ModuleType) -> None:
    built_for = os.environ.get("DISTREPRO_VIRTUAL_TORCH")
    if torch.__version__ != built_for:
        raise ImportError(
            f"These virtual GPUs were built for torch {built_for}, and {sys.executable} has "
            f"{torch.__version__}: start them from the environment that the program runs in."
        )
    from . import device

    device.library.wrapCudaKernels()
    from . import attention, norms, operators  # noqa: F401  They replace some of those kernels.

    torch._TorchCompileInductorWrapper.__call__ = _run_eagerly  # type: ignore[method-assign,assignment]
    torch.cuda.CUDAGraph.__new__ = _refuse_graphs  # type: ignore[method-assign]
    _count_saving_as_reading()
    if IS_WEIGHTLESS:
        from . import saving

        device.library.skipLargeKernels()
        device.compute_pickled_objects()
        saving.adapt_torch()


def _run_eagerly(_backend: Any, graph: torch.fx.GraphModule, *_: Any, **__: Any) -> Any:
    """Stand in for Inductor. Dynamo still traces, so guards and graph breaks work as usual."""
    say_once("On virtual GPUs torch.compile traces as usual, and runs its graphs without Inductor.")
    return graph.forward


def _refuse_graphs(*_: Any, **__: Any) -> NoReturn:
    raise refusal("CUDA graphs", "switch them off")


def switch_off_torchtitans_graphs(module: Any) -> None:
    """Give torchtitan the answer that it gets on cards which have no graphs."""

    def are_supported() -> bool:
        say_once("On virtual GPUs torchtitan runs its steps without CUDA graphs.")
        return False

    module.cuda_graphs_supported = are_supported


def scan_each_list_once(planning: Any) -> None:
    """Keep DTensor's plan of an optimizer's first step from taking quadratic time.

    For each tensor of a `_foreach` operator, it scans all the others for a strided shard, and does
    nothing if there is none. That costs a rank seconds, and here the ranks take turns on few cores.
    """
    propagate = getattr(planning, "_propagate_use_strided_shard_flag", None)
    if propagate is None:
        return
    last_without_any = None

    def propagate_if_needed(strategy: Any, call: Any) -> None:
        nonlocal last_without_any
        if call is last_without_any:
            return
        placements = (each for spec in call.args_spec for each in spec.placements)
        if any(isinstance(each, planning._StridedShard) for each in placements):
            propagate(strategy, call)
        else:
            last_without_any = call

    planning._propagate_use_strided_shard_flag = propagate_if_needed


def _count_saving_as_reading() -> None:
    """Let the race detector see pickling, which reads a tensor's storage with no operator."""
    reduce: Any = torch.Tensor._reduce_ex_internal

    def read_and_reduce(tensor: Any, protocol: int) -> Any:
        if type(tensor) is torch.Tensor and tensor.is_cpu:
            tensor.resolve_neg()  # It does nothing, and counts as a read.
        return reduce(tensor, protocol)

    torch.Tensor._reduce_ex_internal = read_and_reduce  # type: ignore[method-assign]
