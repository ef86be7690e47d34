"""A rank that uses another rank's GPU: NCCL refuses it, or hangs while it connects anew.

Shows: a missing `set_device`, and a checkpoint that returns to the GPU that saved it.

Does not show: anything on gloo or on one shared card, where there is no wrong device to use.
"""

import pytest
import torch
import torch.distributed as dist

from pytest_distrepro import MismatchError

pytestmark = [
    pytest.mark.dist(backend="nccl", min_ranks=2, init=False),
    pytest.mark.skipif(
        "config.getoption('dist_share_gpus') or config.getini('dist_share_gpus')",
        reason="needs a card for each rank",
    ),
]


def without_set_device(world, fixed):
    if fixed:
        torch.cuda.set_device(world.device)
    dist.init_process_group("nccl")
    total = torch.ones(1).cuda()
    dist.all_reduce(total)
    return total.item()


def without_map_location(world, fixed):
    torch.cuda.set_device(world.device)
    dist.init_process_group("nccl")
    checkpoint = world.shared_dir / "checkpoint.pt"
    if world.device.index == 0:
        torch.save(torch.ones(1).cuda(), checkpoint)
    dist.barrier(device_ids=[world.device.index])
    total = torch.load(checkpoint, map_location=world.device if fixed else None)
    dist.all_reduce(total)
    return total.item()


each_form = pytest.mark.parametrize("form", [without_set_device, without_map_location])


@each_form
@pytest.mark.xfail(raises=MismatchError, strict=True)
def test_bug(form, dist_world):
    form(dist_world, fixed=False)


@each_form
def test_fix(form, dist_world):
    assert form(dist_world, fixed=True) == dist_world.size
