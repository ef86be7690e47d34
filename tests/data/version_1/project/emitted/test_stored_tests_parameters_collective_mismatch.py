"""Reproduces a failure of stored_tests.py::test_parameters[double].

collective_mismatch: rank 2 disagrees with ranks 0-1 on the all_reduce's dtype

  group default, collective #1
  ranks 0-1  all_reduce int64[2] sum    stored_tests.py:28
      dist.all_reduce(torch.ones(2, dtype=dtype if dist_world.rank ...
  rank 2     all_reduce float64[2] sum  stored_tests.py:28
      dist.all_reduce(torch.ones(2, dtype=dtype if dist_world.rank ...

  Rank 2 is the odd one out. Cast the tensors to one dtype first.

Written with pytest-distrepro 0.1.0, torch 2.14.1+cu130, NCCL 2.30.7, Python 3.11.7. The
ranks had NCCL_SOCKET_IFNAME=lo.
"""

import pytest
import torch
from pytest_distrepro import Original

ORIGINAL = Original(
    globals(),
    "stored_tests.py::test_parameters",
    roots=["..", "/tmp/project"],
    python_path=["."],
)


@pytest.mark.dist(ranks=3, backend="gloo", timeout=60, seed=7)
@pytest.mark.usefixtures(*ORIGINAL.fixtures)
@pytest.mark.parametrize("dtype", [torch.float64])
def test_parameters_collective_mismatch():
    ORIGINAL.run()


# distrepro reproducer, format 1, checksum dfd184270a7a2f5d
