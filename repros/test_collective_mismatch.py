"""A collective that not every rank makes: under a condition, or with uneven batches.

Shows: both ways in which that ends, as a conflict with the others' next collective and as a
collective that a finished rank never joins. The fix is for all ranks to take part.

Does not show: swapped collectives that look alike, which leave no trace in the records.
"""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pytest_distrepro import DeadlockError, MismatchError

pytestmark = pytest.mark.dist(min_ranks=2)


def train_and_log(world, *, logs):
    for step in range(12):
        dist.all_reduce(torch.ones(8, device=world.device))
        if step == 1 and logs:
            dist.all_reduce(torch.ones(1, device=world.device))


@pytest.mark.xfail(
    raises=pytest.RaisesExc(MismatchError, check=lambda e: e.kind == "collective_mismatch"),
    strict=True,
)
def test_conditional_bug(dist_world):
    train_and_log(dist_world, logs=dist_world.rank == 0)


def test_conditional_fix(dist_world, collectives):
    train_and_log(dist_world, logs=True)
    assert collectives.counts == {"all_reduce": 13}
    collectives.assert_same_on_all_ranks()


def train_an_epoch(model, world):
    for _ in range(1 if world.rank == 0 else 2):
        model(torch.ones(4, device=world.device)).sum().backward()


@pytest.mark.xfail(
    raises=pytest.RaisesExc(DeadlockError, check=lambda e: e.kind == "missing_rank"), strict=True
)
def test_uneven_batches_bug(dist_world):
    train_an_epoch(DistributedDataParallel(nn.Linear(4, 1).to(dist_world.device)), dist_world)


def test_uneven_batches_fix(dist_world):
    model = DistributedDataParallel(nn.Linear(4, 1).to(dist_world.device))
    for _ in range(6):
        with model.join():
            train_an_epoch(model, dist_world)
    assert model.module.weight.grad is not None
