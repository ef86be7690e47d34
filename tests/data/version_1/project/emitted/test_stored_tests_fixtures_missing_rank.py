"""Reproduces a failure of stored_tests.py::test_fixtures.

missing_rank: ranks 0, 2 wait in a collective that rank 1 never joins (proven in 0.1 s)

  group default, collective #1
  ranks 0, 2  all_reduce float32[3] sum  stored_tests.py:22
      dist.all_reduce(torch.ones(width))
  rank 1      finished

  Rank 1 is the odd one out. Make the call on every rank, or on none.

Written with pytest-distrepro 0.1.0, torch 2.14.1+cu130, NCCL 2.30.7, Python 3.11.7. The
ranks had NCCL_SOCKET_IFNAME=lo.
"""

import pytest
from pytest_distrepro import Original

ORIGINAL = Original(
    globals(),
    "stored_tests.py::test_fixtures",
    roots=["..", "/tmp/project"],
    python_path=["."],
)


@pytest.mark.dist(ranks=3, backend="gloo", timeout=60, seed=7)
@pytest.mark.usefixtures(*ORIGINAL.fixtures)
def test_fixtures_missing_rank():
    ORIGINAL.run()


# distrepro reproducer, format 1, checksum 5dfd8ac17de159ef
