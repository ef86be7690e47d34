"""An NCCL timeout with every rank in the same collective: a network or device fault.

Shows: how that is told from a bug in the code. The stall is injected, and the fix is the same
program without it, as after repairing the infrastructure.

Does not show: a real fault of a network or a device.
"""

import pytest
import torch
import torch.distributed as dist

from pytest_distrepro import StallError, faults

pytestmark = pytest.mark.dist(min_ranks=2)


def train(world):
    for _ in range(13):
        total = torch.ones(8, device=world.device)
        dist.all_reduce(total)
        assert total[0] == world.size


@pytest.mark.xfail(
    raises=pytest.RaisesExc(StallError, check=lambda e: e.kind == "transport_stall"), strict=True
)
@pytest.mark.dist(timeout=5, faults=[faults.stall(op="all_reduce", at=3)])
def test_bug(dist_world):
    train(dist_world)


def test_fix(dist_world):
    train(dist_world)
