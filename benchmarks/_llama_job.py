"""The job of `weightless.py`: _llama_job.py 7b|70b [dispatch-mode]"""

import os
import sys
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import LlamaConfig, LlamaForCausalLM

LARGE = 1 << 16
SEVENTY_BILLION = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def is_large(tensor):
    return tensor.is_cuda and tensor.is_floating_point() and tensor.numel() > LARGE


def blank(tensor, device):
    made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    return made.zero_() if made.is_cuda and made.numel() <= LARGE else made


class SkippingMode(TorchDispatchMode):
    """The peer: what a user could write to skip large kernels."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented
        tensors = tensors_in(args, kwargs)
        only_describes = func.is_view or func.__name__.startswith(("resize", "record_stream"))
        if only_describes or not any(map(is_large, tensors)):
            return func(*args, **kwargs)
        if func.namespace == "c10d":
            least = min(tensor.numel() for tensor in tensors)
            cut = tree_map_only(torch.Tensor, lambda t: t.flatten()[: t.numel() // least], args)
            return func(*cut, **kwargs)
        if func._schema.is_mutable:
            return kwargs.get("out", args[0]) if func._schema.returns else None
        args, kwargs = tree_map_only(torch.Tensor, lambda t: blank(t, "meta"), (args, kwargs))
        if "device" in kwargs:
            kwargs["device"] = "meta"
        return tree_map_only(torch.Tensor, lambda t: blank(t, "cuda"), func(*args, **kwargs))


sizes, steps = (SEVENTY_BILLION, 1) if sys.argv[1] == "70b" else ({}, 2)
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
start = time.monotonic()
with torch.device("meta"):
    model = LlamaForCausalLM(LlamaConfig(use_cache=False, **sizes))
for unit in (*model.model.layers, model):
    fully_shard(unit, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
if sizes:
    model.gradient_checkpointing_enable()  # Or its activations would not fit on a card.
with SkippingMode() if "dispatch-mode" in sys.argv else nullcontext():
    model.to_empty(device="cuda")
    # The peer cannot skip the default, which works on lists of tensors.
    optimizer = torch.optim.AdamW(model.parameters(), foreach=None if sizes else False)
    for _ in range(steps):
        tokens = torch.randint(32000, (1, 2048), device="cuda")
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()
if dist.get_rank() == 0:
    print(f"took {time.monotonic() - start:.1f} s")
