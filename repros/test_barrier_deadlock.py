"""Barrier deadlock (pytorch/pytorch#129749).

Shows: the hazard. NCCL's barrier is an all-reduce, and as a group's first op it races with lazy
set-up, each rank guessing its GPU. The fix is `device_id`. From torch 2.15 every group is set up as
it is made, so the hazard is gone.

Does not show: the hang, which needs NCCL and bad luck. On a CPU there is no `device_id` to pass,
so there the fix names the barrier's device, which also removes the guess.
"""

import pytest
import torch
import torch.distributed as dist

from pytest_distrepro import HazardWarning

pytestmark = pytest.mark.filterwarnings("error::pytest_distrepro.HazardWarning")


@pytest.mark.xfail(torch.__version__ < "2.15", reason="lazy", raises=HazardWarning, strict=True)
@pytest.mark.dist(init=False, backend="gloo", min_ranks=2)
def test_bug():
    dist.init_process_group("gloo")
    dist.barrier()


@pytest.mark.dist(init=False, min_ranks=2)
def test_fix(dist_world, collectives):
    if dist_world.backend == "nccl":
        dist.init_process_group("nccl", device_id=dist_world.device)
        dist.barrier()
    else:
        dist.init_process_group("gloo")
        dist.barrier(device_ids=[0])
    for _ in range(10):
        dist.all_reduce(torch.ones(1, device=dist_world.device))
    assert collectives.pattern == "|" + "L" * 10
