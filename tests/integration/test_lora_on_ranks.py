"""The reference model trains rightly when sharded, and its simulation sends the same messages."""

import pytest
import torch
from hypothesis import given, settings

from pytest_distrepro import lora
from pytest_distrepro.strategies import lora_cases


@pytest.mark.dist(ranks=3, backend="gloo")
def test_sharded_gradients_equal_a_single_process():
    case = lora.LoraCase(r=4, targets=("attn", "mlp", "unembed"), world_size=3)
    sharded, whole = lora.build(case), lora.build(case, sharded=False)
    lora.train_step(sharded)
    lora.train_step(whole)
    expected = {name: p.grad for name, p in whole.named_parameters() if p.requires_grad}
    actual = {
        name: p.grad.full_tensor() for name, p in sharded.named_parameters() if p.requires_grad
    }
    assert len(expected) == 2 * (2 * 7 + 1)
    assert all(gradient.abs().sum() > 0 for gradient in expected.values())
    torch.testing.assert_close(actual, expected)


def step(case):
    lora.train_step(lora.build(case))


def messages(trace):
    return [(r.op, r.group, r.numel_in, r.numel_out, r.dtype, r.unit, r.phase) for r in trace]


@settings(max_examples=6)
@given(case=lora_cases(backend="gloo", world_size=4))
@pytest.mark.slow
def test_simulated_traces_equal_real_ones(case, dist_run):
    real, simulated = (dist_run(step, case, ranks=4, backend=name) for name in ("gloo", "fake"))
    assert messages(real.traces[0])
    assert messages(simulated.traces[0]) == messages(real.traces[0])


@pytest.mark.dist(ranks=1024, backend="fake")
def test_a_simulated_world_has_any_size(dist_world, collectives):
    torch.distributed.all_gather_into_tensor(torch.empty(1024 * 10**9), torch.empty(10**9))
    assert (dist_world.size, dist_world.backend, dist_world.mesh.size()) == (1024, "fake", 1024)
    assert collectives[0].numel_out == 1024 * 10**9


@pytest.mark.dist(ranks=2, backend="fake")
def test_a_simulation_refuses_routing():
    for routing in ("adapter", "expert"):
        with pytest.raises(ValueError, match="makes ranks differ"):
            lora.build(lora.LoraCase(routing=routing))


def test_a_simulation_has_no_values_and_says_so(dist_run):
    with pytest.raises(Exception, match="Simulated: rank 0 of 8 ran alone") as raised:
        dist_run(lambda: torch.ones(4).sum().item(), ranks=8, backend="fake")
    assert "simulated" in str(raised.value)
