"""Kernels for the operators whose CPU kernel is missing, or saves something else for backward."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .registry import ATEN, kernel, widened


@kernel("native_dropout")
def _dropout(values: Tensor, probability: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """Draw from the card's generator. The CPU kernel takes none, and would use the CPU's."""
    kept = torch.ones_like(values, dtype=torch.bool)
    if train is False:
        return values.clone(), kept
    kept.bernoulli_(1 - probability)
    scale = 1 / (1 - probability) if probability < 1 else 0
    return values * kept * scale, kept


@kernel("log_sigmoid_backward")
def _log_sigmoid_backward(grad: Tensor, values: Tensor, _buffer: Tensor) -> Tensor:
    """Do without the buffer. The CPU kernel reads it, and on CUDA it is empty."""
    return (grad * torch.sigmoid(-widened(values))).to(values.dtype)


def _with_result_type(
    product: Callable[..., Tensor], *args: Any, out: Tensor | None = None, **factors: Any
) -> Tensor:
    *matrices, dtype = args
    result = product(*map(widened, matrices), **factors).to(dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


for _name in ("mm", "bmm", "addmm", "baddbmm"):
    for _overload in ("dtype", "dtype_out"):
        kernel(f"{_name}.{_overload}")(partial(_with_result_type, getattr(torch, _name)))


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return widened(gates) if bias is None else widened(gates) + bias


@kernel("_thnn_fused_lstm_cell")
def _lstm_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    sums = (_biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)).chunk(4, 1)
    gates = sums[0].sigmoid(), sums[1].sigmoid(), sums[2].tanh(), sums[3].sigmoid()
    admit, keep, candidate, emit = gates
    new_cell = keep * cell + admit * candidate
    results = emit * new_cell.tanh(), new_cell, torch.cat(gates, 1)
    return tuple(result.to(from_input.dtype) for result in results)


@kernel("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(
    grad_hidden: Tensor | None,
    grad_cell: Tensor | None,
    cell: Tensor,
    new_cell: Tensor,
    gates: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    admit, keep, candidate, emit = gates.chunk(4, 1)
    if grad_hidden is None:
        grad_hidden = torch.zeros_like(cell)
    squashed = new_cell.tanh()
    grad_new_cell = grad_hidden * emit * (1 - squashed.square())
    if grad_cell is not None:
        grad_new_cell += grad_cell
    grads = [
        grad_new_cell * candidate * admit * (1 - admit),
        grad_new_cell * cell * keep * (1 - keep),
        grad_new_cell * admit * (1 - candidate.square()),
        grad_hidden * squashed * emit * (1 - emit),
    ]
    grad_gates = torch.cat(grads, 1)
    return grad_gates, grad_new_cell * keep, grad_gates.sum(0) if has_bias else None


@kernel("_thnn_fused_gru_cell")
def _gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    new = _biased(from_input, input_bias).chunk(3, 1)
    old = _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset = (new[0] + old[0]).sigmoid()
    keep = (new[1] + old[1]).sigmoid()
    candidate = (new[2] + reset * old[2]).tanh()
    new_hidden = candidate + keep * (hidden - candidate)
    saved = torch.cat([reset, keep, candidate, hidden, old[2]], 1)
    return new_hidden.to(from_input.dtype), saved.to(from_input.dtype)


@kernel("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(grad: Tensor, saved: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    reset, keep, candidate, hidden, from_hidden = saved.chunk(5, 1)
    grad_candidate = grad * (1 - keep) * (1 - candidate.square())
    grad_keep = grad * (hidden - candidate) * keep * (1 - keep)
    grad_reset = grad_candidate * from_hidden * reset * (1 - reset)
    to_input = torch.cat([grad_reset, grad_keep, grad_candidate], 1)
    to_hidden = torch.cat([grad_reset, grad_keep, grad_candidate * reset], 1)
    biases = (to_input.sum(0), to_hidden.sum(0)) if has_bias else (None, None)
    return to_input, to_hidden, grad * keep, *biases


def _on_the_host(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Wait for the stream, and run the operator on copies of its tensors on the host."""
    host_args, host_kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
    result = operator(*host_args, **host_kwargs)
    if "out" not in kwargs:
        return tree_map_only(Tensor, lambda tensor: tensor.to(args[0].device), result)
    if kwargs["out"].is_sparse:
        return kwargs["out"].copy_(result.to(kwargs["out"].device))
    return kwargs["out"].resize_(result.shape).copy_(result)


# These launch kernels of their own for sparse tensors, such as the gradients of an embedding.
for _operator in (
    torch.ops.aten._coalesce.default,
    torch.ops.aten.add.out,
    torch.ops.aten.mul.out,
    torch.ops.aten.sparse_mask.default,
    torch.ops.aten.addmm.default,
    torch.ops.aten.addmm.out,
):
    ATEN.impl(_operator, partial(_on_the_host, _operator), "SparseCUDA")

# These do so for nested tensors, which `nn.TransformerEncoder` makes of a padded batch.
for _operator in (
    torch.ops.aten._native_multi_head_attention.default,
    torch.ops.aten._transformer_encoder_layer_fwd.default,
    torch.ops.aten.bmm.default,
    torch.ops.aten.native_layer_norm.default,
    torch.ops.aten.to_padded_tensor.default,
):
    ATEN.impl(_operator, partial(_on_the_host, _operator), "NestedTensorCUDA")


_MEAN, _MAX = 1, 2


@kernel("_embedding_bag")
@kernel("_embedding_bag_forward_only")
def _embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _scale_by_frequency: bool = False,
    mode: int = 0,
    _sparse: bool = False,
    factors: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> tuple[Tensor, ...]:
    """Also return the bag of each index. CUDA's backward needs it, and the CPU leaves it out."""
    bags, features = len(offsets) - has_last_offset, table.size(1)
    positions = torch.arange(len(indices), device=indices.device)
    bag_of = torch.searchsorted(offsets.contiguous(), positions, right=True) - 1
    counts = (indices != padding) & (bag_of < bags)
    slots = bag_of.where(counts, bags)  # What does not count goes to a spare bag at the end.
    sizes = slots.new_zeros(bags + 1).index_add_(0, slots, torch.ones_like(slots))[:bags]
    rows = widened(table.index_select(0, indices))
    if factors is not None:
        rows = rows * factors.unsqueeze(1)
    spread = slots.unsqueeze(1).expand_as(rows)
    totals = rows.new_zeros(bags + 1, features)
    totals.scatter_reduce_(0, spread, rows, "amax" if mode == _MAX else "sum", include_self=False)
    largest = indices.new_empty(0)
    if mode == _MEAN:
        totals[:bags] /= sizes.clamp(min=1).unsqueeze(1)
    if mode == _MAX:
        ties = positions.unsqueeze(1).where(rows == totals[slots], len(indices))
        first = slots.new_full(totals.shape, len(indices)).scatter_reduce_(0, spread, ties, "amin")
        largest = torch.cat([indices, indices.new_zeros(1)])[first[:bags]]
    bag_of = bag_of.clamp(max=max(bags - 1, 0))
    return totals[:bags].to(table.dtype, copy=True), bag_of.to(indices), sizes.to(indices), largest
