"""Reproduces a failure of stored_tests.py::test_queued.

Found on virtual GPUs, not on real ones. Where there are no real ones, run it with:
    pytest --dist-virtual-gpus THIS_FILE

missing_rank: rank 0 waits in a collective that rank 1 never joins (proven in 0.1 s)

  group default, collective #2
  rank 0  all_reduce float32[1] sum  stored_tests.py:24  dist.all_reduce(loss)
  rank 1  finished after #1          stored_tests.py:22  dist.all_reduce(loss)

  the hosts went on, and are blocked here
  rank 0  waiting for the GPU  stored_tests.py:25  loss.item()

  This ran on virtual GPUs.
  Make the call on every rank, or on none.

Written with pytest-distrepro 0.1.0, torch 2.14.1+cu130, NCCL 2.30.7, Python 3.11.7.
The ranks had NCCL_SOCKET_IFNAME=lo, TORCH_NCCL_ASYNC_ERROR_HANDLING=0,
TORCH_NCCL_ENABLE_MONITORING=0, TORCH_NCCL_ENABLE_TIMING=1.
"""

import pytest
import torch

from pytest_distrepro import Original

ORIGINAL = Original(
    globals(),
    "stored_tests.py::test_queued",
    roots=["..", "/tmp/project"],
    python_path=["."],
)


@pytest.fixture(autouse=True)
def needs_gpus(pytestconfig):
    """Or the test would run on gloo, where a pass shows nothing."""
    name = "dist_virtual_gpus"
    virtual = pytestconfig.getoption(name) or pytestconfig.getini(name)
    if not virtual and torch.cuda.device_count() < 2:
        pytest.fail("this was found on virtual GPUs: pass --dist-virtual-gpus")


@pytest.mark.dist(ranks=2, backend="auto", timeout=60, seed=7, strict=True)
@pytest.mark.usefixtures(*ORIGINAL.fixtures)
def test_queued_missing_rank():
    ORIGINAL.run()


# distrepro reproducer, format 1, checksum 2f113945201227eb
