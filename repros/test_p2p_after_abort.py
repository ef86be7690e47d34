"""A transfer pending while its peer destroys the group (pytorch/pytorch#113281).

Shows: rank 1 left waiting for a message from a rank that has shut down. The fix is to wait, then
call a barrier, then destroy.

Does not show: NCCL's silence, where no watchdog fires. The bug runs on gloo everywhere.
"""

import pytest
import torch
import torch.distributed as dist

from pytest_distrepro import DeadlockError


@pytest.mark.xfail(
    raises=pytest.RaisesExc(DeadlockError, check=lambda e: e.kind == "p2p_hang_after_abort"),
    strict=True,
)
@pytest.mark.dist(min_ranks=2, backend="gloo")
def test_bug(dist_world):
    if dist_world.rank == 1:
        dist.recv(torch.empty(4), src=0)
    dist.destroy_process_group()


@pytest.mark.dist(min_ranks=2)
def test_fix(dist_world):
    message = torch.zeros(4, device=dist_world.device)
    for step in range(11):
        if dist_world.rank == 0:
            dist.isend(message + step, dst=1).wait()
        elif dist_world.rank == 1:
            dist.recv(message, src=0)
            assert message[0] == step
    dist.barrier()
    dist.destroy_process_group()
