"""A late rank at start-up (pytorch/pytorch#107177).

Shows: the store timing out on the punctual ranks while the last is still preparing, and the late
rank named. The fix is a timeout that covers the slowest start.

Does not show: a slow network or file system. The late rank just sleeps.
"""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from pytest_distrepro import StallError

pytestmark = pytest.mark.dist(init=False, backend="gloo", min_ranks=2)


def start(dist_world, *, late_by, timeout):
    if dist_world.rank == dist_world.size - 1:
        time.sleep(late_by)
    dist.init_process_group("gloo", timeout=timedelta(seconds=timeout))


@pytest.mark.xfail(
    raises=pytest.RaisesExc(StallError, check=lambda e: e.kind == "init_timeout"), strict=True
)
def test_bug(dist_world):
    start(dist_world, late_by=600, timeout=1)


def test_fix(dist_world, collectives):
    start(dist_world, late_by=2, timeout=600)
    for _ in range(10):
        dist.all_reduce(torch.ones(1))
    assert collectives.counts == {"all_reduce": 10}
