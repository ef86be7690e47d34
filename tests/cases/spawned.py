"""An ordinary `mp.spawn` program, in which one rank takes the maximum and the other the sum."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

from pytest_distrepro._record.monitor import attach


def disagree(rank):
    dist.all_reduce(torch.ones(3), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)


def main(rank, folder):
    attach(folder / f"early-{1 - rank}")  # A file's name says nothing of its rank.
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    dist.barrier(dist.new_group())
    disagree(rank)

    attach(folder / f"late-{1 - rank}")
    disagree(rank)
    dist.barrier()
    assert "pytest" not in sys.modules


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (Path(sys.argv[1]),), nprocs=2)
