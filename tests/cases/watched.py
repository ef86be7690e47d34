"""A job for `distrepro watch`: `watched.py LAUNCHER STEP...` makes a world for each STEP, in turn.

LAUNCHER is `spawn`, `torchrun`, or the number of the one rank that this process is.
"""

import atexit
import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

ON_GPU = "DISTREPRO_VIRTUAL_GPUS" in os.environ


def train(rank, steps=20):
    device = torch.device("cuda", rank) if ON_GPU else "cpu"
    weights = torch.full((4,), rank + 1234.5, device=device)
    for step in range(steps):
        dist.all_reduce(weights)
        weights = weights.sqrt() + step
    return weights


def healthy(rank):
    os.write(1, f"rank {rank} has {train(rank).tolist()}\n".encode())


def hung(rank):
    weights = train(rank)
    if rank == 1:
        dist.recv(weights, 0)
    dist.barrier()


def gate(name):
    """Say that this point has been reached, and wait for the test to open it."""
    Path(f"{name}.{dist.get_rank()}").touch()
    while not Path(name).exists():
        time.sleep(0.02)


def gated(rank):
    train(rank)
    gate("gate")
    healthy(rank)
    gate("end")


def slow(rank):
    train(rank)
    if rank == 1:
        gate("gate")
    healthy(rank)


def busy(rank):
    while True:
        train(rank)
        Path("busy").touch()
        time.sleep(0.01)


def hung_later(rank):
    train(rank)
    gate("gate")
    hung(rank)


def with_a_broken_recorder(rank):
    """Once on the way into a call, and once on the way out."""
    from pytest_distrepro._record import operators, waiting

    train(rank)
    if rank == 0:
        operators.Operator.read = None
    else:
        waiting.Waiting.track_new_work = None
    healthy(rank)


def long(rank):
    """So long that early calls are forgotten, while a transfer from before them is pending."""
    early = dist.irecv(torch.empty(2), 0, tag=7) if rank == 1 else None
    for _ in range(4500):
        dist.all_reduce(torch.zeros(1))
    if early:
        early.wait()
    dist.barrier()


def tagged(rank):
    """Each message has a tag of its own, and the last one's sizes differ."""
    from pytest_distrepro._record import hooks

    for tag in range(1, 2001):
        if tag == 2000:
            kept = hooks._recorder._calls, {id(record) for record in hooks._recorder.records}
            assert max(map(len, kept)) < 300
        if rank == 0:
            dist.send(torch.ones(1), 1, tag=tag)
        else:
            dist.recv(torch.ones(1 + (tag == 2000)), 0, tag=tag)


def without_room(rank):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    healthy(rank)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def raising(rank):
    train(rank)
    if rank == 1:
        raise ValueError("no more data")
    train(rank)


def killed(rank):
    train(rank)
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    train(rank)


def cancelled(rank):
    train(rank)
    if rank == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    gate("gate")
    train(rank)


def main(rank, steps, store):
    if ON_GPU:
        torch.cuda.set_device(rank)
    for number, step in enumerate(steps):
        meeting = f"file://{store}-{number}"
        dist.init_process_group("nccl" if ON_GPU else "gloo", meeting, rank=rank, world_size=2)
        globals()[step](rank)
        dist.destroy_process_group()


def make_up_for_a_warm_start():
    """Such a process had imported torch before there was a watcher."""
    from pytest_distrepro._attach import member, spool

    init, folder = dist.init_process_group, os.environ[spool.VARIABLE]
    dist.init_process_group = lambda *args, **kwargs: member.join(folder, init, args, kwargs)
    atexit.register(member.leave)


if __name__ == "__main__":
    launcher, *steps = sys.argv[1:]
    store = Path("store").absolute()
    if launcher == "spawn":
        torch.multiprocessing.spawn(main, (steps, store), nprocs=2)
    elif launcher == "torchrun":
        dist.init_process_group("gloo")
        for step in steps:
            assert "pytest" not in sys.modules  # The recorder needs none.
            globals()[step](dist.get_rank())
        dist.destroy_process_group()  # Or gloo's threads now and then abort Python as it exits.
    else:
        make_up_for_a_warm_start()
        main(int(launcher), steps, store)
