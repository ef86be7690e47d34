"""Reproduces a failure of stored_tests.py::test_stall.

stall: rank 1 is stuck outside communication while rank 0 waits (no progress for 1 s)

  group default, collective #1
  rank 0  barrier                stored_tests.py:61  dist.barrier()
  rank 1  outside communication  stored_tests.py:60  threading.Event().wait()

  See what it is doing on that line. If it is only slow, raise the timeout.

  rank 0, main thread
    stored_tests.py:61                          test_stall  dist.barrier()
    torch/distributed/c10d_logger.py:83         wrapper     return func(*args, **kwargs)
    torch/distributed/distributed_c10d.py:6371  barrier     work.wait()

  rank 1, main thread
    stored_tests.py:60           test_stall  threading.Event().wait()
    python3.11/threading.py:629  wait        signaled = self._cond.wait(timeout)
    python3.11/threading.py:327  wait        waiter.acquire()

Written with pytest-distrepro 0.1.0, torch 2.14.1+cu130, NCCL 2.30.7, Python 3.11.7. The
ranks had NCCL_SOCKET_IFNAME=lo.
"""

import pytest
from pytest_distrepro import Original

ORIGINAL = Original(
    globals(),
    "stored_tests.py::test_stall",
    roots=["..", "/tmp/project"],
    python_path=["."],
)


@pytest.mark.dist(ranks=2, backend="gloo", timeout=1, seed=7)
@pytest.mark.usefixtures(*ORIGINAL.fixtures)
def test_stall_stall():
    ORIGINAL.run()


# distrepro reproducer, format 1, checksum 7a796fec773b4624
