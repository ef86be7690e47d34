"""FSDP2 units that run in different orders on different ranks.

Shows: all-gathers of equal size pairing shards of different layers, which neither backend notices.
The fix is one order everywhere.

Does not show: a hang. With units of equal size, the result is wrong weights.
"""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from pytest_distrepro import MismatchError

pytestmark = pytest.mark.dist(min_ranks=2)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.image = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, order):
        return sum(getattr(self, name)(x).sum() for name in order)


def train(world, order):
    model = Towers()
    for unit in (model.text, model.image, model):
        fully_shard(unit, mesh=world.mesh)
    for _ in range(11):
        model(torch.ones(2, 8, device=world.device), order).backward()


def order_of_arrival(world):
    return ["text", "image"] if world.rank == 0 else ["image", "text"]


@pytest.mark.xfail(
    raises=pytest.RaisesExc(MismatchError, check=lambda e: e.kind == "forward_order_violation"),
    strict=True,
)
def test_bug(dist_world):
    train(dist_world, order_of_arrival(dist_world))


def test_fix(dist_world, collectives):
    train(dist_world, sorted(order_of_arrival(dist_world)))
    collectives.assert_same_on_all_ranks()
    collectives.assert_units_balanced()
