"""The code under test. `test_emit.py` mends it by rewriting the next line."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

BROKEN = True


@dataclass(frozen=True)
class Shape:
    rows: int
    dtype: torch.dtype = torch.float32


def sync(size=1):
    if not (BROKEN and dist.get_rank() == 1):
        dist.all_reduce(torch.ones(size))


def check(ok):
    if BROKEN and not ok:
        raise ValueError("out of range")
