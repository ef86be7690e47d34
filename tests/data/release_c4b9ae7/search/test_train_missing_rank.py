"""Runs this on 2 ranks, and passes once it has no fault:
    train.py 2

missing_rank: rank 0 waits in a collective that rank 1 never joins (proven in 0.1 s)

  group default, collective #2
  rank 0  all_reduce float32[1] sum  train.py:11  dist.all_reduce(torch.ones(1))
  rank 1  finished after #1          train.py:9   dist.all_reduce(torch.ones(1))

  Make the call on every rank, or on none.

Written with pytest-distrepro 0.1.0, torch 2.14.1+cu130, NCCL 2.30.7, Python 3.11.7.
The ranks had NCCL_SOCKET_IFNAME=lo.
"""

from pytest_distrepro import OriginalScript

SCRIPT = OriginalScript(globals(), "train.py", roots=["..", "/tmp/project"])


def test_train_missing_rank(dist_run):
    arguments = ["2"]
    dist_run(SCRIPT, *arguments, ranks=2, backend="gloo", timeout=60, seed=7)


# distrepro reproducer, format 1, checksum f9db2fbfebec44f9
