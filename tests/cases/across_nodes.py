"""Run by test_multinode.py, on two nodes."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st


def place():
    names = ("GROUP_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "WHICH_NODE")
    return tuple(os.environ[name] for name in names)


def test_ranks_are_dealt_out_in_blocks(dist_run):
    assert dist_run(place, ranks=3).values == [
        ("0", "0", "2", "0"),
        ("0", "1", "2", "0"),
        ("1", "0", "1", "1"),
    ]
    assert dist_run(place, ranks=1).values == [("0", "0", "1", "0")]


@pytest.mark.dist
def test_sum(dist_world, collectives, tmp_path):
    total = torch.tensor([dist_world.rank])
    dist.all_reduce(total)
    assert total.item() == sum(range(dist_world.size))
    collectives.assert_same_on_all_ranks()
    for folder in (tmp_path, dist_world.shared_dir):
        assert folder.is_relative_to(os.environ["TMPDIR"])
    assert Path(__file__).parent == Path.cwd()


@pytest.mark.dist(ranks=4)
def test_deadlock(dist_world):
    dist.all_reduce(torch.ones(1))
    if dist_world.rank != 3:
        dist.all_reduce(torch.ones(2))


@pytest.mark.dist(ranks=2)
def test_error_on_the_other_node(dist_world):
    print(f"hello from {os.environ['WHICH_NODE']}")
    assert dist_world.rank == 0


@pytest.mark.dist(ranks=2, init=False)
def test_own_init():
    dist.init_process_group("gloo")
    dist.barrier()


@pytest.mark.dist(ranks=2)
@settings(max_examples=6, derandomize=True, database=None)
@given(size=st.integers(1, 4))
def test_search(dist_world, size):
    dist.all_reduce(torch.ones(min(size, 2) if dist_world.rank else size))
