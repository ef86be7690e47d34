"""Imports torch once, under virtual GPUs, and forks the ranks of each job that it is sent.

It does what the plugin's template does, but records nothing, so the tests see the bare device.
"""

import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection, wait

import pytest  # noqa: F401  The jobs use these, and import them only once this way.
import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.fsdp
import torch.distributed.pipelining
import torch.distributed.tensor.parallel

import pytest_distrepro._virtual.races  # noqa: F401
from pytest_distrepro._virtual import CARDS_VARIABLE

PATIENCE = 120  # Seconds.


def run_rank(job, rank, ranks, store_file, report):
    function, environment = pickle.loads(job)
    os.environ |= {CARDS_VARIABLE: str(ranks), "RANK": str(rank), "WORLD_SIZE": str(ranks)}
    os.environ |= environment
    try:
        function(rank, dist.FileStore(store_file, -1))
    except BaseException:
        report.send(f"rank {rank}: {traceback.format_exc()}")
    else:
        report.send(None)
    report.recv()  # Until it is killed, so that no peer takes its end for a death.


def run_job(job, ranks, store_file):
    """The first rank's failure, or None. A rank may kill itself, but not crash."""
    processes = {}
    for rank in range(ranks):
        ours, theirs = multiprocessing.Pipe()
        arguments = job, rank, ranks, store_file, theirs
        processes[ours] = multiprocessing.get_context("fork").Process(
            target=run_rank, args=arguments
        )
        processes[ours].start()
        theirs.close()
    running = set(processes)
    try:
        while running:
            ready = wait(running, PATIENCE)
            if not ready:
                return f"{len(running)} ranks hang"
            running -= set(ready)
            for report in ready:
                if failure := failure_of(report, processes[report]):
                    return failure
        return None
    finally:
        for process in processes.values():
            process.kill()
        for process in processes.values():
            process.join()


def failure_of(report, process):
    try:
        return report.recv()
    except EOFError:
        process.join()
        return None if process.exitcode == -9 else f"a rank ended with {process.exitcode}"


if __name__ == "__main__":
    assert torch.cuda.is_available()
    assert torch.cuda.device_count() == 1
    assert len(os.listdir("/proc/self/task")) == 1  # noqa: PTH208
    tests = Connection(int(sys.argv[1]))
    while request := tests.recv():
        with tempfile.TemporaryDirectory() as folder:
            tests.send(run_job(*request, f"{folder}/store"))
