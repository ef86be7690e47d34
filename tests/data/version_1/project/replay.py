"""Reissues a recorded schedule of collectives. Written by `distrepro replay`.

    distrepro run --ranks 3 THIS_FILE
    torchrun --nproc-per-node 3 THIS_FILE
"""

# From stored_tests.py::test_parameters[double], with 3 of its 3 calls.
#
# Recorded: collective_mismatch: rank 2 disagrees with ranks 0-1 on the all_reduce's dtype.
#
# A replay cannot keep the values in the tensors, timing, computation, threads, CUDA streams, or
# the moment at which an asynchronous call was waited for. It uses NCCL if each rank has a GPU,
# and gloo otherwise.

import os

import torch
import torch.distributed as dist

WORLD_SIZE = 3
if os.environ.get("WORLD_SIZE") != str(WORLD_SIZE):
    raise SystemExit(f"This schedule needs {WORLD_SIZE} ranks: see the top of the file.")

if dist.is_nccl_available() and torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
else:
    device = torch.device("cpu")
    dist.init_process_group("gloo")
rank = dist.get_rank()


def zeros(numel, dtype=torch.float32):
    return torch.zeros(numel, dtype=dtype, device=device)


if rank == 2:
    dist.all_reduce(zeros(2, torch.float64))  # stored_tests.py:28
else:
    dist.all_reduce(zeros(2, torch.int64))  # stored_tests.py:28

if device.type == "cuda":
    torch.cuda.synchronize()
