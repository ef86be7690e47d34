"""Barrier deadlock (pytorch/pytorch#129749).

Shows: the hazard, on NCCL. Its barrier is an all-reduce, and as a group's first op it races with
lazy set-up, each rank guessing its GPU. The fix is `device_id`. From torch 2.15 every group is set
up as it is made, so the hazard is gone.

Does not show: the hang, which needs real GPUs and bad luck. gloo guesses no GPU, so these tests
are skipped there.
"""

import pytest
import torch
import torch.distributed as dist

from pytest_distrepro import HazardWarning

pytestmark = [
    pytest.mark.dist(init=False, backend="nccl", min_ranks=2),
    pytest.mark.filterwarnings("error::pytest_distrepro.HazardWarning"),
]


@pytest.mark.skipif("config.option.dist_share_gpus", reason="with one GPU every guess is right")
@pytest.mark.xfail(torch.__version__ < "2.15", reason="lazy", raises=HazardWarning, strict=True)
def test_bug():
    dist.init_process_group("nccl")
    dist.barrier()


def test_fix(dist_world, collectives):
    dist.init_process_group("nccl", device_id=dist_world.device)
    dist.barrier()
    for _ in range(10):
        dist.all_reduce(torch.ones(1, device=dist_world.device))
    assert collectives.pattern == "|" + "L" * 10
