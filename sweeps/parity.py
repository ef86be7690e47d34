"""Checks parity on seeded right programs, and on each again with a planted scaling fault.

The programs vary in dtype, size, layers, optimizer, wrapper and number of ranks. The fault scales
the gradients on N ranks: by 2% in float32 and float64, and by a factor of 2 in 16 bits.
"""

import random
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from _seeds import sweep
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import parallel as tp
from torch.nn.parallel import DistributedDataParallel

from pytest_distrepro._launch.forkserver.messages import Job
from pytest_distrepro._model.spec import WorldSpec
from pytest_distrepro._rank.bodies import Call
from pytest_distrepro._trials.parity.experiment import compare_with_one_rank
from pytest_distrepro._trials.runner import quietly

PRECISIONS = ("float32", "float32", "float64", "bfloat16", "autocast bfloat16", "autocast float16")
WRAPPERS = ("by hand", "DDP", "compressed DDP", "ZeRO", "FSDP1", "FSDP2", "HSDP", "tensor parallel")
OPTIMIZERS = {
    "SGD": {"lr": 0.05, "momentum": 0.9},
    "AdamW": {"lr": 0.01},
    "Adam": {"lr": 0.001, "amsgrad": True},
    "RMSprop": {"lr": 0.002},
    "Adagrad": {"lr": 0.02},
}


class Program(NamedTuple):
    seed: int
    ranks: int
    precision: str
    wrapper: str
    optimizer: str
    activation: str
    width: int
    depth: int
    batch: int
    has_attention: bool
    clips: bool
    fault: float = 1

    @property
    def is_coarse(self):
        return "16" in self.precision or self.wrapper == "compressed DDP"


def drawn(seed):
    draw = random.Random(seed)
    wrapper = draw.choice(WRAPPERS)
    return Program(
        seed=seed,
        ranks=4 if wrapper == "HSDP" else draw.choice([2, 2, 2, 3]),
        precision=draw.choice(PRECISIONS),
        wrapper=wrapper,
        optimizer=draw.choice(list(OPTIMIZERS)),
        activation=draw.choice(["ReLU", "GELU", "Tanh", "SiLU"]),
        width=draw.choice([6, 12, 48, 96]),
        depth=draw.randint(1, 4),
        batch=draw.choice([12, 24, 96]),
        has_attention=wrapper != "tensor parallel" and draw.random() < 0.4,
        clips=draw.random() < 0.3,
    )


class Block(nn.Module):
    def __init__(self, program):
        super().__init__()
        width = program.width
        self.norm, self.activation = nn.LayerNorm(width), getattr(nn, program.activation)()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.attention = None
        if program.has_attention:
            self.attention = nn.MultiheadAttention(width, 2, dropout=0.1, batch_first=True)

    def forward(self, x):
        if self.attention:
            x = x + self.attention(x, x, x, need_weights=False)[0]
        return x + self.down(self.activation(self.up(self.norm(x))))


def wrapped(model, program):
    size, blocks = dist.get_world_size(), model[1:-1]
    if program.wrapper in ("DDP", "compressed DDP", "ZeRO"):
        model = DistributedDataParallel(model)
        if program.wrapper == "compressed DDP" and size > 1:
            model.register_comm_hook(None, fp16_compress_hook)
    elif program.wrapper == "FSDP1":
        model = fsdp.FullyShardedDataParallel(
            model,
            device_id=torch.device("cpu"),
            auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([Block]),
            use_orig_params=program.seed % 2 == 0,
        )
    elif program.wrapper in ("FSDP2", "HSDP"):
        mesh = init_device_mesh("cpu", (size,))
        if program.wrapper == "HSDP" and size > 1:
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        for unit in (*blocks, model):
            fsdp.fully_shard(unit, mesh=mesh)
    elif program.wrapper == "tensor parallel" and size > 1:
        mesh = init_device_mesh("cpu", (size,))
        for block in blocks:
            plan = {"up": tp.ColwiseParallel(), "down": tp.RowwiseParallel()}
            tp.parallelize_module(block, mesh, plan)
    return model


def finish_gradients(model, program):
    parameters, size = list(model.parameters()), dist.get_world_size()
    if program.wrapper == "by hand":
        for parameter in parameters:
            dist.all_reduce(parameter.grad.div_(size))
    if program.clips and program.wrapper == "FSDP1":
        model.clip_grad_norm_(0.5)
    elif program.clips and program.wrapper != "tensor parallel":
        nn.utils.clip_grad_norm_(parameters, 0.5)
    for parameter in parameters:
        if size > 1 and program.fault != 1 and parameter.grad is not None:
            parameter.grad.mul_(program.fault)


def train(program):
    torch.manual_seed(program.seed)
    blocks = [Block(program) for _ in range(program.depth)]
    model = nn.Sequential(nn.Embedding(20, program.width), *blocks, nn.Linear(program.width, 20))
    autocasts, dtype = (
        "autocast" in program.precision,
        getattr(torch, program.precision.split()[-1]),
    )
    model = wrapped(model if autocasts else model.to(dtype), program)
    kind, settings = getattr(torch.optim, program.optimizer), OPTIMIZERS[program.optimizer]
    if program.wrapper == "ZeRO":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), kind, **settings)
    else:
        optimizer = kind(model.parameters(), foreach=False, **settings)
    data = torch.Generator().manual_seed(program.seed)
    for _ in range(4):
        tokens = torch.randint(20, (program.batch, 6), generator=data)
        if program.wrapper != "tensor parallel":
            tokens = tokens[dist.get_rank() :: dist.get_world_size()]
        with torch.autocast("cpu", dtype if autocasts else None, enabled=autocasts):
            loss = F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        finish_gradients(model, program)
        optimizer.step()


def compared(launcher, program):
    spec = WorldSpec(program.ranks, seed=program.seed)
    return compare_with_one_rank(quietly(launcher), spec, Job(Call.of(train, program)))


def trial(launcher, seed):
    program = drawn(seed)
    right = compared(launcher, program)
    assert not right.first_mismatch(), f"a false alarm on {program}: {right.first_mismatch()}"
    assert right.steps == 4, f"{program}: {right.obstacle} {right.detail}"
    assert not right.unpaired, f"{program}: {right.unpaired}"
    fault = random.Random(seed).choice([0.5, 2] if program.is_coarse else [0.98, 1.02])
    wrong = compared(launcher, program._replace(fault=fault)).first_mismatch()
    assert wrong, f"a fault of {fault} was missed in {program}"
    whole = "all" if right.compared > 0.95 * right.trained else "a part"
    return f"{program.precision}: no alarm with {whole} compared, and the fault caught"


if __name__ == "__main__":
    sweep(trial, 200, __doc__)
