"""A step with a NaN loss is skipped by the one rank that has it.

Shows: a latent hang. The test's data never gives a NaN, so it passes unless it is explored. On a
cluster, one bad batch leaves the other ranks waiting in DDP's all-reduce. The fix reduces the flag.

Does not show: a NaN that arises by itself. It is injected.
"""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pytest_distrepro import LatentHangError

pytestmark = pytest.mark.dist(ranks=2, explore=True)


def train(device, *, agree):
    model = DistributedDataParallel(torch.nn.Linear(4, 1, device=device))
    for _ in range(3):
        loss = model(torch.randn(8, 4, device=device)).square().mean()
        is_bad = loss.isnan().int()
        if agree:
            dist.all_reduce(is_bad, op=dist.ReduceOp.MAX)
        if is_bad:
            continue
        loss.backward()


@pytest.mark.xfail(raises=LatentHangError, strict=True)
def test_bug(dist_world):
    train(dist_world.device, agree=False)


def test_fix(dist_world):
    train(dist_world.device, agree=True)
