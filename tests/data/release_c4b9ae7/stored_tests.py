"""The tests that the files beside this one were written from."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.dist(ranks=2)


def test_divergence(dist_world):
    model = DistributedDataParallel(nn.Linear(4, 1).to(dist_world.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model.module(torch.randn(8, 4, device=dist_world.device)).sum().backward()
        optimizer.step()


def test_queued(dist_world):
    loss = torch.ones(1, device=dist_world.device)
    dist.all_reduce(loss)
    if dist_world.rank == 0:
        dist.all_reduce(loss)
    loss.item()


def test_wrong_device():
    dist.all_reduce(torch.ones(1, device="cuda"))
    torch.cuda.synchronize()
    dist.all_reduce(torch.ones(1, device="cuda:0"))


def test_race():
    gradient, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side):
        dist.all_reduce(gradient)


@pytest.mark.dist(backend="gloo")
def test_hazard(dist_world):
    work = dist.isend(torch.ones(4), 1 - dist_world.rank)
    dist.recv(torch.empty(4), 1 - dist_world.rank)
    work.wait()


@pytest.mark.dist(backend="gloo")
def test_unwaited():
    dist.all_reduce(torch.ones(1), async_op=True)
