"""Checks that a case fits the current world, and builds its model."""

import torch.distributed as dist
from torch import nn

from pytest_distrepro._model import backends
from pytest_distrepro.lora._case import LoraCase
from pytest_distrepro.lora._geometry import BUILT_IN
from pytest_distrepro.lora._reference import Plan, build_llama


def build(case: LoraCase, *, sharded: bool) -> nn.Module:
    if not isinstance(case, LoraCase):
        raise TypeError(f"build takes a LoraCase, not {case!r}")
    world_size = dist.get_world_size() if dist.is_initialized() else None
    if not sharded:
        world_size = case.world_size or world_size or 1
    elif world_size is None:
        raise RuntimeError(
            "lora.build shards over the default process group, and there is none: "
            "mark the test with @pytest.mark.dist, or pass sharded=False"
        )
    elif case.world_size not in (None, world_size):
        raise ValueError(
            f"{case} is being built in a world of {world_size} ranks: leave world_size unset, "
            "or use @pytest.mark.dist(ranks=lambda case: case.world_size)"
        )
    elif world_size % case.replicas:
        raise ValueError(f"replicas={case.replicas} does not divide a world of {world_size} ranks")
    elif case.routing and backends.named(dist.get_backend()).simulated:
        raise ValueError(
            f'routing={case.routing!r} makes ranks differ, and backend="fake" runs only one: '
            "use gloo or nccl"
        )
    if case.model in BUILT_IN:
        return build_llama(Plan(**case._plan(world_size)), sharded=sharded)
    try:
        import peft  # noqa: F401
        import transformers  # noqa: F401
    except ImportError as error:
        raise ImportError(
            f"building {case.model} needs transformers and PEFT ({error}): "
            "pip install transformers peft"
        ) from None
    from pytest_distrepro.lora._transformers import build_transformer

    return build_transformer(case, world_size, sharded=sharded)
