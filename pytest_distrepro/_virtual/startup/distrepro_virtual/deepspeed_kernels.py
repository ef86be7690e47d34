"""The steps of DeepSpeed's fused optimizers, which it would compile with nvcc.

Each function takes the arguments of the kernel that it replaces. DeepSpeed has no version of these
in plain torch that works on lists of device tensors.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .notices import say_once
from .registry import as_kernel, widened


def adapt_adam(module: ModuleType) -> None:
    _replace_builder(module, "FusedAdam", multi_tensor_adam=_for_each_parameter(_adam))


def adapt_lion(module: ModuleType) -> None:
    _replace_builder(module, "FusedLion", multi_tensor_lion=_for_each_parameter(_lion))


def adapt_lamb(module: ModuleType) -> None:
    _replace_builder(module, "FusedLamb", lamb=as_kernel(_lamb))


def _replace_builder(module: ModuleType, optimizer: str, **kernels: Callable[..., Any]) -> None:
    def load() -> SimpleNamespace:
        say_once(f"On virtual GPUs torch's operators stand in for DeepSpeed's {optimizer} kernel.")
        return SimpleNamespace(**kernels)

    setattr(module, f"{optimizer}Builder", lambda: SimpleNamespace(load=load))


def _for_each_parameter(step: Callable[..., None]) -> Callable[..., None]:
    step_one = as_kernel(step)

    def step_all(_chunk: int, _overflow: Tensor, lists: list[list[Tensor]], *settings: Any) -> None:
        for tensors in zip(*lists, strict=True):
            step_one(*tensors, *settings)

    return step_all


# fmt: off
def _adam(
    grad: Tensor, parameter: Tensor, mean: Tensor, square: Tensor, rate: float, beta1: float,
    beta2: float, eps: float, step: int, is_decoupled: int, corrects_bias: int, decay: float,
) -> None:
    grad, weights = widened(grad), widened(parameter)
    if not is_decoupled:
        grad = grad + decay * weights
    new_mean = widened(mean).lerp(grad, 1 - beta1)
    new_square = widened(square).lerp(grad.square(), 1 - beta2)
    mean.copy_(new_mean)
    square.copy_(new_square)
    if corrects_bias:
        new_mean /= 1 - beta1**step
        new_square /= 1 - beta2**step
    update = new_mean / (new_square.sqrt() + eps)
    if is_decoupled:
        update += decay * weights
    parameter.copy_(weights - rate * update)


def _lion(
    grad: Tensor, parameter: Tensor, mean: Tensor, rate: float, beta1: float, beta2: float,
    _step: int, decay: float,
) -> None:
    grad = widened(grad)
    update = torch.where(widened(mean).lerp(grad, 1 - beta1) > 0, -rate, rate)
    parameter.copy_(widened(parameter) * (1 - rate * decay) + update)
    mean.copy_(widened(mean).lerp(grad, 1 - beta2))


def _lamb(
    parameter: Tensor, parameter_copy: Tensor, mean: Tensor, square: Tensor, grad: Tensor,
    rate: float, beta1: float, beta2: float, most_trust: float, least_trust: float, eps: float,
    grad_scale: float, step: int, eps_is_outside_root: int, corrects_bias: int, decay: float,
) -> Tensor:
    """Take the step, and return the ratio of trust by which it was scaled."""
    grad = widened(grad) / grad_scale
    mean.lerp_(grad, 1 - beta1)
    square.lerp_(grad.square(), 1 - beta2)
    root = square.sqrt() + eps if eps_is_outside_root else (square + eps).sqrt()
    update = mean / root + decay * parameter

    weight_norm, update_norm = parameter.norm(), update.norm()
    trust = (weight_norm / update_norm).clamp(least_trust, most_trust)
    trust = trust.where((weight_norm != 0) & (update_norm != 0), 1)
    if corrects_bias:
        rate *= math.sqrt(1 - beta2**step) / (1 - beta1**step)
    parameter.sub_(rate * trust * update)
    if parameter_copy.numel():
        parameter_copy.copy_(parameter)
    return torch.reshape(trust, (1,))
# fmt: on
