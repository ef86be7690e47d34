"""What recording costs, against processes with no hooks at all; and what loading the plugin costs.

Two worlds of two ranks take turns, a step at a time, so a drifting machine affects both alike.
"""

import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import _peers  # noqa: F401  It sets the variables that torchrun would.
import torch
import torch._dynamo  # FSDP2 imports it on first use, on both sides.
import torch.distributed as dist

from pytest_distrepro import lora

WORLDS, WARM_UP, TURNS = 5, 10, 120
CALLS = 50  # All-reduces in a turn.


def all_reduces():
    tensor = torch.zeros(16)
    return lambda: [dist.all_reduce(tensor) for _ in range(CALLS)]


def fsdp2_step():
    model = lora.build(lora.LoraCase(depth=4))
    return lambda: lora.train_step(model)


def record(file):
    """As under `distrepro watch`, which guards each hook."""
    from pytest_distrepro._model.channel import EventWriter
    from pytest_distrepro._record import hooks
    from pytest_distrepro._record.recent import RecentRecords
    from pytest_distrepro._record.recorder import Recorder

    recorder = Recorder(EventWriter(file), RecentRecords(), sys.exit, file.parent)
    hooks.attach(recorder)
    return recorder.records


def serve_turns(work, recorded, rank, folder, pipe):
    records = record(folder / f"events{rank}") if recorded else ()
    dist.init_process_group("gloo", f"file://{folder}/store{recorded}", rank=rank, world_size=2)
    step = work()
    while pipe.recv():
        before, start = len(records), time.perf_counter()
        step()
        pipe.send((time.perf_counter() - start, len(records) - before))


def turns(work):
    """For each turn: the recorded seconds, the bare seconds, and how many collectives it had."""
    context, pipes, ranks = multiprocessing.get_context("fork"), {True: [], False: []}, []

    def turn(recorded):
        for pipe in pipes[recorded]:
            pipe.send(True)
        return max(pipe.recv() for pipe in pipes[recorded])

    with tempfile.TemporaryDirectory() as folder:
        for recorded in pipes:
            for rank in range(2):
                ours, theirs = context.Pipe()
                arguments = work, recorded, rank, Path(folder), theirs
                ranks.append(context.Process(target=serve_turns, args=arguments))
                ranks[-1].start()
                pipes[recorded].append(ours)
        pairs = [(turn(True), turn(False)) for _ in range(WARM_UP + TURNS)][WARM_UP:]
        for process in ranks:
            process.kill()
    return [(ours, bare, count) for (ours, count), (bare, _) in pairs]


def loading_seconds():
    code = """
import time, pytest
start = time.perf_counter()
import pytest_distrepro.plugin
from pytest_distrepro._launch.devices.choice import nccl_obstacle
nccl_obstacle(2)
print(time.perf_counter() - start)
"""
    return statistics.median(
        float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(9)
    )


def main():
    for work in (all_reduces, fsdp2_step):
        worlds = [turns(work) for _ in range(WORLDS)]
        ratios = sorted(statistics.median(ours / bare for ours, bare, _ in each) for each in worlds)
        every = [turn for each in worlds for turn in each]
        added = statistics.median((ours - bare) / count for ours, bare, count in every)
        bare = statistics.median(bare for _, bare, _ in every)
        print(
            f"{work.__name__}: {bare * 1000:.1f} ms bare, {statistics.median(ratios):.3f} x"
            f" (worlds from {ratios[0]:.2f} to {ratios[-1]:.2f}), {added * 1e6:.0f} us a collective"
        )
    print(f"loading the plugin: {loading_seconds() * 1000:.0f} ms")


if __name__ == "__main__":
    main()
