"""The tests that the files beside this one were written from."""

import threading

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_distrepro import faults


@pytest.mark.dist(ranks=2)
def test_passes():
    dist.all_reduce(torch.ones(1))


@pytest.mark.dist(ranks=3)
def test_fixtures(width, dist_world):
    if dist_world.rank != 1:
        dist.all_reduce(torch.ones(width))


@pytest.mark.dist(ranks=3)
@pytest.mark.parametrize("dtype", [torch.float64], ids=["double"])
def test_parameters(dtype, dist_world):
    dist.all_reduce(torch.ones(2, dtype=dtype if dist_world.rank == 2 else torch.int64))


@pytest.mark.dist(ranks=2)
@settings(max_examples=3, derandomize=True, database=None)
@given(size=st.integers(1, 2))
def test_given(size, dist_world):
    if size == 2 and dist_world.rank == 1:
        raise ValueError(f"size {size} is too large")
    dist.barrier()


def send_first(size):
    dist.send(torch.ones(size), 1 - dist.get_rank())


def test_dist_run(dist_run):
    dist_run(send_first, 4, ranks=2)


@pytest.mark.dist(ranks=3)
def test_own_error(dist_world, collectives):
    pair = dist.new_group([0, 1])
    if dist_world.rank < 2:
        dist.all_reduce(torch.ones(1), group=pair)
    collectives.assert_same_on_all_ranks()


@pytest.mark.dist(ranks=2, timeout=1)
def test_stall(dist_world):
    if dist_world.rank == 1:
        print("loading")
        threading.Event().wait()
    dist.barrier()


@pytest.mark.dist(ranks=2, faults=[faults.kill(ranks=1, at=2)])
def test_injected():
    dist.barrier()
    dist.barrier()


@pytest.mark.dist(ranks=2)
def test_warning():
    dist.all_reduce(torch.ones(1), async_op=True)
    dist.barrier()
