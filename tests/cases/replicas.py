"""Training loops whose replicas part, and look-alikes whose do not. They run on any device."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.nn.functional import all_gather, all_reduce, all_to_all_single
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Partial, Replicate, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP

pytestmark = pytest.mark.dist(ranks=3)


@pytest.fixture(autouse=True)
def rank(dist_world):
    torch.set_default_device(dist_world.device)
    return dist_world.rank


def layers(seed=0, width=4):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.Linear(width, 4))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, foreach=False)


def backward(model):
    model.zero_grad()
    model(torch.randn(6, 4) + dist.get_rank()).square().mean().backward()


def train(model, optimizer=None, steps=2):
    optimizer = optimizer or sgd(model)
    for _ in range(steps):
        backward(model)
        optimizer.step()
    return optimizer


def two_by_two(world):
    return init_device_mesh(world.device.type, (2, 2), mesh_dim_names=("replicate", "shard"))


def hybrid_fsdp1(model, world, mesh=None):
    strategy, mesh = fsdp.ShardingStrategy.HYBRID_SHARD, mesh or two_by_two(world)
    return fsdp.FullyShardedDataParallel(
        model, device_mesh=mesh, sharding_strategy=strategy, device_id=world.device
    )


def train_gain(world, **to_local):
    gain = nn.Parameter(distribute_tensor(torch.ones(4), world.mesh, [Replicate()]))
    model = nn.ModuleDict({"norm": nn.ParameterDict({"gain": gain})})
    optimizer = sgd(model)
    (gain.to_local(**to_local) * (world.rank + 1)).sum().backward()
    optimizer.step()


def test_bypassed():
    model = DDP(layers())
    train(model.module)


def test_never_synced():
    model = DDP(layers(width=600))
    optimizer = train(model)
    with model.no_sync():
        train(model, optimizer)


def test_unfrozen():
    model = layers()
    model[0].requires_grad_(False)
    model = DDP(model)
    optimizer = train(model)
    train(model.requires_grad_(True), optimizer)


def test_added_after_ddp():
    model = DDP(layers())
    model.module.append(nn.Linear(4, 4))
    train(model)


def test_loaded_on_one_rank(rank):
    model = DDP(layers())
    if rank == 0:
        model.module.load_state_dict(layers(seed=1).state_dict())
    train(model)


def test_frozen_base_loaded_on_one_rank(rank):
    model = layers()
    model[0].requires_grad_(False)
    model = DDP(model)
    if rank == 0:
        model.module[0].load_state_dict(layers(seed=1)[0].state_dict())
    train(model, sgd(model.module[1]))


def test_reset_midway(rank):
    model = DDP(layers())
    optimizer = train(model)
    if rank == 1:
        nn.init.zeros_(model.module[1].bias)
    train(model, optimizer)


def test_step_skipped(rank):
    model = DDP(layers())
    optimizer = sgd(model)
    for step in range(3):
        backward(model)
        if (rank, step) != (1, 1):
            optimizer.step()


def step_where(steps_here):
    model = DDP(layers())
    optimizer = sgd(model)
    for step in range(3):
        backward(model)
        if steps_here(step):
            optimizer.step()
    return model


def test_last_step_skipped(rank):
    step_where(lambda step: (rank, step) != (2, 2))


def test_healthy_parameter_server(rank):
    for parameter in step_where(lambda step: rank == 0).parameters():
        dist.broadcast(parameter.data, 0)


def test_scheduler_on_one_rank(rank):
    model = DDP(layers())
    optimizer = train(model)
    if rank == 0:
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5).step()
    train(model, optimizer)


def test_weight_decay(rank):
    model = DDP(layers())
    train(model, torch.optim.SGD(model.parameters(), weight_decay=0.5 * (rank == 2)))


def test_state_lost(rank):
    model = DDP(layers())
    optimizer = train(model)
    if rank == 2:
        optimizer.state.clear()
    train(model, optimizer)


def test_scaled_by_a_local_count(rank):
    model = DDP(layers())
    backward(model)
    for parameter in model.parameters():
        parameter.grad /= rank + 1
    sgd(model).step()


def test_added_after_fully_shard(dist_world):
    model = fsdp.fully_shard(layers(), mesh=dist_world.mesh)
    train(model.append(nn.Linear(4, 4)))


def test_added_after_fsdp1(dist_world):
    model = fsdp.FullyShardedDataParallel(layers(), device_id=dist_world.device)
    model.module.append(nn.Linear(4, 4))
    train(model)


def test_ignored_by_fully_shard(dist_world):
    model = layers()
    train(fsdp.fully_shard(model, mesh=dist_world.mesh, ignored_params={model[1].bias}))


@pytest.mark.dist(ranks=4)
def test_hsdp_seeded_by_rank(rank, dist_world):
    train(fsdp.fully_shard(layers(seed=rank), mesh=two_by_two(dist_world)))


@pytest.mark.dist(ranks=4)
def test_hybrid_fsdp1_seeded_by_rank(rank, dist_world):
    train(hybrid_fsdp1(layers(seed=rank), dist_world))


def test_to_local(dist_world):
    train_gain(dist_world)


def average(parameters):
    for parameter in parameters:
        dist.all_reduce(parameter.data.div_(dist.get_world_size()))


def test_one_broadcast():
    model = DDP(layers())
    optimizer = train(model.module)
    dist.broadcast_object_list(best := [model.state_dict()])
    model.load_state_dict({name: value.cpu() for name, value in best[0].items()})
    train(model.module, optimizer)


def test_only_one_rank_steps(rank):
    model = step_where(lambda step: rank == 0)
    dist.all_gather([torch.empty(6, 4) for _ in range(3)], model(torch.ones(6, 4)).detach())


def test_loaded_after_the_last_step(rank):
    model = DDP(layers())
    train(model)
    if rank == 0:
        model.module.load_state_dict(layers(seed=1).state_dict())


def train_masters(model, masters, copies_back=True):
    optimizer = torch.optim.SGD(masters)
    for _ in range(3):
        backward(model)
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad
        optimizer.step()
        for master, parameter in zip(masters * copies_back, model.parameters(), strict=False):
            parameter.data.copy_(master)


def masters_of(model):
    return [parameter.detach().clone() for parameter in model.parameters()]


def test_masters_made_before_wrapping(rank):
    masters = masters_of(model := layers(seed=rank))
    train_masters(DDP(model), masters)


def test_update_by_hand():
    model = DDP(layers())
    backward(model.module)
    for parameter in model.parameters():
        parameter.data -= parameter.grad
    dist.destroy_process_group()


def test_step_in_backward():
    model = DDP(layers())
    optimizers = {parameter: torch.optim.SGD([parameter]) for parameter in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(lambda each: optimizers[each].step())
    backward(model)


def test_fifth_optimizer():
    model = DDP(layers())
    for number, optimizer in enumerate([sgd(model) for _ in range(5)]):
        train(model.module if number == 4 else model, optimizer, steps=1)


def test_step_skipped_late(rank):
    model = DDP(layers())
    optimizer = sgd(model)
    for step in range(40):
        backward(model)
        if (rank, step) != (1, 35):
            optimizer.step()


def test_hybrid_fsdp1_of_one_shard(dist_world):
    mesh = init_device_mesh(dist_world.device.type, (3, 1), mesh_dim_names=("replicate", "shard"))
    train(hybrid_fsdp1(layers(), dist_world, mesh))


def test_personal_heads():
    model = DDP(layers())
    optimizer = sgd(model)
    for _ in range(2):
        train(model.module, optimizer, steps=1)
        average(model.module[0].parameters())


def test_averaged_by_hand_made_steps():
    model = DDP(layers())
    for _ in range(2):
        average(model.parameters())
        backward(model.module)
        for parameter in model.parameters():
            parameter.data -= parameter.grad


class Sharded(nn.Linear):
    def forward(self, x):
        return torch.cat(all_gather(super().forward(x)), 1)


def test_shard_added_after_ddp():
    model = DDP(layers())
    model.module.append(Sharded(4, 4))
    train(model)


def test_outside_ddp():
    model = nn.Sequential(DDP(layers()), nn.Linear(4, 4))
    train(model)


def test_left_out_of_a_reduction():
    model = layers()
    for parameter in [*model.parameters()][:-1]:
        parameter.register_post_accumulate_grad_hook(lambda each: dist.all_reduce(each.grad))
    train(model)


class RowParallel(nn.Linear):
    def forward(self, x):
        return x + all_reduce(super().forward(x))


def test_norm_beside_shards():
    train(nn.Sequential(layers().append(RowParallel(4, 4)), nn.LayerNorm(4)))


def test_optimizer_before_sharding(dist_world):
    optimizer = sgd(model := layers())
    train(fsdp.fully_shard(model, mesh=dist_world.mesh), optimizer)


def test_sync_left_off(dist_world):
    model = fsdp.fully_shard(layers(), mesh=dist_world.mesh)
    model.set_requires_gradient_sync(False)
    train(model)


def test_masters_never_copied_back():
    model = DDP(layers())
    train_masters(model, masters_of(model), copies_back=False)


def train_with_nan(model, bad_step, steps):
    optimizer = sgd(model)
    for step in range(1, steps + 1):
        is_bad = (dist.get_rank(), step) == (1, bad_step)
        model(torch.full((2, 4), torch.nan if is_bad else 0.1)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_nan_under_fsdp(dist_world):
    train_with_nan(fsdp.fully_shard(layers(), mesh=dist_world.mesh), bad_step=2, steps=3)


def test_nan_late_under_ddp():
    train_with_nan(DDP(layers()), bad_step=36, steps=40)


def test_out_of_memory_in_the_digests(rank, monkeypatch):
    def fail(*arguments, **options):
        raise torch.OutOfMemoryError("injected: out of memory")

    model = DDP(layers())
    if rank == 1:
        monkeypatch.setattr("pytest_distrepro._record.replicas.digests._words_of", fail)
    train(model)


def test_healthy_because_they_end_equal(rank):
    model = DDP(layers())
    optimizer, saved = sgd(model), copy.deepcopy(model.state_dict())
    train(model.module, torch.optim.SGD(model.parameters()))
    model.load_state_dict(saved)
    train(model, optimizer)

    train(DDP(module := layers()).module)
    train(DDP(module))  # This broadcasts them.

    model = DDP(layers())
    train_masters(model, masters_of(model))


def test_healthy_export_on_one_rank(rank):
    train(model := DDP(layers()))
    if rank == 0:
        model.half()

    train(DDP(module := layers()))
    if rank == 0:  # The wrapper is gone.
        module.load_state_dict(layers(seed=1).state_dict())

    train(model := DDP(layers()))
    dist.destroy_process_group()
    if rank == 0:
        model.module.load_state_dict(layers(seed=1).state_dict())


def test_healthy_gossip_and_stages(rank):
    def from_neighbour(tensor):
        received = torch.empty_like(tensor)
        send = dist.P2POp(dist.isend, tensor, (rank + 1) % 3)
        receive = dist.P2POp(dist.irecv, received, (rank - 1) % 3)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()
        return received

    model = DDP(layers())
    optimizer = sgd(model)
    for _ in range(3):
        train(model.module, optimizer, steps=1)
        flat = nn.utils.parameters_to_vector(model.parameters()).detach()
        nn.utils.vector_to_parameters(flat.lerp(from_neighbour(flat), 0.5), model.parameters())

    stage = layers()
    stage.register_forward_pre_hook(lambda _, inputs: from_neighbour(inputs[0]))
    train(stage)


def test_healthy_standing_still():
    model = DDP(layers())
    train(model, torch.optim.SGD(model.parameters(), lr=0))
    sgd(DDP(layers())).step()  # As a test of a scheduler does.

    backbone, probe = DDP(layers()), nn.Linear(4, 2)
    probe.register_forward_pre_hook(lambda _, inputs: torch.ones_like(inputs[0]))
    train(nn.Sequential(backbone, probe), sgd(probe))

    masked = layers()
    masked.mask = nn.Parameter(torch.tensor([0, -torch.inf]))
    train(DDP(masked, find_unused_parameters=True))


def test_healthy_ddp(rank):
    train(DDP(layers(seed=rank, width=600).append(nn.BatchNorm1d(4))))
    train(DDP(layers(seed=rank).bfloat16().float(), gradient_as_bucket_view=True))

    model = DDP(layers())
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))

    model = DDP(layers())
    optimizers = [sgd(layer) for layer in model.module]
    for micro in range(4):
        with model.no_sync() if micro % 2 == 0 else nullcontext():
            model(torch.randn(6, 4) + rank).sum().backward()
        for optimizer in optimizers * (micro % 2):
            optimizer.step()


def test_healthy_join(rank):
    model = DDP(layers())
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        with model.join():
            train(model, optimizer, steps=rank + 1)


def test_healthy_join_of_a_tiny_model(rank):
    model = DDP(nn.Linear(1, 1))
    optimizer = sgd(model)
    with model.join():
        for _ in range(rank + 1):
            model(torch.ones(1)).sum().backward()
            optimizer.step()


def test_healthy_local_sgd(dist_world):
    model, (alone, _) = DDP(layers()), dist.new_subgroups(1)
    state = local_sgd.PostLocalSGDState(None, alone, start_localSGD_iter=1)
    model.register_comm_hook(state, local_sgd.post_localSGD_hook)
    train(model, steps=3)

    for rounds, steps_after in ((1, 0), (2, 1), (20, 1)):  # By hand.
        model = DDP(layers())
        optimizer = sgd(model)
        with model.no_sync():
            for _ in range(rounds):
                train(model, optimizer)
                average(model.parameters())
            train(model, optimizer, steps_after)


def test_healthy_optimizer_sharded_by_hand(rank):
    model = DDP(layers().append(nn.Linear(4, 4)))
    optimizer = sgd(model.module[rank])
    for _ in range(2):
        train(model, optimizer, steps=1)
        for owner, layer in enumerate(model.module):
            for parameter in layer.parameters():
                dist.broadcast(parameter.data, owner)


class Expert(nn.Linear):
    def forward(self, x):
        done = super().forward(all_to_all_single(torch.empty_like(x), x))
        return all_to_all_single(torch.empty_like(done), done)


def test_healthy_experts(dist_world):
    model = layers().append(Expert(4, 4))
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["2.weight", "2.bias"])
    train(DDP(model))

    model = layers().append(Expert(4, 4))
    train(fsdp.fully_shard(model, mesh=dist_world.mesh, ignored_params={*model[2].parameters()}))
    train(fsdp.fully_shard(layers(), mesh=dist_world.mesh).append(Expert(4, 4)))


@pytest.mark.dist(ranks=4)
def test_healthy_sharding(dist_world):
    train(fsdp.fully_shard(layers(width=3), mesh=two_by_two(dist_world)))
    train(hybrid_fsdp1(layers(width=3), dist_world))
    train_gain(dist_world, grad_placements=[Partial()])
    train(layers())  # Nothing declares these.


@pytest.mark.dist(checks={"replica_divergence": False})
def test_healthy_by_decree():
    test_bypassed()


@pytest.mark.dist(strict=True)
def test_strict():
    test_outside_ddp()
