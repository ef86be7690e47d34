import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings

from pytest_distrepro.strategies import world_sizes


@pytest.mark.dist(ranks=lambda size: size)
@settings(max_examples=3, database=None)
@given(size=world_sizes(1, 3, backend="nccl"))
def test_a_card_for_each_rank(size, dist_world, collectives):
    assert (torch.cuda.device_count(), torch.cuda.current_device()) == (size, dist_world.rank)
    total = torch.ones(1, device="cuda")
    dist.all_reduce(total)
    assert (total.item(), collectives[0].device) == (size, "cuda")


@pytest.mark.dist
def test_hang(dist_world):
    dist.all_reduce(torch.ones(1, device="cuda"))
    if dist_world.rank == 0:
        dist.all_reduce(torch.ones(1, device="cuda"))


@pytest.mark.dist(min_ranks=99)
def test_skipped():
    raise AssertionError
