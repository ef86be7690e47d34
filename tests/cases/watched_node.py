"""One of two nodes of a DDP job: `watched_node.py RANK...`. In the end ranks 1 and 2 deadlock."""

import multiprocessing
import sys

import torch
import torch._dynamo  # Once, before the fork: an optimizer imports it.
import torch.distributed as dist
from watched import gate


def work(rank):
    dist.init_process_group("gloo", "tcp://192.0.2.1:29500", rank=rank, world_size=3)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for name in ("saved", "killed", None):
        for _ in range(5):
            model(torch.randn(4, 8)).sum().backward()
            optimizer.step()
        if name:
            gate(name)
    if rank == 0:
        gate("never")
    dist.recv(torch.ones(1), 3 - rank)


for rank in sys.argv[1:]:
    multiprocessing.get_context("fork").Process(target=work, args=(int(rank),)).start()
