"""Marked tests that need no option to get weightless virtual GPUs."""

from importlib import import_module
from importlib.metadata import distributions, version

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.dist(weightless=True)


def gibibytes(count):
    return torch.ones(count, 1 << 28, device="cuda")


def test_peaks(dist_world):
    gibibytes(2 + dist_world.rank)
    dist.all_reduce(gibibytes(1))
    torch.cuda.reset_peak_memory_stats()
    dist_world.assert_replicated(torch.full((1,), dist_world.rank, device="cuda"))


def test_full_card(dist_world):
    gibibytes(3 + 2 * dist_world.rank)


def test_mismatch(dist_world):
    dist.all_reduce(gibibytes(1 + dist_world.rank))


@pytest.mark.dist(backend="gloo")
def test_on_gloo():
    pass


def test_flash_attention_counts_as_installed():
    assert version("flash-attn") == import_module("flash_attn").__version__
    assert "flash_attn\n" in [each.read_text("top_level.txt") for each in distributions()]
