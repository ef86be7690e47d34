"""Which GPU each rank gets. No GPU is used: the cards are made up, and the locks are real."""

from contextlib import ExitStack

import pytest
from filelock import FileLock, Timeout

from pytest_distrepro._launch import machine
from pytest_distrepro._launch.devices import choice as devices
from pytest_distrepro._launch.devices import leases
from pytest_distrepro._launch.forkserver.messages import plain_host
from pytest_distrepro._model.spec import WorldSpec

CARDS = ["GPU-aa11", "GPU-aa22", "GPU-bb33", "GPU-cc44"]


@pytest.fixture(autouse=True)
def four_cards(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "torch_build", lambda: {"torch": "2.13.0", "cuda": "13.0"})
    monkeypatch.setattr(devices, "_installed_gpus", lambda: CARDS)
    monkeypatch.setattr(leases, "GPU_LOCKS", tmp_path / "locks")
    for name in ("CUDA_VISIBLE_DEVICES", "NCCL_DEBUG", "NCCL_DEBUG_FILE"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("chosen", "cards"),
    [
        ("3, 1", [3, 1]),
        ("", []),
        ("0,-1,2", [0]),
        ("1,7,2", [1]),
        ("GPU-bb,GPU-aa1", [2, 0]),
        ("GPU-aa", []),
        ("MIG-aa1", []),
    ],
)
def test_visible_devices_are_read_as_cuda_reads_them(monkeypatch, chosen, cards):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
    assert [gpu.uuid for gpu in devices.visible_gpus()] == [CARDS[card] for card in cards]


@pytest.mark.parametrize(
    ("size", "share", "others", "placement"),
    [
        (4, False, [], ("nccl", False)),
        (4, True, [], ("nccl", False)),
        (5, False, [], ("gloo", False)),
        (5, True, [], ("nccl", True)),
        (8, False, [["w", "x", "y", "z"]], ("nccl", False)),
        (8, False, [["w"]], ("gloo", False)),
        (8, False, [CARDS], ("gloo", False)),
        (2, True, [[]], ("gloo", False)),
    ],
)
def test_auto_counts_every_nodes_gpus(monkeypatch, size, share, others, placement):
    monkeypatch.setattr(devices, "other_nodes", others)
    spec = devices.placed(WorldSpec(size, "auto"), share_gpus=share)
    assert (spec.backend, spec.share_gpus) == placement


def is_free(card):
    try:
        with FileLock(leases.GPU_LOCKS / f"{card}.lock", timeout=0):
            return True
    except Timeout:
        return False


@pytest.fixture
def start_world(monkeypatch, tmp_path):
    """A real `Machine`, up to the point where it would fork the ranks."""
    starts = []
    monkeypatch.setattr(machine.LocalRanks, "start", lambda _, start, __: starts.append(start))
    monkeypatch.setattr(machine.TemplateSet, "load", lambda *_: None)
    monkeypatch.setattr(machine.cuda_log, "build", lambda _: None)
    monkeypatch.setattr("pytest_distrepro._launch.forkserver.client.TemplateProcess", NoProcess)

    def start_world(spec, taken=()):
        starts.clear()
        one = machine.Machine(plain_host, tmp_path, print)
        machines.callback(one.close)
        one.prepare(machine.Share(spec, range(spec.size), 0, 1), None)
        one.reserve(taken)
        one.start(b"", ("127.0.0.1", 1), {})
        return one, starts[:]

    with ExitStack() as machines:
        yield start_world


class NoProcess:
    def __init__(self, *_):
        self.dismiss = self.join = lambda: None


def seen(starts, name):
    return [start.variables.get(name) for start in starts]


def test_concurrent_worlds_get_different_gpus_which_local_rank_indexes(start_world, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,0")
    first, starts = start_world(WorldSpec(1, "nccl"))
    assert seen(starts, "CUDA_VISIBLE_DEVICES") == ["3"]
    _, starts = start_world(WorldSpec(2, "nccl"))
    assert seen(starts, "CUDA_VISIBLE_DEVICES") == ["1,0", "1,0"]
    assert seen(starts, "LOCAL_RANK") == ["0", "1"]
    assert [start.gpu for start in starts] == [0, 1]
    assert seen(starts, "NCCL_HOSTID") == [None, None]
    first.abandon()
    assert [is_free(card) for card in CARDS] == [False, False, True, True]


def test_ranks_that_share_a_gpu_pose_as_hosts(start_world):
    env = {"CUDA_VISIBLE_DEVICES": "2,3", "NCCL_NET": "IB"}
    _, starts = start_world(WorldSpec(3, "nccl", env=env, share_gpus=True))
    assert seen(starts, "LOCAL_RANK") == ["0", "1", "0"]
    assert [start.gpu for start in starts] == [0, 1, 0]
    assert len(set(seen(starts, "NCCL_HOSTID"))) == 3
    assert seen(starts, "NCCL_P2P_DISABLE") == ["1"] * 3
    assert seen(starts, "NCCL_NET") == ["IB"] * 3


def test_two_nodes_on_one_machine_do_not_wait_for_each_other(start_world):
    spec = WorldSpec(4, "nccl", share_gpus=True)
    start_world(spec)
    _, starts = start_world(spec, taken=CARDS)
    assert seen(starts, "CUDA_VISIBLE_DEVICES") == ["0,1,2,3"] * 4


@pytest.mark.parametrize(
    ("variables", "ours"),
    [
        ({}, True),
        ({"NCCL_DEBUG": "WARN"}, True),
        ({"NCCL_DEBUG": "info"}, False),
        ({"NCCL_DEBUG_FILE": "nccl.%p"}, False),
    ],
)
def test_nccl_logs_to_a_file_unless_told_otherwise(start_world, monkeypatch, variables, ours):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    _, starts = start_world(WorldSpec(2, "nccl"))
    files = [str(start.folder / f"{start.rank}.nccl") if ours else None for start in starts]
    assert seen(starts, "NCCL_DEBUG_FILE") == files
