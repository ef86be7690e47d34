"""The three fused attention kernels, all by the plain formula in float32.

They stay switched on because programs take other paths without them: DTensor, for one, has rules
for these operators and none for the fallback. Tensors are (batch, heads, positions, features).
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .registry import kernel

_LOG_SUM_ALIGNMENT = 32  # The efficient kernel pads its log-sum-exp to a multiple of this.


@dataclass
class _Attention:
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    dropout: float
    last_visible: int | None  # If causal, the last key that the first query sees.
    given_scale: float | None
    random_state: Tensor  # A seed and an offset on the host, so that backward need not sync.

    @property
    def scale(self) -> float:
        if self.given_scale is None:
            return 1 / math.sqrt(self.query.size(-1))
        return self.given_scale

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output, and each query's log-sum-exp."""
        scores = self._scores()
        log_sum = scores.logsumexp(-1)
        weights = _weights(scores, log_sum)
        if self.dropout:
            weights *= self._kept(weights)
        output = weights @ self._for_each_head(self.value)
        return _laid_out_like(self.query, output), log_sum

    def backward(self, grad: Tensor, output: Tensor, log_sum: Tensor) -> tuple[Tensor, ...]:
        """The gradients of the query, the key, the value and the scores."""
        grad = grad.float()
        log_sum = log_sum.flatten(2)[..., : self.query.size(2)]
        weights = used_weights = _weights(self._scores(), log_sum)
        grad_weights = grad @ self._for_each_head(self.value).mT
        if self.dropout:
            kept = self._kept(weights)
            used_weights = weights * kept
            grad_weights *= kept
        grad_scores = grad_weights.sub_((grad * output).sum(-1, keepdim=True)).mul_(weights)
        grad_query = grad_scores @ self._for_each_head(self.key) * self.scale
        grad_key = grad_scores.mT @ self.query.float() * self.scale
        grad_value = used_weights.mT @ grad
        return (
            _laid_out_like(self.query, grad_query),
            _laid_out_like(self.key, self._summed_over_groups(grad_key)),
            _laid_out_like(self.value, self._summed_over_groups(grad_value)),
            grad_scores,
        )

    def _scores(self) -> Tensor:
        scores = (self.query.float() * self.scale) @ self._for_each_head(self.key).mT
        if self.bias is not None:
            scores += self.bias
        if self.last_visible is not None:
            everywhere = scores.new_ones(scores.shape[-2:], dtype=torch.bool)
            scores.masked_fill_(everywhere.triu(self.last_visible + 1), -math.inf)
        return scores

    def _kept(self, weights: Tensor) -> Tensor:
        seed, offset = self.random_state.view(torch.int64).tolist()
        generator = torch.Generator(weights.device).manual_seed(seed)
        generator.set_offset(offset)
        kept = torch.empty_like(weights).bernoulli_(1 - self.dropout, generator=generator)
        return kept.div_(1 - self.dropout) if self.dropout < 1 else kept

    def _for_each_head(self, shared: Tensor) -> Tensor:
        """Groups of query heads may share a key and a value."""
        return shared.float().repeat_interleave(self.query.size(1) // shared.size(1), dim=1)

    def _summed_over_groups(self, grad: Tensor) -> Tensor:
        return torch.unflatten(grad, 1, (self.key.size(1), -1)).sum(2)


def _weights(scores: Tensor, log_sum: Tensor) -> Tensor:
    """Overwrites the scores. A query that sees no key gets zeros."""
    shift = log_sum.masked_fill(log_sum == -math.inf, 0)
    return scores.sub_(shift.unsqueeze(-1)).exp_()


def _laid_out_like(model: Tensor, values: Tensor) -> Tensor:
    """DTensor and Dynamo take strides from the meta kernels, which mostly follow an input's."""
    if values.shape == model.shape:
        return torch.empty_like(model).copy_(values)
    return _positions_before_heads(values.to(model.dtype))


def _positions_before_heads(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _draw_random_state(query: Tensor, dropout: float) -> Tensor:
    generator = torch.cuda.default_generators[query.device.index]
    state = [generator.initial_seed(), generator.get_offset()]
    if dropout:
        generator.set_offset(state[1] + 4)
    return torch.tensor(state, dtype=torch.uint64, device="cpu").view(torch.int64)


def _from_the_top_left(is_causal: bool) -> int | None:
    return 0 if is_causal else None


def _from_the_bottom_right(is_causal: bool, query: Tensor, key: Tensor) -> int | None:
    return key.size(2) - query.size(2) if is_causal else None


# fmt: off
@kernel("_scaled_dot_product_flash_attention")
def _flash(
    query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0, is_causal: bool = False,
    return_debug_mask: bool = False, *, scale: float | None = None,
) -> tuple[Any, ...]:
    state = _draw_random_state(query, dropout)
    causal = _from_the_bottom_right(is_causal, query, key)
    output, log_sum = _Attention(query, key, value, None, dropout, causal, scale, state).forward()
    state = state.view(torch.uint64)
    lengths = query.size(2), key.size(2)
    return output, log_sum, None, None, *lengths, state, state.new_zeros(()), query.new_empty(0)


@kernel("_scaled_dot_product_flash_attention_backward")
def _flash_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum: Tensor,
    _query_starts: Any, _key_starts: Any, _queries: int, _keys: int, dropout: float,
    is_causal: bool, state: Tensor, _unused: Tensor, *, scale: float | None = None,
) -> tuple[Tensor, ...]:
    causal = _from_the_bottom_right(is_causal, query, key)
    attention = _Attention(query, key, value, None, dropout, causal, scale, state)
    return attention.backward(grad, output, log_sum)[:3]


@kernel("_scaled_dot_product_efficient_attention")
def _efficient(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, wants_log_sum: bool,
    dropout: float = 0.0, is_causal: bool = False, *, scale: float | None = None,
) -> tuple[Tensor, ...]:
    state = _draw_random_state(query, dropout)
    causal = _from_the_top_left(is_causal)
    output, log_sum = _Attention(query, key, value, bias, dropout, causal, scale, state).forward()
    log_sum = torch.constant_pad_nd(log_sum, (0, -query.size(2) % _LOG_SUM_ALIGNMENT), math.inf)
    if not wants_log_sum:
        log_sum = log_sum.new_empty((*query.shape[:2], 0))
    return _positions_before_heads(output), log_sum, state[0].clone(), state[1].clone()


@kernel("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, output: Tensor,
    log_sum: Tensor, seed: Tensor, offset: Tensor, dropout: float, wanted: list[bool],
    is_causal: bool = False, *, scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    state = torch.stack([seed, offset])
    causal = _from_the_top_left(is_causal)
    attention = _Attention(query, key, value, bias, dropout, causal, scale, state)
    *grads, grad_scores = attention.backward(grad, output, log_sum)
    grad_bias = grad_scores.to(bias.dtype) if bias is not None and wanted[3] else None
    return *map(_positions_before_heads, grads), grad_bias


@kernel("_scaled_dot_product_cudnn_attention")
def _cudnn(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, _wants_log_sum: bool,
    dropout: float = 0.0, is_causal: bool = False, return_debug_mask: bool = False,
    *, scale: float | None = None,
) -> tuple[Any, ...]:
    state = _draw_random_state(query, dropout)
    causal = _from_the_top_left(is_causal)
    output, log_sum = _Attention(query, key, value, bias, dropout, causal, scale, state).forward()
    lengths = query.size(2), key.size(2)
    seed, offset = state[0].clone(), state[1].clone()
    return output, log_sum.unsqueeze(-1), None, None, *lengths, seed, offset, None


@kernel("_scaled_dot_product_cudnn_attention_backward")
def _cudnn_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum: Tensor,
    seed: Tensor, offset: Tensor, bias: Tensor | None, _query_starts: Any, _key_starts: Any,
    _queries: int, _keys: int, dropout: float, is_causal: bool, *, scale: float | None = None,
) -> tuple[Tensor, ...]:
    state = torch.stack([seed, offset])
    causal = _from_the_top_left(is_causal)
    attention = _Attention(query, key, value, bias, dropout, causal, scale, state)
    return attention.backward(grad, output, log_sum)[:3]
# fmt: on
