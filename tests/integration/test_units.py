"""Collectives are put down to the right FSDP unit and phase, and balance is judged rightly."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from pytest_distrepro import ImbalanceError

pytestmark = pytest.mark.dist(ranks=2, backend="gloo")

BALANCED = {"all_gather": 1, "reduce_scatter": 1}


class Model(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)  # Replicas must start equal.
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2)
        )
        self.norm, self.output = nn.LayerNorm(4), nn.Linear(4, 4)
        self.scale = nn.Parameter(torch.ones(4))
        self.reentrant = reentrant

    def forward(self):
        x = torch.ones(2, 4) * self.scale
        for layer in self.layers:
            recompute = self.reentrant is not None
            x = checkpoint(layer, x, use_reentrant=self.reentrant) if recompute else layer(x)
        return self.output(self.norm(x)).sum()


def shard(model, mesh, **options):
    for unit in (*model.layers, [model.norm, model.output]):
        fully_shard(unit, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh)


def test_units_phases_and_prefetches(dist_world, collectives):
    model = shard(Model(), dist_world.mesh)
    for _ in range(2):
        with collectives.capture() as step:
            model().backward()
        assert list(step.forward.units) == ["", "layers.0", "layers.1", "norm, output"]
        assert [(record.op[0], record.unit) for record in step.backward] == [
            ("a", "norm, output"),
            ("a", "layers.1"),
            ("r", "norm, output"),
            ("a", "layers.0"),
            ("r", "layers.1"),
            ("r", "layers.0"),
            ("r", ""),
        ]
    assert collectives.units["layers.0"].counts == {"all_gather": 4, "reduce_scatter": 2}
    collectives.assert_units_balanced()
    collectives.assert_same_on_all_ranks()


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_backward(reentrant, dist_world, collectives):
    shard(Model(reentrant), dist_world.mesh)().backward()
    assert collectives.forward.pattern == "AAAA"
    assert collectives.units["layers.0"].backward.counts == BALANCED
    collectives.assert_units_balanced()


def test_accumulation_and_not_resharding_are_balanced(dist_world, collectives):
    model = shard(Model(), dist_world.mesh)
    for last in (False, True):
        model.set_requires_gradient_sync(last)
        model().backward()
    assert collectives.units["layers.0"].backward.counts == {"all_gather": 2, "reduce_scatter": 1}
    with collectives.capture() as kept:
        shard(Model(), dist_world.mesh, reshard_after_forward=False)().backward()
    assert kept.backward.pattern == "RRRR"
    collectives.assert_units_balanced()


def test_a_frozen_unit(dist_world, collectives):
    model = Model()
    model.layers[1].requires_grad_(False)
    shard(model, dist_world.mesh)().backward()
    with pytest.raises(ImbalanceError, match=r"layers.1 +1 +0 +frozen") as raised:
        collectives.assert_units_balanced()
    assert raised.value.kind == "unit_imbalance"
    collectives.assert_units_balanced(allow_frozen=True)


@pytest.mark.parametrize("steps", [(False, True), (True, False), (True, True, False, True)])
def test_other_steps_do_not_hide_a_missing_gradient(dist_world, collectives, steps):
    class Optional(nn.Linear):
        used = False

        def forward(self, x):
            return super().forward(x) if self.used else x * 2

    model = Model()
    model.layers[1] = Optional(4, 4)
    shard(model, dist_world.mesh)
    for used in steps:
        model.layers[1].used = used
        model().backward()
    with pytest.raises(ImbalanceError, match=r"layers.1 \(no gradient\)"):
        collectives.assert_units_balanced(allow_frozen=True)


def test_like_steps_share_their_records(dist_world, collectives):
    model = shard(Model(), dist_world.mesh)
    for _ in range(5):
        model().backward()
    assert len({id(record) for record in collectives.backward}) == len(collectives.backward) / 5


def test_one_model_does_not_hide_the_other(dist_world, collectives):
    frozen = Model()
    frozen.layers[0].requires_grad_(False)
    models = [shard(model, dist_world.mesh) for model in (Model(), frozen)]
    sum(model() for model in models).backward()
    with pytest.raises(ImbalanceError, match=r"reduce-scatter: model 2: layers.0 \(frozen\)\n"):
        collectives.assert_units_balanced()
    collectives.assert_units_balanced(allow_frozen=True)


def test_no_fsdp2_is_not_balanced(collectives):
    torch.distributed.barrier()
    with pytest.raises(ImbalanceError, match="no FSDP2 collectives"):
        collectives.assert_units_balanced()


@pytest.mark.dist(ranks=4)
@pytest.mark.filterwarnings("error::pytest_distrepro.HazardWarning")
def test_hsdp(collectives):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    shard(Model(), mesh)().backward()
    assert collectives.units["layers.0"].backward.counts == {**BALANCED, "all_reduce": 1}
    collectives.assert_units_balanced()
    collectives.assert_same_on_all_ranks()


@pytest.mark.dist(ranks=4)
@pytest.mark.filterwarnings("error::pytest_distrepro.HazardWarning")
def test_with_tensor_parallelism(collectives):
    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor")), Model()
    for layer in model.layers:
        parallelize_module(layer, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    with collectives.capture() as step:
        shard(model, mesh["data"])().backward()
    assert step.units["layers.0"].backward.counts == BALANCED
    outside_units = [(record.op, record.phase) for record in step if record.unit is None]
    assert outside_units == [("all_reduce", "forward")] * 2 + [("all_reduce", "backward")] * 2
    step.assert_units_balanced()
    step.assert_same_on_all_ranks()


def wrap(model, **options):
    def chosen(module, recurse, nonwrapped_numel):
        return recurse or isinstance(module, nn.Sequential)

    cpu = torch.device("cpu")
    return FullyShardedDataParallel(model, auto_wrap_policy=chosen, device_id=cpu, **options)


@pytest.mark.filterwarnings("ignore:The `NO_SHARD` sharding strategy is deprecated")
def test_fsdp1_units(collectives):
    for options in ({}, {"use_orig_params": True}):
        model = wrap(Model(), **options)
        with collectives.capture() as step:
            model().backward()
        assert list(step.forward.units) == ["", "layers.0", "layers.1"]
        assert [(record.op[0], record.unit) for record in step.backward] == [
            ("a", "layers.1"),
            ("a", "layers.0"),
            ("r", "layers.1"),
            ("r", "layers.0"),
            ("r", ""),
        ]
        assert step.units["layers.0"].pattern == "AAR"
    with model.no_sync():
        model().backward()
    with collectives.capture() as unsharded:
        wrap(Model(), sharding_strategy=ShardingStrategy.NO_SHARD)().backward()
    assert unsharded.units["layers.0"].counts == {"all_reduce": 1}
    collectives.assert_units_balanced()
    collectives.assert_same_on_all_ranks()


def test_a_frozen_fsdp1_unit(dist_world, collectives):
    model = Model()
    model.layers[1].requires_grad_(False)
    (wrap(model)() + shard(Model(), dist_world.mesh)()).backward()
    with pytest.raises(ImbalanceError, match=r"model 1: layers.1 \(frozen\)\n(?s:.*)SHARD_GRAD_OP"):
        collectives.assert_units_balanced()
    collectives.assert_units_balanced(allow_frozen=True)
