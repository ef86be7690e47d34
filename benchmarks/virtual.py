"""What virtual GPUs cost: their first build, a further test beside one on gloo, and 32 ranks."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RANKS, MANY_RANKS, PAIRS = 8, 32, 10

BUILD = """
import os
from pytest_distrepro import _virtual

_virtual.variables(1, os.environ, print)
"""
# The backends take turns, so that a drifting machine affects both alike.
TESTS = f"""
import pytest, torch

def all_reduce(world):
    total = torch.ones(1, device=world.device)
    torch.distributed.all_reduce(total)
    assert total.item() == world.size

TURNS = [pytest.param(n, marks=pytest.mark.dist(backend=backend))
         for n, backend in enumerate(["gloo", "nccl"] * {PAIRS + 1})]

@pytest.mark.dist(ranks={RANKS})
@pytest.mark.parametrize("turn", TURNS)
def test_further(turn, dist_world):
    all_reduce(dist_world)

@pytest.mark.dist(ranks={MANY_RANKS}, backend="nccl")
def test_many(dist_world):
    all_reduce(dist_world)
"""


def python(folder, *arguments):
    """Seconds, with a cache that has nothing from other runs."""
    env = {**os.environ, "XDG_CACHE_HOME": folder}
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return time.perf_counter() - start


def main():
    with tempfile.TemporaryDirectory() as folder:
        print(f"first build: {python(folder, '-c', BUILD):.0f} s (target: under 90 s)")
        Path(folder, "test_it.py").write_text(TESTS)
        python(folder, "-m", "pytest", "--dist-virtual-gpus", "--dist-report=report.json")
        *turns, many = json.loads(Path(folder, "report.json").read_text())["tests"]
    further = turns[2:]  # The first of each backend waits for its templates.
    gloo = statistics.median(test["seconds"] for test in further if not test["virtual"])
    virtual = statistics.median(test["seconds"] for test in further if test["virtual"])
    print(
        f"a further {RANKS}-rank test: {virtual:.3f} s virtual, {gloo:.3f} s on gloo,"
        f" {virtual / gloo:.2f} x (target: at most 2)"
    )
    print(f"{many['ranks']} virtual ranks: {many['outcome']} in {many['seconds']:.1f} s")


if __name__ == "__main__":
    main()
