"""The script that the files beside this one were written from."""

import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
if sys.argv[1] == "2" and dist.get_rank() == 0:
    dist.all_reduce(torch.ones(1))
