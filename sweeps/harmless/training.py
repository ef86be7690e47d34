"""The small model that the programs train, and how they print a tensor."""

import hashlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

WIDTH = 8
WRAPPERS = ("ddp", "fsdp2", "by_hand")
CHECKPOINTS = ("none", "reentrant", "non_reentrant")


class Square(torch.autograd.Function):
    """Checkpointing stops its recomputation by raising from inside `apply`."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


class Block(nn.Module):
    def __init__(self, checkpointing):
        super().__init__()
        self.linear, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.25)
        self.checkpointing = checkpointing

    def compute(self, x):
        return Square.apply(self.dropout(self.linear(x)).tanh() + 0.5)

    def forward(self, x):
        if self.checkpointing == "none":
            return self.compute(x)
        return checkpoint(self.compute, x, use_reentrant=self.checkpointing == "reentrant")


class Trainer:
    def __init__(self, device, wrapper, checkpoints, optimizer=torch.optim.AdamW):
        self.device, self.wrapper = device, wrapper
        self.model = nn.Sequential(nn.Linear(WIDTH, WIDTH), *map(Block, checkpoints)).to(device)
        if wrapper == "ddp":
            self.model = DistributedDataParallel(self.model)
        elif wrapper == "fsdp2":
            mesh = init_device_mesh(device.type, (dist.get_world_size(),))
            for unit in (*self.model, self.model):
                fully_shard(unit, mesh=mesh)
        self.optimizer = optimizer(self.model.parameters(), lr=0.05)

    def step(self):
        batch = torch.randn(4, WIDTH, device=self.device) + dist.get_rank()
        loss = self.model(batch).mean()
        loss.backward()
        if self.wrapper == "by_hand":
            for parameter in self.model.parameters():
                dist.all_reduce(parameter.grad)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def weights(self):
        return bits(*self.model.parameters())


def bits(*tensors):
    """Return a text that changes if any bit of this rank's part of the tensors does."""
    digest = hashlib.sha256()
    for tensor in tensors:
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        digest.update(bytes(local.detach().cpu().reshape(-1).view(torch.uint8).tolist()))
    return digest.hexdigest()[:16]


def run_out_of_memory(device):
    """Fail to allocate, and free a temporary while the error is on its way up."""
    x = torch.ones(4, device=device)
    return (x + 1) * torch.empty(1 << 50, device=device)


def error_text(error):
    """Return an exception and its causes in words, less what says how full a card is."""
    message = str(error)
    if isinstance(error, torch.OutOfMemoryError):
        message = message.partition(".")[0]
    text = f"{type(error).__name__}({message.splitlines()[:1]})"
    if earlier := error.__cause__ or error.__context__:
        text += f" after {error_text(earlier)}"
    return text
