"""Reproduces a failure of stored_tests.py::test_given.

rank_error: ValueError: size 2 is too large (on rank 1)

E   ValueError: size 2 is too large

  rank 1  raised ValueError  stored_tests.py:36  raise ValueError(f"size {size} is too
      large")

  waiting on rank 1
  rank 0  barrier  stored_tests.py:37  dist.barrier()

Written with pytest-distrepro 0.1.0, torch 2.14.1+cu130, NCCL 2.30.7, Python 3.11.7. The
ranks had NCCL_SOCKET_IFNAME=lo.
"""

import pytest
from pytest_distrepro import Original

ORIGINAL = Original(
    globals(),
    "stored_tests.py::test_given",
    roots=["..", "/tmp/project"],
    python_path=["."],
)


@pytest.mark.dist(ranks=2, backend="gloo", timeout=60, seed=7)
@pytest.mark.usefixtures(*ORIGINAL.fixtures)
def test_given_rank_error():
    ORIGINAL.run(size=2)


# distrepro reproducer, format 1, checksum 2a7e8f4d08d7a16b
