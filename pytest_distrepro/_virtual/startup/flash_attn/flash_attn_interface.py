"""The attention functions. Their tensors are (batch, positions, heads, features).

The `varlen` functions have no batch dimension. Their sequences lie one after the other, and the
`cu_seqlens` arguments say where each starts.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from distrepro_virtual.attention import FlashSettings, Sequences, flash_backward, flash_forward
from distrepro_virtual.notices import refusal, say_once
from distrepro_virtual.registry import as_kernel
from torch import Tensor


class _FlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor, settings: FlashSettings) -> Any:
        output, log_sum, random_state = as_kernel(flash_forward)(q, k, v, settings)
        context.save_for_backward(q, k, v, output, log_sum, random_state)
        context.mark_non_differentiable(log_sum)
        context.settings = settings
        return output, log_sum

    @staticmethod
    def backward(context: Any, grad: Tensor, _grad_log_sum: Tensor) -> Any:
        grads = as_kernel(flash_backward)(grad, *context.saved_tensors, context.settings)
        return *grads, None


def _attend(q: Tensor, k: Tensor, v: Tensor, settings: FlashSettings, wants_details: bool) -> Any:
    say_once("On virtual GPUs the plain formula of attention stands in for flash-attention.")
    if not (q.is_cuda and k.is_cuda and v.is_cuda):
        raise RuntimeError("FlashAttention needs its query, key and value on a CUDA device")
    if q.dtype not in (torch.float16, torch.bfloat16) or not q.dtype == k.dtype == v.dtype:
        raise RuntimeError("FlashAttention needs its query, key and value all in fp16 or in bf16")
    output, log_sum = _FlashAttention.apply(q, k, v, settings)
    if wants_details:
        return output, log_sum, output.new_empty(0)
    return output


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    settings = FlashSettings(
        None, dropout_p, causal, softmax_scale, window_size, softcap, alibi_slopes
    )
    return _attend(q, k, v, settings, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    if block_table is not None:
        raise refusal("flash-attention's paged cache", "leave out `block_table`")
    sequences = Sequences(cu_seqlens_q, cu_seqlens_k)
    settings = FlashSettings(
        sequences, dropout_p, causal, softmax_scale, window_size, softcap, alibi_slopes
    )
    return _attend(q, k, v, settings, return_attn_probs)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    q, k, v = qkv.unbind(-3)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    k, v = kv.unbind(-3)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    q, k, v = qkv.unbind(-3)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs
    )


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    k, v = kv.unbind(-3)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def flash_attn_with_kvcache(*_: Any, **__: Any) -> NoReturn:
    raise refusal("flash_attn_with_kvcache", "generate with torch's own attention")
