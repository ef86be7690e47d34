"""Failures to draw on the page."""

import pytest
import torch
import torch.distributed as dist

from pytest_distrepro import lora

MARKUP = "<img src=x onerror=alert(1)></pre><script>alert(2)</script>"


@pytest.mark.dist(ranks=2)
def test_healthy():
    lora.train_step(lora.build(lora.LoraCase(r=4)))


@pytest.mark.dist(ranks=2)
@pytest.mark.parametrize("text", [MARKUP])
def test_markup(dist_world, text):
    print(text)
    for _ in range(3):
        dist.all_reduce(torch.ones(2))
    dist.all_reduce(torch.ones(2), op=dist.ReduceOp.MAX if dist_world.rank else dist.ReduceOp.SUM)


@pytest.mark.dist(ranks=3)
def test_ring(dist_world):
    dist.send(torch.ones(2), (dist_world.rank + 1) % 3)


def test_fails_after_its_world(dist_run):
    assert dist_run(dist.get_rank).values == [1, 0]
