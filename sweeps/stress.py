"""Runs random worlds, healthy and faulted, and checks each verdict and all that a world leaves."""

import os
import random
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from _seeds import run_world, sweep

from pytest_distrepro._model.spec import WorldSpec
from pytest_distrepro._postmortem.diagnosis import explain
from pytest_distrepro._postmortem.reading import read_runs
from pytest_distrepro._report.artifacts import keep_artifacts

OPS = ("all_reduce", "broadcast", "all_gather", "barrier", "async", "ring")
HARMLESS = ("nothing", "sleep", "compute", "pause", "handled signal", "child")
# What the odd rank does, and the kinds of finding that are right for it.
FAULTS = {
    "skip": ("collective_mismatch", "missing_rank", "group_cycle", "p2p_deadlock"),
    "extra": ("collective_mismatch",),
    "size": ("collective_mismatch",),
    "dtype": ("collective_mismatch",),
    "reduce op": ("collective_mismatch",),
    "return": ("missing_rank",),
    "raise": ("rank_error",),
    "exit": ("rank_crash",),
    **dict.fromkeys(["SIGKILL", "SIGTERM", "SIGSEGV", "SIGABRT"], ("rank_crash",)),
}


class World(NamedTuple):
    size: int
    before: list  # Each step is an op and the ranks that take part.
    after: list
    odd: int
    act: str  # Between those steps, at an all-reduce of all ranks.


def world_of(seed):
    draw = random.Random(seed)
    size = draw.choice([3, 3, 3, 4])
    groups = [tuple(range(size)), tuple(sorted(draw.sample(range(size), size - 1)))]
    before, after = (
        [(draw.choice(OPS), draw.choice(groups)) for _ in range(draw.randint(0, 5))]
        for _ in range(2)
    )
    act = draw.choice(HARMLESS if draw.random() < 0.35 else list(FAULTS))
    return World(size, before, after, draw.randrange(size), act)


def run_rank(world):
    import torch
    import torch.distributed as dist

    rank = dist.get_rank()
    print("process", os.getpid())
    members = sorted({ranks for _, ranks in world.before + world.after})
    groups = {ranks: dist.new_group(ranks) for ranks in members}

    def step(op, ranks):
        group, tensor, place = groups[ranks], torch.ones(8), ranks.index(rank)
        if op == "ring":
            send = dist.P2POp(dist.isend, tensor, ranks[(place + 1) % len(ranks)], group)
            receive = dist.P2POp(dist.irecv, torch.ones(8), ranks[place - 1], group)
            for work in dist.batch_isend_irecv([send, receive]):
                work.wait()
        elif op == "async":
            dist.all_reduce(tensor, group=group, async_op=True).wait()
        elif op == "all_gather":
            dist.all_gather([torch.ones(8) for _ in ranks], tensor, group)
        elif op == "broadcast":
            dist.broadcast(tensor, ranks[0], group)
        else:
            getattr(dist, op)(*[tensor] * (op == "all_reduce"), group=group)

    def steps(some):
        for op, ranks in some:
            if rank in ranks:
                step(op, ranks)

    steps(world.before)
    act = world.act if rank == world.odd else "nothing"
    print("last words")
    if act == "return":
        return
    if act == "extra":
        dist.all_reduce(torch.ones(5))
    disturb(act)
    if act != "skip":
        dtype = torch.int32 if act == "dtype" else torch.float32
        op = dist.ReduceOp.MAX if act == "reduce op" else dist.ReduceOp.SUM
        dist.all_reduce(torch.ones(4 if act == "size" else 3, dtype=dtype), op)
    steps(world.after)


def disturb(act):
    if act == "raise":
        raise ValueError("on purpose")
    if act == "exit":
        os._exit(0)
    if act.startswith("SIG"):
        os.kill(os.getpid(), signal.Signals[act])
        time.sleep(60)
    elif act == "sleep":
        time.sleep(0.4)
    elif act == "compute":
        sum(range(10_000_000))
    elif act == "pause":
        subprocess.run(f"kill -STOP {os.getpid()}; sleep 0.4; kill -CONT {os.getpid()}", shell=True)
    elif act == "handled signal":
        signal.signal(signal.SIGUSR1, lambda *_: None)
        signal.raise_signal(signal.SIGUSR1)
    elif act == "child":
        print("process", subprocess.Popen(["sleep", "600"]).pid)


def survivors(run):
    lines = (line.split() for log in run.ranks for line in log.stdout.splitlines())
    processes = []
    for pid in (int(words[1]) for words in lines if words[0] == "process"):
        try:
            processes.append(psutil.Process(pid))
        except psutil.NoSuchProcess:
            continue
    return psutil.wait_procs(processes, timeout=20)[1]


def trial(launcher, seed):
    world = world_of(seed)
    outcome = run_world(launcher, WorldSpec(world.size, seed=seed), run_rank, world)
    story = "\n".join([str(world), *(verdict.message for verdict in outcome.errors)])
    assert not survivors(outcome.run), f"an orphan\n{story}"
    assert "last words" in outcome.run.ranks[world.odd].stdout, f"lost output\n{story}"
    if world.act in HARMLESS:
        assert not outcome.errors, f"a false alarm\n{story}"
        return f"{world.act}: passed"

    assert outcome.errors, f"a false pass\n{story}"
    verdict = outcome.errors[0]
    assert verdict.kind in FAULTS[world.act], f"a wrong kind\n{story}"
    assert set(verdict.culprits) <= {world.odd}, f"a wrong culprit\n{story}"
    with tempfile.TemporaryDirectory() as folder:
        kept = keep_artifacts(Path(folder), "world", outcome.run, outcome.verdicts)
        ((_, run),) = read_runs([kept])
    again = explain(run)[0]
    assert (again.kind, again.culprits) == (verdict.kind, verdict.culprits), (
        f"lost evidence\n{story}"
    )
    return f"{world.act}: {verdict.kind}, {'blamed' if verdict.culprits else 'nobody blamed'}"


if __name__ == "__main__":
    sweep(trial, 2000, __doc__)
