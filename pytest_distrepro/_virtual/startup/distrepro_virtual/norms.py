"""Kernels for RMS norm and the steps of `SyncBatchNorm`, which torch has only for CUDA."""

from __future__ import annotations

import torch
from torch import Tensor
from torch._decomp import decompositions

from .registry import kernel, widened

kernel("_fused_rms_norm")(decompositions._fused_rms_norm)
kernel("_fused_rms_norm_backward")(decompositions._fused_rms_norm_backward)


def _all_but_channels(batch: Tensor) -> list[int]:
    return [0, *range(2, batch.dim())]


def _per_channel(values: Tensor, batch: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (batch.dim() - 2))


@kernel("batch_norm_stats")
def _statistics(batch: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(widened(batch), _all_but_channels(batch), correction=0)
    return mean, (variance + eps).rsqrt()


@kernel("batch_norm_gather_stats_with_counts")
def _merge_statistics(
    _batch: Tensor,
    means: Tensor,
    inverse_deviations: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Combine the ranks' statistics. Each argument in the plural has a row for each rank."""
    counts = widened(counts).unsqueeze(1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    spreads = inverse_deviations.pow(-2) - eps + (means - mean).square()
    squares = (spreads * counts).where(counts > 0, 0).sum(0)
    if running_mean is not None:
        running_mean.copy_(widened(running_mean).lerp(mean, momentum))
    if running_variance is not None:
        running_variance.copy_(widened(running_variance).lerp(squares / (total - 1), momentum))
    return mean, (squares / total + eps).rsqrt()


@kernel("batch_norm_elemt")
def _normalise(
    batch: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    inverse_deviation: Tensor,
    _eps: float,
) -> Tensor:
    factor = inverse_deviation if weight is None else inverse_deviation * weight
    output = (batch - _per_channel(mean, batch)) * _per_channel(factor, batch)
    if bias is not None:
        output += _per_channel(bias, batch)
    return output.to(batch.dtype)


@kernel("batch_norm_backward_reduce")
def _sum_gradients(
    grad: Tensor,
    batch: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    *_wanted: bool,
) -> tuple[Tensor, ...]:
    grad_sum = widened(grad).sum(_all_but_channels(batch))
    centred_sum = (grad * (batch - _per_channel(mean, batch))).sum(_all_but_channels(batch))
    dtype = mean.dtype if weight is None else weight.dtype
    grad_weight = (centred_sum * inverse_deviation).to(dtype)
    return grad_sum, centred_sum, grad_weight, grad_sum.to(dtype, copy=True)


@kernel("batch_norm_backward_elemt")
def _input_gradient(
    grad: Tensor,
    batch: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    grad_sum: Tensor,
    centred_sum: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    slope = _per_channel(inverse_deviation.square() * centred_sum / total, batch)
    explained = _per_channel(grad_sum / total, batch) + (batch - _per_channel(mean, batch)) * slope
    factor = inverse_deviation if weight is None else inverse_deviation * weight
    return ((grad - explained) * _per_channel(factor, batch)).to(batch.dtype)
