"""torch's fused attention kernels, all computed by the plain formula in float32.

They stay switched on because programs take other paths without them: DTensor, for one, has rules
for these operators and none for the fallback.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import (
    flex_attention,
    flex_attention_backward,
    sdpa_dense,
    sdpa_dense_backward,
)

from .notices import refusal
from .registry import fused, kernel

_LOG_SUM_ALIGNMENT = 32  # The efficient kernel pads its log-sum-exp to a multiple of this.


@dataclass
class _Attention:
    """One call of attention. Its tensors are (batch, heads, positions, features)."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    dropout: float
    last_visible: int | None  # If causal, the last key that the first query sees.
    given_scale: float | None
    random_state: Tensor  # A seed and an offset on the host, so that backward need not sync.
    hidden: Tensor | None = None  # For each query and key, whether the one cannot see the other.
    cap: float = 0.0  # If given, the scores are squashed to lie within it.

    @property
    def scale(self) -> float:
        if self.given_scale is None:
            return 1 / math.sqrt(self.query.size(-1))
        return self.given_scale

    def forward(self) -> tuple[Tensor, Tensor]:
        """Return the output, and each query's log-sum-exp."""
        scores = self._scores()
        log_sum = scores.logsumexp(-1)
        weights = _weights(scores, log_sum)
        if self.dropout:
            weights *= self._kept(weights)
        output = weights @ self._for_each_head(self.value)
        return _laid_out_like(self.query, output), log_sum

    def backward(
        self, grad: Tensor, output: Tensor, log_sum: Tensor, grad_log_sum: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Return the gradients of the query, the key, the value and the scores."""
        grad = grad.float()
        log_sum = log_sum.flatten(2)[..., : self.query.size(2)]
        weights = used_weights = _weights(self._scores(), log_sum)
        grad_weights = grad @ self._for_each_head(self.value).mT
        if self.dropout:
            kept = self._kept(weights)
            used_weights = weights * kept
            grad_weights *= kept
        shift = (grad * output).sum(-1)
        if grad_log_sum is not None:
            shift -= grad_log_sum
        grad_scores = grad_weights.sub_(shift.unsqueeze(-1)).mul_(weights)
        if self.cap:
            grad_scores *= 1 - (self._products() / self.cap).tanh().square()
        grad_query = grad_scores @ self._for_each_head(self.key) * self.scale
        grad_key = grad_scores.mT @ self.query.float() * self.scale
        grad_value = used_weights.mT @ grad
        return (
            _laid_out_like(self.query, grad_query),
            _laid_out_like(self.key, self._summed_over_groups(grad_key)),
            _laid_out_like(self.value, self._summed_over_groups(grad_value)),
            grad_scores,
        )

    def _products(self) -> Tensor:
        return (self.query.float() * self.scale) @ self._for_each_head(self.key).mT

    def _scores(self) -> Tensor:
        scores = self._products()
        if self.cap:
            scores.div_(self.cap).tanh_().mul_(self.cap)
        if self.bias is not None:
            scores += self.bias
        if self.last_visible is not None:
            everywhere = scores.new_ones(scores.shape[-2:], dtype=torch.bool)
            scores.masked_fill_(everywhere.triu(self.last_visible + 1), -math.inf)
        if self.hidden is not None:
            scores.masked_fill_(self.hidden, -math.inf)
        return scores

    def _kept(self, weights: Tensor) -> Tensor:
        seed, offset = self.random_state.view(torch.int64).tolist()
        generator = torch.Generator(weights.device).manual_seed(seed)
        generator.set_offset(offset)
        kept = torch.empty_like(weights).bernoulli_(1 - self.dropout, generator=generator)
        return kept.div_(1 - self.dropout) if self.dropout < 1 else kept

    def _for_each_head(self, shared: Tensor) -> Tensor:
        """Repeat a key or a value for the group of query heads that shares it."""
        return shared.float().repeat_interleave(self.query.size(1) // shared.size(1), dim=1)

    def _summed_over_groups(self, grad: Tensor) -> Tensor:
        return torch.unflatten(grad, 1, (self.key.size(1), -1)).sum(2)


def _weights(scores: Tensor, log_sum: Tensor) -> Tensor:
    """Turn the scores into weights, in place. A query that sees no key gets zeros."""
    shift = log_sum.masked_fill(log_sum == -math.inf, 0)
    return scores.sub_(shift.unsqueeze(-1)).exp_()


def _laid_out_like(model: Tensor, values: Tensor) -> Tensor:
    """Give a result the strides that torch's meta kernel promises to DTensor and Dynamo."""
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


class Sequences(NamedTuple):
    """Sequences that lie one after the other. Each list of starts ends with the total length."""

    query_starts: Tensor
    key_starts: Tensor
    used_keys: Tensor | None = None  # Of each sequence, if it does not use them all.

    def relate(self, queries: int, keys: int, *, ends_align: bool) -> tuple[Tensor, Tensor]:
        """For each query and key, return if they are unrelated, and how far ahead the key is."""
        query_sequence, query_place = _places_in(self.query_starts, queries)
        key_sequence, key_place = _places_in(self.key_starts, keys)
        key_counts = self.key_starts.diff() if self.used_keys is None else self.used_keys
        if ends_align:
            query_place += (key_counts - self.query_starts.diff())[query_sequence]
        unrelated = query_sequence.unsqueeze(1) != key_sequence
        unrelated |= key_place >= key_counts[key_sequence]
        return unrelated, key_place - query_place.unsqueeze(1)


def _places_in(starts: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """Return the sequence of each position, and its place in that. Padding counts to the last."""
    positions = torch.arange(total, dtype=starts.dtype, device=starts.device)
    sequences = torch.searchsorted(starts[:-1].contiguous(), positions, right=True) - 1
    return sequences, positions - starts[sequences]


class FlashSettings(NamedTuple):
    """What flash-attention takes besides the query, the key and the value."""

    sequences: Sequences | None  # With these, the tensors have no batch dimension.
    dropout: float
    is_causal: bool
    scale: float | None
    window: tuple[int | None, int | None]  # How far a query sees back and ahead, if 0 or more.
    cap: float = 0.0
    slopes: Tensor | None = None  # Of ALiBi, for each head.
    ends_align: bool = True  # Otherwise the first query lines up with the first key.
    bias: Tensor | None = None

    def heads_first(self, tensor: Tensor) -> Tensor:
        batched = tensor.unsqueeze(0) if self.sequences else tensor
        return batched.transpose(1, 2)

    def positions_first(self, tensor: Tensor) -> Tensor:
        batched = tensor.transpose(1, 2).contiguous()
        return batched[0] if self.sequences else batched

    def attention(self, query: Tensor, key: Tensor, value: Tensor, state: Tensor) -> _Attention:
        query, key, value = map(self.heads_first, (query, key, value))
        queries, keys = query.size(2), key.size(2)
        if self.sequences:
            hidden, ahead = self.sequences.relate(queries, keys, ends_align=self.ends_align)
        else:
            positions = torch.arange(max(queries, keys), device=query.device)
            ahead = positions[:keys] - positions[:queries].unsqueeze(1)
            if self.ends_align:
                ahead -= keys - queries
            hidden = torch.zeros_like(ahead, dtype=torch.bool)

        most_behind, most_ahead = self.window
        if self.is_causal:
            most_ahead = 0
        if most_behind is not None and most_behind >= 0:
            hidden |= ahead < -most_behind
        if most_ahead is not None and most_ahead >= 0:
            hidden |= ahead > most_ahead

        bias = self.bias
        if self.slopes is not None:
            if self.sequences and self.slopes.dim() > 1:
                raise refusal("ALiBi slopes for each packed sequence", "give one for each head")
            bias = -self.slopes[..., None, None] * ahead.abs()
        return _Attention(
            query, key, value, bias, self.dropout, None, self.scale, state, hidden, self.cap
        )


def flash_forward(
    query: Tensor, key: Tensor, value: Tensor, settings: FlashSettings
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, the log-sum-exp and the random state, for (positions, heads, features)."""
    state = _draw_random_state(query, settings.dropout)
    output, log_sum = settings.attention(query, key, value, state).forward()
    if settings.sequences:
        log_sum = log_sum[0]
    return settings.positions_first(output), log_sum, state


def flash_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sum: Tensor,
    state: Tensor,
    settings: FlashSettings,
    grad_log_sum: Tensor | None = None,
) -> tuple[Tensor, ...]:
    if settings.sequences:
        log_sum = log_sum.unsqueeze(0)
    attention = settings.attention(query, key, value, state)
    grad, output = settings.heads_first(grad), settings.heads_first(output)
    grads = attention.backward(grad, output, log_sum, grad_log_sum)[:3]
    return tuple(map(settings.positions_first, grads))


# torch's own reference stands in for flex attention, and takes no more memory than its kernel.
_ON_CUDA = torch._C.DispatchKey.CUDA
flex_attention.py_impl(_ON_CUDA)(fused(sdpa_dense))
flex_attention_backward.py_impl(_ON_CUDA)(fused(sdpa_dense_backward))


_TOP_LEFT = 1  # One of the efficient kernel's kinds of causal mask. 0 is none.


# fmt: off
@kernel("_flash_attention_forward")
def _packed_flash(
    query: Tensor, key: Tensor, value: Tensor, query_starts: Tensor | None, key_starts: Tensor,
    _queries: int, _keys: int, dropout: float, is_causal: bool, _return_debug_mask: bool, *,
    scale: float | None = None, window_size_left: int | None = None,
    window_size_right: int | None = None, seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None, block_table: Tensor | None = None, num_splits: Any = None,
) -> tuple[Tensor, ...]:
    if block_table is not None:
        raise refusal("attention over a paged cache", "leave out `block_table`")
    sequences = None if query_starts is None else Sequences(query_starts, key_starts, seqused_k)
    window = window_size_left, window_size_right
    settings = FlashSettings(sequences, dropout, is_causal, scale, window, slopes=alibi_slopes)
    output, log_sum, state = flash_forward(query, key, value, settings)
    state = state.view(torch.uint64)
    return output, log_sum, state, state.new_zeros(()), query.new_empty(0)


@kernel("_flash_attention_backward")
def _packed_flash_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum: Tensor,
    query_starts: Tensor | None, key_starts: Tensor, _queries: int, _keys: int, dropout: float,
    is_causal: bool, state: Tensor, _unused: Tensor, *, scale: float | None = None,
    window_size_left: int | None = None, window_size_right: int | None = None,
    grad_logsumexp: Tensor | None = None,
) -> tuple[Tensor, ...]:
    sequences = None if query_starts is None else Sequences(query_starts, key_starts)
    window = window_size_left, window_size_right
    settings = FlashSettings(sequences, dropout, is_causal, scale, window)
    return flash_backward(grad, query, key, value, output, log_sum, state, settings, grad_logsumexp)


def _efficient_settings(
    sequences: Sequences | None, bias: Tensor | None, dropout: float, mask_kind: int,
    scale: float | None, window: int | None,
) -> FlashSettings:
    most_behind = window - 1 if window else None
    return FlashSettings(
        sequences, dropout, bool(mask_kind), scale, (most_behind, None),
        ends_align=mask_kind != _TOP_LEFT, bias=bias,
    )


@kernel("_efficient_attention_forward")
def _packed_efficient(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, query_starts: Tensor | None,
    key_starts: Tensor, queries: int | None, keys: int | None, dropout: float, mask_kind: int,
    _wants_log_sum: bool = False, *, scale: float | None = None, seqlen_k: Tensor | None = None,
    window_size: int | None = None,
) -> tuple[Any, ...]:
    """Unlike flash-attention, it keeps a batch dimension of 1 around packed sequences."""
    lengths = queries or query.size(1), keys or key.size(1)
    sequences = None
    if query_starts is not None:
        sequences = Sequences(query_starts, key_starts, seqlen_k)
        query, key, value = query[0], key[0], value[0]
    settings = _efficient_settings(sequences, bias, dropout, mask_kind, scale, window_size)
    output, log_sum, state = flash_forward(query, key, value, settings)
    if sequences:
        output = output.unsqueeze(0)
    return output, log_sum, state[0].clone(), state[1].clone(), *lengths


@kernel("_efficient_attention_backward")
def _packed_efficient_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, output: Tensor,
    query_starts: Tensor | None, key_starts: Tensor, _queries: int, _keys: int, log_sum: Tensor,
    dropout: float, seed: Tensor, offset: Tensor, mask_kind: int, bias_needs_grad: bool, *,
    scale: float | None = None, window_size: int | None = None, **_tuning: Any,
) -> tuple[Tensor | None, ...]:
    if bias_needs_grad:
        raise refusal("this attention's gradient of a bias", "use scaled_dot_product_attention")
    tensors = [grad, query, key, value, output]
    sequences = None
    if query_starts is not None:
        sequences = Sequences(query_starts, key_starts)
        tensors = [tensor[0] for tensor in tensors]
    settings = _efficient_settings(sequences, bias, dropout, mask_kind, scale, window_size)
    grads = flash_backward(*tensors, log_sum, torch.stack([seed, offset]), settings)  # type: ignore[call-arg,arg-type]
    return grads[0].view_as(query), grads[1].view_as(key), grads[2].view_as(value), None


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
