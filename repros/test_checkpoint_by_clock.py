"""Each rank decides by its own clock that a checkpoint is due.

Shows: a latent hang. A short run never reaches the deadline, so it passes unless it is explored. In
a long run the deadline falls between two ranks' readings, and one of them saves alone. The fix lets
rank 0 decide.

Does not show: half an hour passing. One rank's clock is set forward.
"""

import time

import pytest
import torch
import torch.distributed as dist

from pytest_distrepro import LatentHangError

pytestmark = pytest.mark.dist(ranks=2, explore=True)


def train(device, *, agree):
    saved_at = time.monotonic()
    for _ in range(3):
        dist.all_reduce(torch.ones(4, device=device))
        is_due = torch.tensor(time.monotonic() - saved_at > 1800, device=device)
        if agree:
            dist.broadcast(is_due, src=0)
        if is_due:
            dist.barrier()  # A sharded checkpoint needs every rank.
            saved_at = time.monotonic()


@pytest.mark.xfail(raises=LatentHangError, strict=True)
def test_bug(dist_world):
    train(dist_world.device, agree=False)


def test_fix(dist_world):
    train(dist_world.device, agree=True)
