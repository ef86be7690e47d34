"""Builds our own Llama, or any transformers model, with LoRA under FSDP2, from one value.

    model = lora.build(lora.LoraCase(r=8, targets=("attn", "mlp")))
    lora.train_step(model)

Importing this package does not import torch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_distrepro.lora._case import LoraCase

if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch import Tensor, nn

__all__ = ["LoraCase", "build", "train_step"]


def build(case: LoraCase, *, sharded: bool = True) -> nn.Module:
    """Build the model of `case`, sharded over the default process group.

    It lives on this rank's GPU if the group has NCCL, else on the CPU. Its weights are the same
    in any world, and the global random state is left alone. With `sharded=False` it is the same
    model in one piece, which needs no process group.
    """
    from pytest_distrepro.lora import _build

    return _build.build(case, sharded=sharded)


def train_step(model: nn.Module, *, ranks: Sequence[int] | None = None) -> Tensor:
    """Run forward, backward and an SGD update on a model from `build`, and return the loss.

    The gradients stay on the parameters until the next step. Each rank has a fixed batch of its
    own, and the step averages over the batches of `ranks`. By default a sharded model takes this
    rank's and an unsharded one takes every rank's, so both end with the same gradients.
    """
    from pytest_distrepro.lora import _reference

    if not isinstance(getattr(model, "plan", None), _reference.Plan):
        raise TypeError(f"train_step takes a model from lora.build, not a {type(model).__name__}")
    if ranks is not None and not ranks:
        raise ValueError("ranks must name at least one rank")
    return _reference.train_step(model, ranks)
