"""A Llama-style transformer with LoRA, its FSDP2 sharding and its training step.

This file needs only torch, so that it can be pasted into a standalone script, followed
by `train_step(build_llama(Plan(...)))`. For the script's sake it keeps to 88 columns.
"""

import math
import zlib
from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy, scaled_dot_product_attention, silu
from torch.utils.checkpoint import checkpoint

# FSDP2's messages do not depend on the batch, so it is as small as attention allows.
TOKENS_PER_BATCH = 8
LEARNING_RATE = 0.01
ROPE_BASE = 10_000.0

# In forward order. An encoder and a decoder each have a unit named "layers.0".
Units = list[tuple[str, list[nn.Module]]]


@dataclass(frozen=True)
class Plan:
    """A configuration with every size spelled out."""

    depth: int
    dim: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_dim: int
    vocab: int
    r: int
    matrices: tuple[str, ...]
    adapter_layers: tuple[int, ...]
    world_size: int
    frozen: tuple[str, ...]
    reshard_after_forward: bool
    keep_frozen_gathered: bool
    mixed_precision: bool
    activation_checkpointing: bool
    accumulation: int
    replicas: int
    routing: str | None
    dora: bool
    saved: tuple[str, ...]


class LoraLinear(nn.Module):
    """A frozen linear layer with a LoRA adapter, and optionally DoRA's magnitude."""

    def __init__(self, base_layer: nn.Linear, r: int, dora: bool) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.lora_A = nn.Linear(base_layer.in_features, r, bias=False)
        self.lora_B = nn.Linear(r, base_layer.out_features, bias=False)
        self.magnitude = None
        if dora:
            self.magnitude = nn.Parameter(torch.empty(base_layer.out_features))

    def forward(self, x: Tensor) -> Any:
        output = self.base_layer(x) + self.lora_B(self.lora_A(x))
        if self.magnitude is None:
            return output
        merged = self.base_layer.weight + self.lora_B.weight @ self.lora_A.weight
        return output * self.magnitude / merged.detach().norm(dim=1)


class Saved(nn.Module):
    """A module that trains whole, as in PEFT: a copy trains beside the original."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.original = original
        self.copy = deepcopy(original).requires_grad_()

    def forward(self, x: Tensor) -> Any:
        return self.copy(x)


class Attention(nn.Module):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.head_dim = plan.head_dim
        self.q = nn.Linear(plan.dim, plan.heads * plan.head_dim, bias=False)
        self.k = nn.Linear(plan.dim, plan.kv_heads * plan.head_dim, bias=False)
        self.v = nn.Linear(plan.dim, plan.kv_heads * plan.head_dim, bias=False)
        self.o = nn.Linear(plan.heads * plan.head_dim, plan.dim, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        def heads(projection: nn.Module) -> Any:
            return projection(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)

        def rotate(t: Tensor) -> Tensor:
            first, second = t.chunk(2, dim=-1)
            return t * cos + torch.cat((-second, first), dim=-1) * sin

        q, k, v = rotate(heads(self.q)), rotate(heads(self.k)), heads(self.v)
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.o(mixed.transpose(1, 2).flatten(2))


class SwiGlu(nn.Module):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.gate = nn.Linear(plan.dim, plan.mlp_dim, bias=False)
        self.up = nn.Linear(plan.dim, plan.mlp_dim, bias=False)
        self.down = nn.Linear(plan.mlp_dim, plan.dim, bias=False)

    def forward(self, x: Tensor) -> Any:
        return self.down(silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.attn_norm = nn.RMSNorm(plan.dim, eps=1e-5)
        self.attn = Attention(plan)
        self.mlp_norm = nn.RMSNorm(plan.dim, eps=1e-5)
        self.mlp = SwiGlu(plan)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        x = x + self.attn(self.attn_norm(x), cos, sin)
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.head_dim = plan.head_dim
        self.tok_embeddings = nn.Embedding(plan.vocab, plan.dim)
        self.layers = nn.ModuleList(Block(plan) for _ in range(plan.depth))
        self.norm = nn.RMSNorm(plan.dim, eps=1e-5)
        self.output = nn.Linear(plan.dim, plan.vocab, bias=False)

    def forward(self, tokens: Tensor) -> Any:
        x = self.tok_embeddings(tokens)
        pairs = torch.arange(0, self.head_dim, 2, device=x.device) / self.head_dim
        positions = torch.arange(tokens.shape[1], device=x.device)
        angles = (positions[:, None] * ROPE_BASE**-pairs).repeat(1, 2)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.output(self.norm(x))


def build_llama(plan: Plan, *, sharded: bool = True) -> nn.Module:
    """Build the model on the meta device, add its adapters, shard it and fill it."""
    with torch.device("meta"):
        model = Llama(plan)
        model.requires_grad_(not plan.matrices)
        adapted = []
        for index in plan.adapter_layers:
            for family in model.layers[index].children():
                for name in plan.matrices:
                    if hasattr(family, name):
                        adapted.append((family, name))
        if "unembed" in plan.matrices:
            adapted.append((model, "output"))
        for parent, name in adapted:
            adapter = LoraLinear(getattr(parent, name), plan.r, plan.dora)
            setattr(parent, name, adapter)
        for parent in (model, *model.layers):
            for name in plan.saved:
                if hasattr(parent, name):
                    setattr(parent, name, Saved(getattr(parent, name)))
    units: Units = [("tok_embeddings", [model.tok_embeddings])]
    for index, layer in enumerate(model.layers):
        units.append((f"layers.{index}", [layer]))
    units.append(("norm, output", [model.norm, model.output]))
    prepare(model, units, plan, sharded=sharded)
    fill_weights(model)
    return model


def prepare(model: Any, units: Units, plan: Plan, *, sharded: bool) -> None:
    """Apply the plan to a model on the meta device, and allocate this rank's part."""
    model.plan = plan
    model.skips_route = False
    blocks = [modules[0] for name, modules in units if name.startswith("layers.")]
    if plan.routing == "expert":
        units = [("expert", [add_expert(model, blocks[0], plan)]), *units]
    for name, modules in units:
        if name in plan.frozen:
            for module in modules:
                module.requires_grad_(False)
    if not trains(model):
        raise ValueError("no parameter is left to train")
    if plan.routing == "adapter":
        route_adapter(model)
    if plan.activation_checkpointing:
        for layer in blocks:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    on_gpu = dist.is_initialized() and "nccl" in dist.get_backend_config()
    device_type = "cuda" if on_gpu else "cpu"
    if sharded:
        shard(model, units, plan, device_type)
    model.to_empty(device=device_type)


def add_expert(model: nn.Module, layer: Any, plan: Plan) -> nn.Module:
    """Give `layer` a second MLP, which a batch may skip."""
    with torch.device("meta"):
        layer.expert = expert = SwiGlu(plan).requires_grad_(not plan.matrices)

    def route(_mlp: nn.Module, args: tuple[Tensor, ...], output: Any) -> Any:
        if model.skips_route:
            return output
        if isinstance(output, tuple):
            return output[0] + expert(args[0]), *output[1:]
        return output + expert(args[0])

    getattr(layer, "mlp", layer).register_forward_hook(route)
    return expert


def route_adapter(model: nn.Module) -> None:
    """Let a batch skip the first adapter that trains, which then gets no gradient."""

    def route(adapted: Any, args: tuple[Tensor, ...], output: Tensor) -> Any:
        return adapted.base_layer(*args) if model.skips_route else output

    adapters = (module for module in model.modules() if hasattr(module, "base_layer"))
    next(filter(trains, adapters)).register_forward_hook(route)


def trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def shard(model: nn.Module, units: Units, plan: Plan, device_type: str) -> None:
    """Make each unit an FSDP2 unit, and the rest of the model the root."""
    if plan.replicas == 1:
        mesh = init_device_mesh(device_type, (plan.world_size,))
    else:
        shape = (plan.replicas, plan.world_size // plan.replicas)
        names = ("replicate", "shard")
        mesh = init_device_mesh(device_type, shape, mesh_dim_names=names)
    policy = MixedPrecisionPolicy()
    if plan.mixed_precision:
        policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)

    for _, modules in untied(units, model):
        stays_gathered = plan.keep_frozen_gathered and not any(map(trains, modules))
        reshard = plan.reshard_after_forward and not stays_gathered
        fully_shard(modules, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
    fully_shard(model, mesh=mesh, mp_policy=policy)


def untied(units: Units, model: nn.Module) -> Units:
    """Return the units that share no weight with another.

    All uses of a weight must be in one unit, so the root keeps the modules that share.
    """

    def uses(holder: nn.Module) -> Counter[int]:
        named = holder.named_parameters(remove_duplicate=False)
        return Counter(id(parameter) for _, parameter in named)

    everywhere = uses(model)
    apart: Units = []
    for name, modules in units:
        has_every_use = uses(nn.ModuleList(modules)).items() <= everywhere.items()
        if has_every_use:
            apart.append((name, modules))
    return apart


@torch.no_grad()
def fill_weights(model: nn.Module) -> None:
    """Give every weight a value that depends only on its name and position.

    A matrix is the sine of an outer product of random vectors: it has full rank, and
    a rank can compute its own rows alone. Unlike in real LoRA, B is not zero, so A
    gets a gradient at once.
    """
    if dist.is_initialized() and dist.get_backend() == "fake":
        return  # A simulated world holds no values.
    for name, parameter in model.named_parameters():
        local = local_part(parameter)
        if parameter.ndim <= 1:
            local.fill_(0.0 if name.endswith("bias") else 1.0)
            continue
        rows, columns = parameter.shape[0], math.prod(parameter.shape[1:])
        first = 0
        if isinstance(parameter, DTensor):
            mesh = parameter.device_mesh
            last_dim = mesh.ndim - 1
            rows_per_rank = math.ceil(rows / mesh.size(last_dim))
            first = min(rows, mesh.get_local_rank(last_dim) * rows_per_rank)
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        shape = (rows + columns,)
        noise = torch.normal(0.0, 8.0, shape, generator=generator, device="cpu")
        noise = noise.to(local.device)
        own_rows = noise[first : first + len(local), None]
        matrix = local.view(-1, columns).copy_(own_rows)
        matrix.mul_(noise[rows:]).sin_().mul_(columns**-0.5)


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def batch(plan: Plan, rank: int, microbatch: int) -> Tensor:
    generator = torch.Generator().manual_seed(rank * plan.accumulation + microbatch)
    shape = (1, TOKENS_PER_BATCH + 1)
    return torch.randint(plan.vocab, shape, generator=generator, device="cpu")


def next_token_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    return cross_entropy(model(tokens[:, :-1])[0].float(), tokens[0, 1:])


def train_step(model: Any, ranks: Sequence[int] | None = None) -> Tensor:
    """Average the gradients over the batches of `ranks`, and take one SGD step."""
    plan: Plan = model.plan
    sharded = isinstance(model, FSDPModule)
    if ranks is None:
        ranks = [dist.get_rank()] if sharded else range(plan.world_size)
    batches = [(rank, index) for rank in ranks for index in range(plan.accumulation)]
    device = next(model.parameters()).device
    loss_of = getattr(model, "loss_of", next_token_loss)

    model.zero_grad()
    total = torch.zeros((), device=device)
    for count, (rank, index) in enumerate(batches, start=1):
        if sharded:
            model.set_requires_gradient_sync(count == len(batches))
        model.skips_route = rank == plan.world_size - 1
        tokens = batch(plan, rank, index).to(device)
        loss = loss_of(model, tokens) / len(batches)
        if loss.requires_grad:  # It does not when routing skipped the only adapter.
            loss.backward()
        total += loss.detach()

    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                gradient = local_part(parameter.grad)
                local_part(parameter).sub_(gradient, alpha=LEARNING_RATE)
    return total
