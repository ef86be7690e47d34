"""Three ways to change what is trained after the model has been wrapped.

Shows: an adapter added after `fully_shard`, and layers unfrozen after DDP, whose gradients nothing
reduces, so that each rank trains its own while every collective matches. And an adapter switched
after DDP, which then waits for the old one's gradients. The fix for each is to wrap last, or again.

Does not show: PEFT itself. `add_adapter` and `set_adapter` change a model as `LoraLinear` does.
"""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from pytest_distrepro import DeadlockError, DivergenceError

pytestmark = pytest.mark.dist(min_ranks=2, strict=True)
drifts_apart = pytest.mark.xfail(raises=DivergenceError, strict=True)


class LoraLinear(nn.Module):
    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.device = device
        self.base = nn.Linear(8, 8, device=device).requires_grad_(False)
        self.adapters, self.active = nn.ModuleDict(), None

    def add_adapter(self, name):
        down, up = nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)
        self.adapters[name] = nn.Sequential(down, up).to(self.device)
        self.set_adapter(name)

    def set_adapter(self, name):
        self.active = name
        for each, adapter in self.adapters.items():
            adapter.requires_grad_(each == name)

    def forward(self, x):
        return self.base(x) + self.adapters[self.active](x)


def train(model, world):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=0.01)
    for step in range(3):
        optimizer.zero_grad()
        batch = torch.arange(8.0, device=world.device).add(world.rank + step).cos()
        model(batch).square().mean().backward()
        optimizer.step()


@drifts_apart
def test_added_after_fully_shard_bug(dist_world):
    model = fully_shard(LoraLinear(dist_world.device), mesh=dist_world.mesh)
    model.add_adapter("task")
    train(model, dist_world)


def test_added_after_fully_shard_fix(dist_world, collectives):
    model = LoraLinear(dist_world.device)
    model.add_adapter("task")
    train(fully_shard(model, mesh=dist_world.mesh), dist_world)
    assert collectives.counts["reduce_scatter"] == 3


def trained_on_first_task(world, **options):
    """The head is shared by both tasks."""
    lora = LoraLinear(world.device)
    lora.add_adapter("second")
    lora.add_adapter("first")
    head = nn.Linear(8, 1, device=world.device)
    model = DistributedDataParallel(nn.Sequential(lora, head), **options)
    train(model, world)
    return model, lora


@pytest.mark.xfail(
    raises=pytest.RaisesExc(DeadlockError, match="Wrap the model again"), strict=True
)
def test_switched_after_ddp_bug(dist_world):
    model, lora = trained_on_first_task(dist_world)
    lora.set_adapter("second")
    train(model, dist_world)


@drifts_apart
def test_switched_after_ddp_is_only_hidden_by_finding_unused_parameters(dist_world):
    model, lora = trained_on_first_task(dist_world, find_unused_parameters=True)
    lora.set_adapter("second")
    train(model, dist_world)


def test_switched_after_ddp_fix(dist_world):
    model, lora = trained_on_first_task(dist_world)
    lora.set_adapter("second")
    model = DistributedDataParallel(model.module)
    train(model, dist_world)
    dist_world.assert_replicated(model)


@drifts_apart
def test_unfrozen_after_ddp_bug(dist_world):
    model, lora = trained_on_first_task(dist_world)
    lora.base.requires_grad_(True)
    train(model, dist_world)


def test_unfrozen_after_ddp_fix(dist_world):
    model, lora = trained_on_first_task(dist_world)
    lora.base.requires_grad_(True)
    model = DistributedDataParallel(model.module)
    train(model, dist_world)
    dist_world.assert_replicated(model)
