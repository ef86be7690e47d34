"""One trivial 8-rank test beside `import torch`, and 20 beside the other ways to run them.

`--quick` has only what the first two ratios need. `--all` adds a module that imports transformers,
and the two peers that take minutes.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

RANKS, TESTS, SLOW_TESTS, ROUNDS = 8, 20, 2, 3
HEAVY_IMPORT = "from transformers import LlamaForCausalLM"

PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
WITHOUT_US = [*PYTEST, "-p", "no:distrepro"]
UNDER_TORCHRUN = [
    *("-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--standalone"),
    *("--local-addr=127.0.0.1", *WITHOUT_US),
]

# Every runner has the same body, in which rank 0 notes the time.
BODY = """
import time, torch

def body():
    torch.distributed.all_reduce(torch.ones(1))
    if torch.distributed.get_rank() == 0:
        with open("times", "a") as file:
            print(time.monotonic(), file=file)
"""
OURS = f"""
import pytest
from body import body

@pytest.mark.dist(ranks={RANKS}, backend="gloo")
@pytest.mark.parametrize("n", range({TESTS}))
def test_it(n):
    body()
"""
TORCHRUN = f"""
import pytest, torch
from body import body

@pytest.fixture(scope="session", autouse=True)
def group():
    torch.distributed.init_process_group("gloo")
    yield
    torch.distributed.destroy_process_group()

@pytest.mark.parametrize("n", range({TESTS}))
def test_it(n):
    body()
"""
FORKSERVER = f"""
import multiprocessing, pytest
from _peers import bare_world
from body import body
multiprocessing.set_forkserver_preload(["_peers", "body"])

@pytest.mark.parametrize("n", range({TESTS}))
def test_it(n):
    bare_world(body, {RANKS}, "forkserver")
"""
SPAWN = f"""
import pytest, torch
from _peers import join_and_run, trivial

@pytest.mark.parametrize("n", range({SLOW_TESTS}))
def test_it(n, tmp_path):
    torch.multiprocessing.spawn(join_and_run, ({RANKS}, tmp_path / "store", trivial), {RANKS})
"""
TEST_CASE = f"""
from torch.testing._internal.common_distributed import MultiProcessTestCase
from _peers import join_and_run, trivial

class TestIt(MultiProcessTestCase):
    world_size = {RANKS}

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test_1(self):
        join_and_run(self.rank, self.world_size, self.file_name, trivial)

    def test_2(self):
        join_and_run(self.rank, self.world_size, self.file_name, trivial)
"""


RUNNERS = {
    "import torch": ("", ["-c", "import torch"]),
    "one test": (OURS.replace(f"range({TESTS})", "range(1)"), PYTEST),
    "default": (OURS, PYTEST),
    "--dist-reuse": (OURS, [*PYTEST, "--dist-reuse"]),
    "bare forkserver": (FORKSERVER, WITHOUT_US),
    "torchrun -m pytest": (TORCHRUN, UNDER_TORCHRUN),
}
QUICK = ["import torch", "one test", "default", "bare forkserver"]


class Timing(NamedTuple):
    total: float  # Seconds, start-up included.
    further: float  # The median from one test's body to the next's.


def timed(source, arguments):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text(source)
        Path(folder, "body.py").write_text(BODY)
        (times := Path(folder, "times")).touch()
        path = os.pathsep.join([str(Path(__file__).parent.resolve()), folder])
        env = {**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True
        )
        total = time.perf_counter() - start
        assert done.returncode == 0, done.stdout + done.stderr
        gaps = [b - a for a, b in pairwise(map(float, times.read_text().split()))]
    return Timing(total, statistics.median(gaps or [0]))


def in_turns(names):
    """Each runner's medians. They take turns, so that a drifting machine affects all alike."""
    rounds = [{name: timed(*RUNNERS[name]) for name in names} for _ in range(ROUNDS)]
    return {
        name: Timing(*map(statistics.median, zip(*(each[name] for each in rounds), strict=True)))
        for name in names
    }


def slow_peers(ours):
    for name in ("default", "--dist-reuse", "torchrun -m pytest"):
        source, arguments = RUNNERS[name]
        show(f"{name}, with transformers", timed(HEAVY_IMPORT + source, arguments))
    for name, source in {"mp.spawn": SPAWN, "MultiProcessTestCase": TEST_CASE}.items():
        total = timed(source, WITHOUT_US).total * TESTS / SLOW_TESTS
        print(f"{name}, scaled from {SLOW_TESTS} tests: {total:.0f} s, {total / ours:.0f} x ours")


def show(name, timing):
    further = f", {timing.further * 1000:.1f} ms a further test" if timing.further else ""
    print(f"{name}: {timing.total:.1f} s in all{further}")


def main():
    is_quick = "--quick" in sys.argv
    timings = in_turns(QUICK if is_quick else RUNNERS)
    for name, timing in timings.items():
        show(name, timing)
    import_torch, one, default, forkserver = map(timings.get, QUICK)
    print(f"one test to import torch: {one.total / import_torch.total:.2f}")
    print(f"default to forkserver: {default.total / forkserver.total:.2f}")
    if is_quick:
        return
    reuse, torchrun = timings["--dist-reuse"], timings["torchrun -m pytest"]
    print(f"reuse to forkserver: {reuse.total / forkserver.total:.2f}")
    print(f"a further test, reuse to torchrun: {reuse.further / torchrun.further:.2f}")
    if "--all" in sys.argv:
        slow_peers(default.total)


if __name__ == "__main__":
    main()
