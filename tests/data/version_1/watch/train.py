"""Two worlds in turn. The second pauses, which saves the state, and drifts apart at step 12."""

import sys
import time
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
import torch.multiprocessing as mp


def work(rank):
    dist.init_process_group("gloo", f"file://{Path.cwd()}/store-1", rank=rank, world_size=2)
    dist.barrier()
    dist.destroy_process_group()

    dist.init_process_group("gloo", f"file://{Path.cwd()}/store-2", rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 21):
        drifts = step >= 12 and sys.argv[1] == "drifting"
        (model.module if drifts else model)(torch.randn(4, 8)).sum().backward()
        optimizer.step()
        dist.all_reduce(torch.ones(1))
        time.sleep({5: 8, 7: 2}.get(step, 0.1))
    Path(f"ready{rank}").touch()
    time.sleep(600)


mp.start_processes(work, nprocs=2, start_method="fork")
