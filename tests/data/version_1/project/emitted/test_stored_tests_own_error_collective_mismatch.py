"""Reproduces a failure of stored_tests.py::test_own_error.

collective_mismatch: rank 2 differs from the rest at #1 of the trace

  the first difference, after 0 alike
  ranks 0-1  all_reduce float32[1] sum         stored_tests.py:52
      dist.all_reduce(torch.ones(1), group=pair)
  rank 2     nothing: its trace ends after #0

  ranks 0-2  raised MismatchError  stored_tests.py:53
      collectives.assert_same_on_all_ranks()

  Rank 2 is the odd one out. Make the same calls on every rank, in the same order.

Written with pytest-distrepro 0.1.0, torch 2.14.1+cu130, NCCL 2.30.7, Python 3.11.7. The
ranks had NCCL_SOCKET_IFNAME=lo.
"""

import pytest
from pytest_distrepro import Original

ORIGINAL = Original(
    globals(),
    "stored_tests.py::test_own_error",
    roots=["..", "/tmp/project"],
    python_path=["."],
)


@pytest.mark.dist(ranks=3, backend="gloo", timeout=60, seed=7)
@pytest.mark.usefixtures(*ORIGINAL.fixtures)
def test_own_error_collective_mismatch():
    ORIGINAL.run()


# distrepro reproducer, format 1, checksum c15c9b15993ba753
