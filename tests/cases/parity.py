"""Programs that train otherwise on N ranks than on one, and look-alikes that do not."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

pytestmark = pytest.mark.dist(ranks=2)
BATCH = 16


@pytest.fixture(autouse=True)
def world(dist_world):
    torch.set_default_device(dist_world.device)
    torch.manual_seed(0)
    return dist_world


def layers():
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.LayerNorm(12), nn.Linear(12, 6))


def my_share(tensor, dim=0):
    return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def batches(steps=3, share=my_share):
    data = torch.Generator(torch.get_default_device()).manual_seed(1)
    for _ in range(steps):
        yield share(torch.randn(BATCH, 12, generator=data)).split(6, dim=1)


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


def train(model, optimizer=None, data=None, before_step=None, after_step=None):
    optimizer = optimizer or adam(model.parameters())
    for x, y in data or batches():
        optimizer.zero_grad()
        F.mse_loss(model(x).float(), y).backward()
        if before_step:
            before_step()
        optimizer.step()
        if after_step:
            after_step()


def summed(tensor):
    total = tensor.detach().clone()
    dist.all_reduce(total)
    return total


def average_gradients(parameters):
    for parameter in parameters:
        parameter.grad = summed(parameter.grad) / dist.get_world_size()


def loader(batch_size, sampler=DistributedSampler, **options):
    """Its dataset is not seeded alike on the ranks, and its batch size is for each device."""
    data = torch.Generator().manual_seed(dist.get_rank())
    dataset = TensorDataset(*torch.randn(2, 24, 6, generator=data, device="cpu"))
    order = sampler(dataset, shuffle=False) if sampler else None
    return DataLoader(dataset, batch_size, sampler=order, **options)


def epochs(batches, count=2):
    for _ in range(count):
        for x, y in batches:
            yield x.to(torch.get_default_device()), y.to(torch.get_default_device())


def test_summed():
    model = layers()

    def add_up():
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)

    train(model, before_step=add_up)


def test_scale_hidden_by_clipping():
    model = layers()

    def reduce_and_clip():
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    train(model, before_step=reduce_and_clip)


def test_two_percent(world):
    model = fsdp.fully_shard(layers(), mesh=world.mesh)
    model.register_forward_hook(lambda _, inputs, output: scale_backward(output, world.size))
    train(model)


def scale_backward(output, ranks):
    output.register_hook(lambda gradient: gradient * (1.02 if ranks > 1 else 1))


def test_clipped_by_a_shard(world):
    model = fsdp.FullyShardedDataParallel(layers(), device_id=world.device)
    train(model, before_step=lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1))


def test_schedule_by_rank(world):
    model = DDP(layers())
    optimizer = adam(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9**world.size)
    train(model, optimizer, after_step=schedule.step)


def test_mean_of_means_from_a_loader():
    model = DDP(layers())
    optimizer = adam(model.parameters())
    for x, y in epochs(loader(4)):
        optimizer.zero_grad()
        (model(x) - y)[y > 0].square().mean().backward()
        optimizer.step()


def test_mean_of_means_in_bfloat16(world):
    """Each token's loss is about the same at the start, so the two means nearly agree."""
    model = DDP(nn.Sequential(nn.Linear(6, 12), nn.Linear(12, 50)))
    optimizer = adam(model.parameters())
    x, y = torch.randn(BATCH, 6) / 50, torch.randint(50, (BATCH,))
    y[:6] = -100
    nn.init.zeros_(model.module[1].bias)
    nn.init.zeros_(model.module[0].bias)
    with torch.autocast(world.device.type, torch.bfloat16):
        loss = F.cross_entropy(model(my_share(x)), my_share(y))
    loss.backward()
    optimizer.step()


def test_own_inputs_with_a_summed_loss(world):
    model = DDP(layers())
    optimizer = adam(model.parameters())
    torch.manual_seed(world.rank)
    model(torch.randn(4, 6)).square().sum().backward()
    optimizer.step()


def test_no_sampler(world):
    dataset = TensorDataset(*torch.randn(2, 32, 6).cpu())
    train(DDP(layers()), data=epochs(DataLoader(dataset, BATCH // world.size), count=1))


def test_untied(world):
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
    model[2].weight = model[0].weight
    if world.size > 1:
        model[2].weight = copy.deepcopy(model[2].weight)
    train(DDP(model))


class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.requires_grad_(False)
        self.a, self.b = nn.Parameter(torch.randn(6, 2)), nn.Parameter(torch.zeros(2, 6))

    def forward(self, x):
        return super().forward(x) + x @ self.a @ self.b


def test_adapter_left_out():
    model = Adapted()
    train(model, before_step=lambda: average_gradients([model.a]))


class SplitMLP(nn.Module):
    """Tensor parallelism by hand, with a fused weight and a bias that starts at zero."""

    def __init__(self, reduces_input_gradient=True):
        super().__init__()
        self.reduces_input_gradient = reduces_input_gradient
        self.first = nn.Linear(6, 6)
        gate, value, down = (my_share(torch.randn(8, 6) / 3) for _ in range(3))
        self.fused, self.down = nn.Parameter(torch.cat([gate, value])), nn.Parameter(down)
        self.bias = nn.Parameter(torch.zeros(len(self.fused)))

    def forward(self, x):
        hidden = self.first(x)
        if self.reduces_input_gradient:
            hidden.register_hook(summed)
        gate, value = F.linear(hidden, self.fused, self.bias).chunk(2, dim=-1)
        partial = (F.silu(gate) * value) @ self.down
        return summed(partial) + (partial - partial.detach())


def whole_batches():
    return batches(share=lambda batch: batch)


def test_input_gradient_not_reduced():
    train(SplitMLP(reduces_input_gradient=False), data=whole_batches())


def test_batch_norm():
    train(DDP(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))))


def test_healthy_hand_sharded():
    train(SplitMLP(), data=whole_batches())


def test_healthy_shards_drawn_by_each_rank(world):
    class Split(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.Linear(6, 8 // world.size)
            self.down = nn.Linear(8 // world.size, 6, bias=False)

        def forward(self, x):
            partial = self.down(self.up(x).tanh())
            return summed(partial) + (partial - partial.detach())

    torch.manual_seed(world.rank)
    train(Split(), data=whole_batches())


def test_healthy_sequence_parallel(world):
    model = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6))
    plan = {
        "0": tp.SequenceParallel(sequence_dim=0),
        "1": tp.ColwiseParallel(input_layouts=Shard(0)),
        "3": tp.RowwiseParallel(output_layouts=Replicate()),
    }
    tp.parallelize_module(model, world.mesh, plan)
    train(model, data=[(my_share(x), y) for x, y in whole_batches()])


def test_healthy_renumbered_stages(world):
    """The stages start as copies of each other, and have the same names."""
    block = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Tanh())
    stage = nn.Sequential(*(copy.deepcopy(block) for _ in range(2 // world.size)))
    optimizer = adam(stage.parameters())
    for x, y in whole_batches():
        optimizer.zero_grad()
        if world.rank > 0:
            dist.recv(x := torch.empty(BATCH, 6), 0)
            x.requires_grad_()
        output = stage(x)
        if world.rank == world.size - 1:
            F.mse_loss(output, y).backward()
        else:
            dist.send(output.detach(), 1)
            dist.recv(gradient := torch.empty_like(output), 1)
            output.backward(gradient)
        if world.rank > 0:
            dist.send(x.grad, 0)
        optimizer.step()


def test_healthy_flat_zero(world):
    model = layers()
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    shard = nn.Parameter(my_share(flat).clone())

    def scatter():
        gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        shard.grad = my_share(summed(gradient)) / world.size
        model.zero_grad()

    def gather():
        dist.all_gather(list(flat.chunk(world.size)), shard.detach())
        nn.utils.vector_to_parameters(flat.clone(), model.parameters())

    if world.size == 1:
        train(model)
    else:
        train(model, adam([shard]), before_step=scatter, after_step=gather)


def test_healthy_meta_init_in_bfloat16(world):
    with torch.device("meta"):
        model = layers()
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16)
    fsdp.fully_shard(model, mesh=world.mesh, mp_policy=policy).to_empty(device=world.device)
    torch.manual_seed(world.rank)
    for parameter in model.parameters():
        parameter.detach().to_local().normal_(std=0.3)
    train(model)


@pytest.mark.dist(ranks=4)
def test_healthy_fsdp_and_tensor_parallel(world):
    width = min(world.size, 2)
    mesh = init_device_mesh(world.device.type, (width, width), mesh_dim_names=("data", "model"))
    model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 6))
    plan = {"0": tp.ColwiseParallel(), "2": tp.RowwiseParallel()}
    fsdp.fully_shard(tp.parallelize_module(model, mesh["model"], plan), mesh=mesh["data"])
    train(model, data=batches(share=lambda batch: batch.chunk(width)[world.rank // 2]))


def test_healthy_fsdp1_with_original_parameters(world):
    model = nn.Sequential(layers(), nn.Dropout(), layers().requires_grad_(False))
    train(fsdp.FullyShardedDataParallel(model, device_id=world.device, use_orig_params=True))


def test_healthy_batch_size_for_each_device():
    model, data = DDP(layers()), loader(4, num_workers=1)
    optimizer = adam(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * len(data))
    train(model, optimizer, epochs(data), after_step=schedule.step)


def test_healthy_accumulation_in_a_closure(world):
    model, data = DDP(layers()), epochs(loader(2))
    optimizer, micro_batches = adam(model.parameters()), 4 // world.size

    def closure():
        optimizer.zero_grad()
        for _, (x, y) in zip(range(micro_batches), data, strict=False):
            (F.mse_loss(model(x), y) / micro_batches).backward()

    for _ in range(4):
        optimizer.step(closure)


def test_healthy_optimizer_that_reduces():
    class Reducing(torch.optim.SGD):
        def step(self):
            average_gradients(self.param_groups[0]["params"])
            super().step()

    model = layers()
    train(model, Reducing(model.parameters(), lr=0.1))


def test_healthy_steps_in_backward(world):
    model = layers()
    optimizers = {parameter: adam([parameter]) for parameter in model.parameters()}

    def step(parameter):
        average_gradients([parameter])
        optimizers[parameter].step()
        parameter.grad = None

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step)
    for x, y in batches():
        F.mse_loss(model(x), y).backward()


def test_healthy_own_random_inputs(world):
    model = DDP(layers())
    optimizer = adam(model.parameters())
    torch.manual_seed(world.rank)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 6)).square().mean().backward()
        optimizer.step()


def test_unchecked_own_random_batches(world):
    model = DDP(layers())
    torch.manual_seed(world.rank)
    train(model, data=torch.randn(3, 2, 4, 6).unbind())


def test_unchecked_own_random_targets(world):
    model = DDP(layers())
    torch.manual_seed(world.rank)
    train(model, data=[(x, torch.randn_like(y)) for x, y in batches()])


def test_unchecked_random_weights_in_the_loss(world):
    model = DDP(layers())
    optimizer = adam(model.parameters())
    torch.set_default_device("cpu")  # For the sampler's generator.
    data = TensorDataset(torch.randn(16, 6))
    torch.manual_seed(world.rank)
    for (x,) in DataLoader(data, batch_size=4, sampler=DistributedSampler(data)):
        weights = torch.rand(len(x), 1)
        optimizer.zero_grad()
        (model(x.to(world.device)).cpu() * weights).mean().backward()
        optimizer.step()


def test_unchecked_noise_in_the_forward_pass():
    model = layers()
    model[1].register_forward_hook(lambda _, inputs, output: output + torch.randn_like(output))
    train(DDP(model))


def test_unchecked_same_samples():
    train(DDP(layers()), data=whole_batches())


def test_unchecked_same_samples_in_one_unit(world):
    mesh = init_device_mesh(world.device.type, (world.size,))
    train(fsdp.fully_shard(layers(), mesh=mesh), data=whole_batches())


def test_unchecked_needs_two_ranks(world):
    assert world.size == 2, "this needs two ranks"
    train(DDP(layers()))


def test_without_a_step():
    dist.barrier()


@pytest.mark.dist(parity=True)
def test_required_without_a_step():
    dist.barrier()
