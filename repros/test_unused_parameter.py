"""DDP waiting for a gradient that one rank never computes.

Shows: rank 0 skipping a layer, so that its bucket never fills and the others wait, with the
parameters named. The fix is `find_unused_parameters=True`, or to use them.

Does not show: what `find_unused_parameters` costs, which is a walk of the graph in every step.
"""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pytest_distrepro import DeadlockError

pytestmark = pytest.mark.dist(min_ranks=2)


class TextAndImage(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.image = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, has_image):
        return self.text(x) + self.image(x) if has_image else self.text(x)


def train(world, **options):
    model = DistributedDataParallel(TextAndImage().to(world.device), **options)
    for _ in range(11):
        model(torch.ones(4, device=world.device), has_image=world.rank != 0).sum().backward()
    return model.module


@pytest.mark.xfail(
    raises=pytest.RaisesExc(DeadlockError, check=lambda e: e.kind == "unused_parameter"),
    strict=True,
)
def test_bug(dist_world):
    train(dist_world)


def test_fix(dist_world):
    assert train(dist_world, find_unused_parameters=True).image.weight.grad.any()
