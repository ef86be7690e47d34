"""20 trivial 8-rank tests, beside the other ways to run them. `--quick` leaves out the slow two."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _peers import bare_world, trivial

RANKS, TESTS, SLOW_TESTS = 8, 20, 2
PLAIN_PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
HEAVY_IMPORT = "from transformers import LlamaForCausalLM"

OURS = f"""
import pytest, torch

@pytest.mark.dist(ranks={RANKS}, backend="gloo")
@pytest.mark.parametrize("n", range({TESTS}))
def test_it(n):
    torch.distributed.all_reduce(torch.ones(1))
"""
TORCHRUN = f"""
import pytest, torch

@pytest.fixture(scope="session", autouse=True)
def group():
    torch.distributed.init_process_group("gloo")
    yield
    torch.distributed.destroy_process_group()

@pytest.mark.parametrize("n", range({TESTS}))
def test_it(n):
    torch.distributed.all_reduce(torch.ones(1))
"""
FORKSERVER = f"""
import multiprocessing, pytest
from _peers import bare_world, trivial
multiprocessing.set_forkserver_preload(["_peers"])

@pytest.mark.parametrize("n", range({TESTS}))
def test_it(n):
    bare_world(trivial, {RANKS}, "forkserver")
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


def timed(source, *arguments):
    """Seconds in all and, for ours, the median of the tests after the first."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text(source)
        env = {**os.environ, "PYTHONPATH": str(Path(__file__).parent.resolve())}
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True
        )
        total = time.perf_counter() - start
        assert done.returncode == 0, done.stdout + done.stderr
        report = Path(folder, "report.json")
        tests = json.loads(report.read_text())["tests"][1:] if report.exists() else []
    return total, tests and statistics.median(test["seconds"] for test in tests)


def fork_floor():
    seconds = []
    for _ in range(TESTS):
        start = time.perf_counter()
        bare_world(trivial, RANKS)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def main():
    floor = fork_floor()
    print(f"bare fork, init and all-reduce: {floor:.3f} s a world")
    ours, further = timed(OURS, *PLAIN_PYTEST, "--dist-report=report.json")
    print(
        f"ours: {ours:.1f} s in all; {further:.3f} s a further test, {further / floor:.2f} x floor"
    )
    heavy, further = timed(HEAVY_IMPORT + OURS, *PLAIN_PYTEST, "--dist-report=report.json")
    print(
        f"with transformers: {heavy:.1f} s; {further:.3f} s a test, {further / floor:.2f} x floor"
    )

    without_us = [*PLAIN_PYTEST, "-p", "no:distrepro"]
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", *without_us]
    total = timed(HEAVY_IMPORT + TORCHRUN, *torchrun)[0]
    print(f"torchrun with transformers: {total:.1f} s; ours takes {heavy / total:.2f} x that")
    peers = {
        "torchrun -m pytest": (TORCHRUN, torchrun, TESTS),
        "preloaded forkserver": (FORKSERVER, without_us, TESTS),
        "mp.spawn": (SPAWN, without_us, SLOW_TESTS),
        "MultiProcessTestCase": (TEST_CASE, without_us, SLOW_TESTS),
    }
    for name, (source, arguments, tests) in peers.items():
        if tests == TESTS or "--quick" not in sys.argv:
            total = timed(source, *arguments)[0] * TESTS / tests
            scaled = "" if tests == TESTS else f" (scaled from {tests} tests)"
            print(f"{name}: {total:.1f} s in all{scaled}; ours takes {ours / total:.2f} x that")


if __name__ == "__main__":
    main()
