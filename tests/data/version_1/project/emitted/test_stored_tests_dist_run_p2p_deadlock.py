"""Reproduces a failure of stored_tests.py::test_dist_run.

p2p_deadlock: ranks 0-1 wait for each other through transfers (proven in 0.1 s)

  each waits for the next: 0 -> 1 -> 0
  rank 0  send float32[4] to rank 1  stored_tests.py:41  dist.send(torch.ones(size), 1 -
      dist.get_rank())
  rank 1  send float32[4] to rank 0  stored_tests.py:41  dist.send(torch.ones(size), 1 -
      dist.get_rank())

  Have one side receive while the other sends, or use batch_isend_irecv.

Written with pytest-distrepro 0.1.0, torch 2.14.1+cu130, NCCL 2.30.7, Python 3.11.7. The
ranks had NCCL_SOCKET_IFNAME=lo.
"""

from functools import partial

import pytest
from pytest_distrepro import Original

ORIGINAL = Original(
    globals(),
    "stored_tests.py::test_dist_run",
    roots=["..", "/tmp/project"],
    python_path=["."],
)


@pytest.fixture(scope="session")
def dist_run(dist_run):
    return partial(dist_run, ranks=2, backend="gloo", timeout=60, seed=7)


@pytest.mark.usefixtures(*ORIGINAL.fixtures)
def test_dist_run_p2p_deadlock():
    ORIGINAL.run()


# distrepro reproducer, format 1, checksum 811480bb87165fbd
