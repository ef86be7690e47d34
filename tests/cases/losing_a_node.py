"""Run by test_multinode.py, which ends a node once the ranks of the first test are up."""

import os
import threading
from pathlib import Path

import pytest
import torch.distributed as dist


@pytest.mark.dist(ranks=2, timeout=300)
def test_interrupted(dist_world):
    dist.barrier()
    Path(os.environ["TMPDIR"], "running").touch()
    threading.Event().wait(300)


@pytest.mark.dist(ranks=2)
def test_never_reached():
    pass
