"""Run in this order under --dist-reuse. Each test notes its process ids for test_reuse.py."""

import atexit
import os
import random
import threading
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.fsdp import fully_shard

from pytest_distrepro import faults
from pytest_distrepro._rank import joining

on_ranks = pytest.mark.dist(ranks=2, seed=7)
SEEN = {"batches": []}


@pytest.fixture
def world(dist_world, request):
    with Path(f"rank{dist_world.rank}.txt").open("a") as file:
        print(request.node.name, os.getpid(), file=file)
    return dist_world


def total(world, group=None):
    tensor = torch.ones(1, device=world.device)
    dist.all_reduce(tensor, group=group)
    return tensor.item()


@pytest.mark.dist(ranks=2, seed=7, faults=[faults.delay(0.01)])
def test_meddles(world, tmp_path, monkeypatch):
    draws = random.random(), numpy.random.rand(), torch.rand(1).item()
    Path(f"draws{world.rank}").write_text(repr(draws))
    assert total(world) == 2
    dist.distributed_c10d._get_default_store().set("ready", "1")
    monkeypatch.setattr(dist, "barrier", lambda: None)
    monkeypatch.setitem(SEEN, "batches", [1])
    (tmp_path / "file").touch()
    (world.shared_dir / "file").touch()
    os.environ["LEAKED"] = "1"
    os.chdir(tmp_path)
    random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    torch.set_grad_enabled(False)


@on_ranks
def test_sees_nothing_of_it(world, tmp_path, collectives):
    draws = random.random(), numpy.random.rand(), torch.rand(1).item()
    assert Path(f"draws{world.rank}").read_text() == repr(draws)
    assert (len(collectives), os.environ.get("LEAKED")) == (0, None)
    assert not dist.distributed_c10d._get_default_store().check(["ready"])
    assert not [*tmp_path.iterdir(), *world.shared_dir.iterdir()]
    tensor = torch.ones(1, requires_grad=True) * 2
    assert (tensor.dtype, tensor.device.type, tensor.requires_grad) == (torch.float32, "cpu", True)
    assert total(world) == 2
    collectives.assert_same_on_all_ranks()


@on_ranks
@pytest.mark.parametrize("n", range(2))
def test_groups(n, world, collectives):
    assert total(world, dist.new_group([0, 1])) == 2
    assert collectives[0].group == "1"


@on_ranks
@pytest.mark.parametrize("n", range(2))
def test_fsdp(n, world, collectives):
    model = fully_shard(torch.nn.Linear(4, 4, device=world.device), mesh=world.mesh)
    model(torch.ones(1, 4, device=world.device)).sum().backward()
    torch.optim.AdamW(model.parameters()).step()
    assert collectives.pattern == "AR"
    assert model.weight.full_tensor().shape == (4, 4)


@pytest.mark.dist(ranks=2, init=False)
def test_joins_by_itself(world):
    assert not dist.is_initialized()
    dist.init_process_group(world.backend)
    assert total(world) == 2


@on_ranks
def test_destroys_the_group(world):
    assert total(world) == 2
    dist.destroy_process_group()


@on_ranks
@settings(max_examples=3, database=None)
@given(number=st.integers(0, 1000))
def test_given(number, world):
    with Path(f"examples{world.rank}").open("a") as file:
        print(number, random.random(), file=file)


@on_ranks
def test_hangs(world):
    if world.rank == 0:
        total(world)


@on_ranks
def test_raises_on_fresh_ranks(world):
    assert world.rank == 0


@on_ranks
@pytest.mark.xfail(strict=True)
def test_fails_in_the_controller(world):
    assert total(world) == 2


@on_ranks
@pytest.mark.parametrize("left", ["thread", "child", "setting", "global", "patch", "handler"])
def test_leaves(left, world):
    if left == "thread":
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    elif left == "child":
        os.posix_spawnp("sleep", ["sleep", "600"], os.environ)
    elif left == "setting":
        torch.autograd.set_detect_anomaly(True)
    elif left == "global":
        SEEN["batches"].append(1)
    elif left == "patch":
        torch.nn.Linear.forward = lambda self, x: x
    else:
        atexit.register(Path(f"exited{world.rank}").touch)


@on_ranks
def test_breaks_the_handover(world):
    dist.new_group([0, 1])
    if world.rank == 1:
        joining.leave = lambda *_: os._exit(3)


@on_ranks
def test_after_a_broken_handover(world):
    assert total(world) == 2


@pytest.mark.dist(ranks=3)
def test_another_size(world):
    assert total(world) == 3
