"""Random DDP programs with local steps, exchanges and reloads. Each saves its final weights."""

import copy
import os
import random
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

SEEDS = range(int(os.environ.get("TRAINING_PROGRAMS", "24")))


class Program:
    """Its public methods are the actions that a program is made of."""

    def __init__(self):
        self.ddp = DDP(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)))
        self.module = self.ddp.module
        self.optimizer = torch.optim.SGD(self.ddp.parameters(), lr=0.05)
        self.checkpoint = copy.deepcopy(self.module.state_dict())

    def _backward(self, model):
        model.zero_grad()
        (model(torch.randn(8, 4)) - 1).square().mean().backward()

    def step(self):
        self._backward(self.ddp)
        self.optimizer.step()

    def many_steps(self):
        for _ in range(35):
            self.step()

    def local_step(self):
        with self.ddp.no_sync():
            self.step()

    def step_past_the_wrapper(self):
        self._backward(self.module)
        self.optimizer.step()

    def step_on_rank_0(self):
        self._backward(self.ddp)
        if dist.get_rank() == 0:
            self.optimizer.step()

    def local_update_by_hand(self):
        self._backward(self.module)
        for parameter in self.module.parameters():
            parameter.data -= 0.05 * parameter.grad

    def log_metrics(self):
        dist.all_reduce(torch.randn(100))

    def reload(self):
        self.module.load_state_dict(self.checkpoint)

    def reload_on_rank_0(self):
        if dist.get_rank() == 0:
            self.reload()

    def broadcast(self):
        for parameter in self.module.parameters():
            dist.broadcast(parameter.data, 0)

    def broadcast_one_layer(self):
        for parameter in self.module[0].parameters():
            dist.broadcast(parameter.data, 0)

    def average(self):
        for parameter in self.module.parameters():
            dist.all_reduce(parameter.data.div_(2))


ACTIONS = [name for name in vars(Program) if not name.startswith("_")]


@pytest.mark.dist(ranks=2)
@pytest.mark.parametrize("seed", SEEDS)
def test_program(seed, dist_world):
    torch.set_default_device(dist_world.device)
    chance = random.Random(seed)
    actions = ["step", *chance.choices([*ACTIONS, "step", "step"], k=chance.randint(1, 8))]
    program = Program()
    for action in actions:
        getattr(program, action)()
    weights = nn.utils.parameters_to_vector(program.module.parameters()).tolist()
    Path(f"{seed}.actions").write_text(" ".join(actions))
    Path(f"{seed}.rank{dist_world.rank}").write_text(repr(weights))
