"""torch's parallelisms use side streams and reuse memory, and must raise no alarm of a race."""

import io
from contextlib import redirect_stderr
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from pytest_distrepro._virtual import races

RANKS, WIDTH = 4, 16


def blocks():
    return nn.Sequential(
        *(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
            for _ in range(RANKS)
        )
    ).cuda()


def batch():
    return torch.randn(8, WIDTH).pin_memory().cuda(non_blocking=True)


def train(model, clip=None):
    """With no sync, which would order all that follows it."""
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        for _ in range(2):
            model(batch()).float().square().mean().backward()
        if clip:
            clip(1.0)
        optimizer.step()
        optimizer.zero_grad()


def mesh(*shape):
    return dist.device_mesh.init_device_mesh("cuda", shape, mesh_dim_names=("a", "b")[: len(shape)])


def ddp():
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    for options in ({}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}):
        normed = nn.Sequential(blocks(), nn.SyncBatchNorm(WIDTH).cuda())
        train(nn.parallel.DistributedDataParallel(normed, bucket_cap_mb=0.001, **options))
    model = nn.parallel.DistributedDataParallel(blocks(), [dist.get_rank()], static_graph=True)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(model)


def fsdp1():
    from torch.distributed import fsdp

    halves = fsdp.MixedPrecision(torch.bfloat16, torch.float32)
    for options in (
        {},
        {"mixed_precision": halves, "use_orig_params": True, "forward_prefetch": True},
        {"cpu_offload": fsdp.CPUOffload(True), "limit_all_gathers": False},
        {"sharding_strategy": fsdp.ShardingStrategy.HYBRID_SHARD, "device_mesh": mesh(2, 2)},
    ):
        policy = fsdp.wrap.ModuleWrapPolicy([nn.Sequential])
        model = fsdp.FullyShardedDataParallel(blocks(), auto_wrap_policy=policy, **options)
        train(model, model.clip_grad_norm_)
        model.state_dict()


def fsdp2():
    from torch.distributed import fsdp

    halves = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for options in (
        {},
        {"mp_policy": halves, "mesh": mesh(2, 2)},
        {"mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16), "mesh": mesh(2, 2)},
        {"offload_policy": fsdp.CPUOffloadPolicy()},
        {"reshard_after_forward": 2},
    ):
        model = blocks()
        for module in (*model, model):
            fsdp.fully_shard(module, **options)
        train(model)


def dtensor():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    model, grid = blocks(), mesh(2, 2)
    for block in model:
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        fully_shard(parallel.parallelize_module(block, grid["b"], plan), mesh=grid["a"])
    fully_shard(model, mesh=grid["a"])
    train(model, lambda most: nn.utils.clip_grad_norm_(model.parameters(), most))


def pipelining():
    from torch.distributed import pipelining as pp

    rank, device = dist.get_rank(), torch.device("cuda", dist.get_rank())
    for kind, chunks in (
        (pp.ScheduleGPipe, 1),
        (pp.Schedule1F1B, 1),
        (pp.ScheduleInterleaved1F1B, 2),
    ):
        stages = [
            pp.PipelineStage(blocks()[0], rank + chunk * RANKS, chunks * RANKS, device)
            for chunk in range(chunks)
        ]
        schedule = kind(stages if chunks > 1 else stages[0], 4, nn.functional.mse_loss)
        for _ in range(3):
            schedule.step(*([batch()] if rank == 0 else []), target=batch())


@pytest.mark.parametrize("parallelism", [ddp, fsdp1, fsdp2, dtensor, pipelining])
def test_no_alarm(on_ranks, parallelism):
    @on_ranks(RANKS)
    def _(rank, store):
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", store=store, rank=rank, world_size=RANKS)
        found = []
        races.watch(SimpleNamespace(send=found.append))
        parallelism()
        assert not found, found[0]

        with torch.cuda.stream(torch.cuda.Stream()):  # It was still watching.
            unordered = torch.ones(1, device="cuda")
        unordered.item()
        assert found


WRAP = """
with torch.cuda.stream(torch.cuda.Stream()):
    model = torch.nn.parallel.DistributedDataParallel(model)
"""


@pytest.mark.parametrize("file", ["train.py", "site-packages/fit.py"])
def test_ddp_made_on_a_side_stream_is_a_finding_only_where_the_user_can_mend_it(on_ranks, file):
    @on_ranks(2)
    def _(rank, store):
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", store=store, rank=rank, world_size=2)
        names, found = {"torch": torch, "model": blocks()}, []
        races.watch(SimpleNamespace(send=found.append))
        exec(compile(WRAP, file, "exec"), names)
        with redirect_stderr(io.StringIO()) as printed:
            train(names["model"])
        is_users = file == "train.py"
        assert len(found) == is_users
        assert printed.getvalue().count("an installed library made DDP") == (not is_users)

        with torch.cuda.stream(torch.cuda.Stream()):
            unordered = torch.ones(8, device="cuda")
        unordered.sum()
        assert len(found) == 1  # A library's race hides none of the user's.


def test_our_own_digests_race_with_nothing(on_a_card):
    @on_a_card
    def _():
        from pytest_distrepro._record.replicas.digests import Digests

        found = []
        races.watch(SimpleNamespace(send=found.append))
        with torch.cuda.stream(torch.cuda.Stream()):
            unordered = torch.ones(8, device="cuda")
        Digests([unordered])
        assert not found, found[0]
        unordered.sum()
        assert found
