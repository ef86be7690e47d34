"""What recording costs, against processes with no hooks at all; and what loading the plugin costs.

Two worlds of two ranks take turns, so a drifting machine affects both alike. Words choose among
the cases, as in `python benchmarks/recording.py virtual fsdp2_step`.
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import _peers  # noqa: F401  It sets the variables that torchrun would.
import torch
import torch._dynamo  # FSDP2 imports it on first use, on both sides.
import torch.distributed as dist

from pytest_distrepro import _virtual, lora
from pytest_distrepro._record.gpu import cuda_log

WORLDS = 3
WARM_UP, TURNS = 40, 96
IS_VIRTUAL = _virtual.CARDS_VARIABLE in os.environ
PLACE, BACKEND, DEVICE = ("virtual", "nccl", "cuda") if IS_VIRTUAL else ("gloo", "gloo", "cpu")


class Turn(NamedTuple):
    seconds: float  # Of the slower rank.
    cpu_seconds: float  # Of both ranks, with all their threads.
    collectives: int


def allocations():
    dist.all_reduce(torch.zeros(1, device=DEVICE))  # The recorder follows streams from here on.

    def allocate():
        for _ in range(1000):
            torch.empty(8, device=DEVICE)

    return allocate


def all_reduces():
    tensor = torch.zeros(16, device=DEVICE)

    def reduce():
        for _ in range(50):
            dist.all_reduce(tensor)

    return reduce


def fsdp2_step():
    model = lora.build(lora.LoraCase(depth=4))
    return lambda: lora.train_step(model)


def record(folder, rank):
    """Attach a recorder as `distrepro watch` does, and return its records."""
    from pytest_distrepro._model.channel import EventWriter
    from pytest_distrepro._record import hooks
    from pytest_distrepro._record.recent import RecentRecords
    from pytest_distrepro._record.recorder import Recorder

    recorder = Recorder(EventWriter(folder / f"events{rank}"), RecentRecords(), sys.exit, folder)
    hooks.attach(recorder)
    return recorder.records


def serve_turns(work, recorded, rank, folder, pipe):
    records = record(folder, rank) if recorded else ()
    if IS_VIRTUAL:
        torch.cuda.set_device(rank)
    dist.init_process_group(BACKEND, f"file://{folder}/store{recorded}", rank=rank, world_size=2)
    step = work()
    while pipe.recv():
        before, start, cpu_start = len(records), time.perf_counter(), time.process_time()
        step()
        if IS_VIRTUAL:
            torch.cuda.synchronize()
        cpu_seconds = time.process_time() - cpu_start
        pipe.send(Turn(time.perf_counter() - start, cpu_seconds, len(records) - before))


def turns(work):
    """Return pairs of a recorded turn and a bare one."""
    context, pipes, ranks = multiprocessing.get_context("fork"), {True: [], False: []}, []

    def turn(recorded):
        for pipe in pipes[recorded]:
            pipe.send(True)
        answers = [pipe.recv() for pipe in pipes[recorded]]
        return max(answers)._replace(cpu_seconds=sum(each.cpu_seconds for each in answers))

    with tempfile.TemporaryDirectory() as folder:
        cuda_log.build(Path(folder))
        for recorded in pipes:
            for rank in range(2):
                ours, theirs = context.Pipe()
                arguments = work, recorded, rank, Path(folder), theirs
                ranks.append(context.Process(target=serve_turns, args=arguments))
                ranks[-1].start()
                theirs.close()
                pipes[recorded].append(ours)
        pairs = [(turn(True), turn(False)) for _ in range(WARM_UP + TURNS)][WARM_UP:]
        for process in ranks:
            process.kill()
    return pairs


def median_ratio(pairs):
    return statistics.median(ours.seconds / bare.seconds for ours, bare in pairs)


def cpu_ratio(pairs):
    """Return the ratio of the sums, which also counts what only a few steps pay."""
    return sum(ours.cpu_seconds for ours, _ in pairs) / sum(bare.cpu_seconds for _, bare in pairs)


def measure(work):
    worlds = [turns(work) for _ in range(WORLDS)]
    ratios = sorted(map(median_ratio, worlds))
    every = [pair for pairs in worlds for pair in pairs]
    bare_seconds = statistics.median(bare.seconds for _, bare in every)
    line = (
        f"{PLACE} {work.__name__}: {bare_seconds * 1000:.1f} ms bare,"
        f" {statistics.median(ratios):.3f} x (worlds from {ratios[0]:.2f} to {ratios[-1]:.2f}),"
        f" {statistics.median(map(cpu_ratio, worlds)):.3f} x in CPU time"
    )
    if collectives := every[0][0].collectives:
        added = statistics.median(ours.seconds - bare.seconds for ours, bare in every)
        line += f", {added / collectives * 1e6:.0f} us a collective"
    print(line, flush=True)


def loading_seconds():
    code = """
import time, pytest
start = time.perf_counter()
import pytest_distrepro.plugin
print(time.perf_counter() - start)
"""
    return statistics.median(
        float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(9)
    )


def main(words):
    for work in (allocations, all_reduces, fsdp2_step):
        if set(words) <= {PLACE, work.__name__}:
            measure(work)
    if not IS_VIRTUAL and "gloo" not in words:
        variables = {**os.environ, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        variables |= _virtual.variables(2, variables, print)
        subprocess.run([sys.executable, __file__, *words], env=variables, check=True)
    if not IS_VIRTUAL and not words:
        print(f"loading the plugin: {loading_seconds() * 1000:.0f} ms")


if __name__ == "__main__":
    main(sys.argv[1:])
