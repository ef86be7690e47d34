"""Two healthy worlds share one store, and their ranks arrive mixed. The launcher kills them all."""

import multiprocessing
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist


def work(trial, rank, done):
    shared = dist.PrefixStore(f"trial {trial}", dist.FileStore("store"))
    dist.init_process_group("gloo", store=dist.PrefixStore("a", shared), rank=rank, world_size=2)
    dist.all_reduce(torch.ones(4 + trial))
    dist.destroy_process_group()
    done.put(rank)
    time.sleep(600)


def has_said_its_rank(worker):
    tapes = Path(os.environ["DISTREPRO_SPOOL"]).glob(f"*-{worker.pid}/events.0")
    return any(b"Identity" in tape.read_bytes() for tape in tapes)


fork = multiprocessing.get_context("fork")
done, workers = fork.Queue(), []
for trial, rank in [(0, 0), (1, 1), (1, 0), (0, 1)]:
    workers.append(fork.Process(target=work, args=(trial, rank, done)))
    workers[-1].start()
    while not has_said_its_rank(workers[-1]):
        time.sleep(0.02)
for _ in workers:
    done.get()
for worker in workers:
    worker.kill()
