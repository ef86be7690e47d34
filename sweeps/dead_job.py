"""One rank of a plain job for `dead_jobs.py`: torchrun dead_job.py CASE.py

A case is a script, or has `run(rank, world)` and expects the default group. Nothing of the plugin
is loaded. The one change to torch is a timeout of seconds, where it has ten minutes.
"""

import os
import runpy
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch._inductor.codecache  # Else each rank imports it late, to name the frames of its dump.
import torch.distributed as dist

case = Path(sys.argv[1])
dist.distributed_c10d.default_pg_nccl_timeout = timedelta(seconds=12)
if "def run(" not in case.read_text():
    runpy.run_path(str(case), run_name="__main__")
    sys.exit()

run = runpy.run_path(str(case))["run"]
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
store, rank, world = next(dist.rendezvous("env://"))
store.set(f"imported {rank}", "")
store.wait([f"imported {each}" for each in range(world)])
dist.init_process_group("nccl", store=store, rank=rank, world_size=world, device_id=device)
torch.set_default_device(device)
run(rank, world)
torch.cuda.synchronize()
dist.destroy_process_group()
