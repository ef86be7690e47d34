"""Reproduces a failure of stored_tests.py::test_injected.

rank_crash: rank 1 died of SIGKILL before the test was over

  rank 1  died  stored_tests.py:67  dist.barrier()

  waiting on rank 1
  rank 0  barrier  stored_tests.py:67  dist.barrier()

  Injected on rank 1: faults.kill(ranks=(1,), at=2).

Written with pytest-distrepro 0.1.0, torch 2.14.1+cu130, NCCL 2.30.7, Python 3.11.7. The
ranks had NCCL_SOCKET_IFNAME=lo.
"""

import pytest
from pytest_distrepro import Original, faults

ORIGINAL = Original(
    globals(),
    "stored_tests.py::test_injected",
    roots=["..", "/tmp/project"],
    python_path=["."],
)


@pytest.mark.dist(
    ranks=2,
    backend="gloo",
    timeout=60,
    seed=7,
    faults=[faults.kill(ranks=(1,), at=2)],
)
@pytest.mark.usefixtures(*ORIGINAL.fixtures)
def test_injected_rank_crash():
    ORIGINAL.run()


# distrepro reproducer, format 1, checksum ebaf2270b9d77ee3
