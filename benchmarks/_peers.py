"""Worlds without the plugin, to measure it against."""

import multiprocessing
import os
import tempfile

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import torch
import torch.distributed as dist

torch.set_num_threads(1)  # Should torch have been imported before the variable was set.


def trivial():
    dist.all_reduce(torch.ones(1))


def join_and_run(rank, size, store, function, results=None):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    value = function()
    if results is not None and rank == 0:
        results.put(value)
    dist.destroy_process_group()


def bare_world(function, size, method="fork"):
    """Rank 0's result."""
    context = multiprocessing.get_context(method)
    results = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(
                target=join_and_run, args=(rank, size, f"{folder}/store", function, results)
            )
            for rank in range(size)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    assert not any(rank.exitcode for rank in ranks)
    return results.get()
