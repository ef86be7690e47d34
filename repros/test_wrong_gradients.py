"""Two bugs in which every rank agrees, the loss falls, and the gradients are wrong.

Shows: a loss that each rank averages over its own tokens, so that a token on a rank with short
answers counts for more. And clipping under FSDP by the norm of a rank's own shard. Nothing hangs
and no replicas part, so only a comparison with one rank finds them.

Does not show: transformers itself, whose `average_tokens_across_devices` is the first fix.
"""

import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from pytest_distrepro import ParityError

pytestmark = pytest.mark.dist(ranks=2, parity=True, strict=True)
trains_another_model = pytest.mark.xfail(raises=ParityError, strict=True)
IGNORED = -100


@pytest.fixture(autouse=True)
def on_one_node():
    if os.environ["GROUP_WORLD_SIZE"] != "1":
        pytest.skip("parity is checked only on one node")


def language_model(world):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(16, 8), nn.Tanh(), nn.Linear(8, 16)).to(world.device)


def batches(world):
    """Yield this rank's share of a global batch. Only the answer after a prompt has labels."""
    for _ in range(2):
        tokens, prompts = torch.randint(16, (8, 13)), torch.randint(1, 12, (8, 1))
        labels = tokens[:, 1:].masked_fill(torch.arange(12) < prompts, IGNORED)
        mine = slice(world.rank, None, world.size)
        yield tokens[mine, :-1].to(world.device), labels[mine].to(world.device)


def mean_of_own_tokens(logits, labels):
    return F.cross_entropy(logits.transpose(1, 2), labels)


def mean_of_all_tokens(logits, labels):
    count = (labels != IGNORED).sum()
    dist.all_reduce(count)
    total = F.cross_entropy(logits.transpose(1, 2), labels, reduction="sum")
    return total * dist.get_world_size() / count  # The wrapper divides by the number of ranks.


def train(model, world, loss_of, clip=None):
    optimizer = torch.optim.AdamW(model.parameters())
    for tokens, labels in batches(world):
        optimizer.zero_grad()
        loss_of(model(tokens), labels).backward()
        if clip:
            clip(list(model.parameters()), 0.1)
        optimizer.step()


@trains_another_model
def test_mean_of_means_bug(dist_world):
    train(DistributedDataParallel(language_model(dist_world)), dist_world, mean_of_own_tokens)


def test_mean_of_means_fix(dist_world):
    train(DistributedDataParallel(language_model(dist_world)), dist_world, mean_of_all_tokens)


def clip_own_shards(parameters, most):
    shards = [parameter.grad.to_local() for parameter in parameters]
    norm = torch.cat([shard.flatten() for shard in shards]).norm()
    for shard in shards:
        shard.mul_((most / norm).clamp(max=1))


@trains_another_model
def test_clipping_by_a_shard_bug(dist_world):
    model = fully_shard(language_model(dist_world), mesh=dist_world.mesh)
    train(model, dist_world, mean_of_all_tokens, clip_own_shards)


def test_clipping_by_a_shard_fix(dist_world):
    model = fully_shard(language_model(dist_world), mesh=dist_world.mesh)
    train(model, dist_world, mean_of_all_tokens, nn.utils.clip_grad_norm_)
