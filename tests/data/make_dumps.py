"""Writes real gloo flight-recorder dumps, pickle and JSON: python make_dumps.py FOLDER

Each scenario runs on four ranks, after a few healthy collectives, and gets a folder of its own.
"""

import multiprocessing
import os
import sys
import tempfile
import threading
import time
import warnings
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_FR_BUFFER_SIZE="40", OMP_NUM_THREADS="1")
import torch
import torch._inductor.codecache  # Else each rank imports it, to name the frames of its dump.
import torch.distributed as dist

RANKS = 4


def healthy(rank, pair):
    """Calls whose records differ between ranks, and rightly so."""
    parts = [torch.ones(4) for _ in range(RANKS)] if rank == 1 else None
    dist.gather(torch.ones(4), parts, dst=1)
    dist.scatter(torch.ones(4), parts, src=1)
    received = torch.ones(RANKS * (rank + 1))
    dist.all_to_all_single(received, torch.ones(10), [rank + 1] * RANKS, [1, 2, 3, 4])
    if rank < 2:
        (dist.recv if rank else dist.send)(torch.ones(2), 1 - rank)
    dist.monitored_barrier()
    dist.all_reduce(torch.ones(5))


def wrapped_healthy(rank, pair):
    for _ in range(100 if rank < 2 else 1):
        dist.all_reduce(torch.ones(3), group=pair)
    dist.barrier()


def mismatch(rank, pair):
    if rank == 2:
        return dist.broadcast(torch.ones(16), src=0, async_op=True)
    return dist.all_reduce(torch.ones(16), async_op=True)


def wrapped_missing(rank, pair):
    for _ in range(60):
        dist.all_reduce(torch.ones(3))
    return None if rank == 1 else dist.all_reduce(torch.ones(7), async_op=True)


def subgroup_missing(rank, pair):
    return dist.all_reduce(torch.ones(7), group=pair, async_op=True) if rank == 3 else None


def timed_out(rank, pair):
    """The dump is written after gloo has given up, as from an `except` block."""
    if rank != 3:
        options = dist.AllreduceOptions()
        options.timeout = timedelta(milliseconds=200)
        with suppress(RuntimeError):
            dist.group.WORLD.allreduce([torch.ones(2)], options).wait()
    # From torch 2.16 a call that failed is never retired.
    return rank != 3 or None


def run_rank(rank, scenario, store, folder, together):
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
    dist.all_reduce(torch.ones(8))
    dist.all_gather_into_tensor(torch.empty(8), torch.ones(4), group=pair)
    dist.reduce_scatter_tensor(torch.empty(2), torch.ones(8))
    dist.barrier()
    stuck = scenario(rank, pair)
    recorder = torch._C._distributed_c10d
    # A call is retired just after its caller is released.
    while recorder._dump_fr_trace_json().count(b'"retired":false') > (stuck is not None):
        time.sleep(0.01)
    with suppress(threading.BrokenBarrierError):
        together.wait(120)
        (folder / f"rank_{rank}").write_bytes(recorder._dump_fr_trace())
        (folder / f"rank_{rank}.json").write_bytes(recorder._dump_fr_trace_json())
        together.wait(120)
    os._exit(0)


def make(scenario, folder):
    folder.mkdir(parents=True)
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as scratch:
        shared = scenario, f"{scratch}/store", folder, context.Barrier(RANKS)
        ranks = [context.Process(target=run_rank, args=(rank, *shared)) for rank in range(RANKS)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()


if __name__ == "__main__":
    for each in (healthy, wrapped_healthy, mismatch, wrapped_missing, subgroup_missing, timed_out):
        make(each, Path(sys.argv[1], each.__name__))
