"""Leases on GPUs hold between processes. The cards are made up, and the locks are real."""

import subprocess
import sys
import threading

import pytest

from pytest_distrepro._launch.devices import choice as devices
from pytest_distrepro._launch.devices import leases

CARDS = ["GPU-aa11", "GPU-aa22", "GPU-bb33", "GPU-cc44"]


@pytest.fixture(autouse=True)
def four_cards(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "torch_build", lambda: {"torch": "2.13.0", "cuda": "13.0"})
    monkeypatch.setattr(devices, "_installed_gpus", lambda: CARDS)
    monkeypatch.setattr(leases, "GPU_LOCKS", tmp_path / "locks")
    for name in ("CUDA_VISIBLE_DEVICES", "NCCL_DEBUG", "NCCL_DEBUG_FILE"):
        monkeypatch.delenv(name, raising=False)


HOLDER = """
import os, pathlib, sys
from pytest_distrepro._launch.devices import leases
os.umask(0o077)
leases.GPU_LOCKS = pathlib.Path(sys.argv[1])
with leases.gpus_for(1, sys.argv[2:]):
    print(flush=True)
    input()
"""


def test_a_world_waits_for_another_process_and_outlives_its_death():
    command = [sys.executable, "-c", HOLDER, leases.GPU_LOCKS, CARDS[0]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        modes = [path.stat().st_mode & 0o7777 for path in leases.GPU_LOCKS.glob("GPU-*")]
        assert (leases.GPU_LOCKS.stat().st_mode & 0o7777, modes) == (0o777, [0o666])
        got = []

        def take_two():
            with leases.gpus_for(2, CARDS[:2]) as held:
                got.extend(held)

        waiter = threading.Thread(target=take_two, daemon=True)
        waiter.start()
        with leases.gpus_for(1, CARDS[1:2]) as held:  # The waiter keeps nothing from others.
            assert held == CARDS[1:2]
        assert not got
        holder.kill()
    waiter.join(60)
    assert got == CARDS[:2]
