"""What recording costs: per collective, per FSDP2 step, over a million calls, and when unused."""

import random
import resource
import statistics
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from _peers import bare_world

from pytest_distrepro import lora
from pytest_distrepro._launch.forkserver.messages import Job
from pytest_distrepro._launch.launcher import Launcher
from pytest_distrepro._launch.results import results_of
from pytest_distrepro._model.spec import WorldSpec
from pytest_distrepro._rank.bodies import Call
from pytest_distrepro._record import hooks

ROUNDS = 31  # Timings of one world swing by a tenth, which is more than what is measured.
STEP_PAIRS = 1000


def seconds_each(act, count):
    for _ in range(count // 5):
        act()
    start = time.perf_counter()
    for _ in range(count):
        act()
    return (time.perf_counter() - start) / count


def all_reduce():
    tensor = torch.zeros(16)
    return seconds_each(lambda: dist.all_reduce(tensor), 1000)


def fsdp2_step():
    model = lora.build(lora.LoraCase(depth=4))
    return seconds_each(lambda: lora.train_step(model), 20)


def fsdp2_step_switched():
    """The recorder on and off within one world: less noise, but its idle hooks stay in place."""
    model, recorder = lora.build(lora.LoraCase(depth=4)), hooks._recorder
    seconds = {recorder: [], None: []}
    order = random.Random(0)
    for _ in range(STEP_PAIRS):  # Neighbours are compared, because the machine's speed drifts.
        for attached in order.sample(list(seconds), 2):
            hooks.attach(attached)
            seconds[attached].append(seconds_each(lambda: lora.train_step(model), 1))
    hooks.attach(recorder)
    pairs = list(zip(*seconds.values(), strict=True))
    added = statistics.median(on - off for on, off in pairs) * STEP_PAIRS / len(recorder.records)
    return statistics.median(on / off for on, off in pairs), added


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def many(count):
    tensor, start = torch.zeros(1), time.perf_counter()
    for _ in range(count):
        dist.all_reduce(tensor)
    return time.perf_counter() - start, peak_megabytes()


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
    import torch._dynamo  # noqa: F401  As a template has it, so that both sides fork the same.

    with Launcher() as launcher:

        def recorded(function, *args, size=2):
            outcome = launcher.run(WorldSpec(size), Job(Call.of(function, *args)))
            assert not outcome.findings, outcome.report
            return results_of(outcome).values[0]

        for function in (all_reduce, fsdp2_step):
            pairs = [(recorded(function), bare_world(function, 2)) for _ in range(ROUNDS)]
            ours, bare = (statistics.median(side) for side in zip(*pairs, strict=True))
            times = f"{ours * 1e6:.0f} us against {bare * 1e6:.0f}"
            low, ratio, high = statistics.quantiles(ours / bare for ours, bare in pairs)
            print(f"{function.__name__}: {times}, {ratio:.3f} x (quartiles {low:.2f}-{high:.2f})")
        ratio, added = recorded(fsdp2_step_switched)
        print(f"fsdp2_step in one world: {ratio:.3f} x, {added * 1e6:.0f} us a collective")
        for count in () if "--quick" in sys.argv else (100_000, 1_000_000):
            seconds, megabytes = recorded(many, count, size=1)
            print(
                f"{count} collectives: {seconds / count * 1e6:.0f} us each;"
                f" peak {megabytes:.0f} MB in a rank, {peak_megabytes():.0f} MB in the supervisor"
            )
    print(f"loading the plugin: {loading_seconds() * 1000:.0f} ms")


if __name__ == "__main__":
    main()
