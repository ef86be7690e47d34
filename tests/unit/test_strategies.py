import sys
from dataclasses import fields
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, Phase, find, given, seed, settings
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from pytest_distrepro.lora import LoraCase
from pytest_distrepro.strategies import lora_cases, lora_ranks, lora_targets, meshes, world_sizes

QUICK = settings(database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow])
SMALLEST = LoraCase(r=1, targets="attn", world_size=2, depth=1)


@pytest.fixture(autouse=True)
def memory(monkeypatch):
    machine = SimpleNamespace(total=64 * 2**30)
    monkeypatch.setattr("psutil.virtual_memory", lambda: machine)
    return machine


def sample(strategy, count=40):
    seen = []

    @seed(0)
    @settings(QUICK, max_examples=count, phases=[Phase.generate])
    @given(strategy)
    def collect(value):
        seen.append(value)

    collect()
    return seen


def shrunk(strategy, fails):
    phases = [Phase.generate, Phase.shrink]
    return find(strategy, fails, settings=settings(QUICK, derandomize=True, phases=phases))


def test_the_first_example_is_the_smallest():
    assert sample(lora_cases(), 1) == [SMALLEST]


def test_every_axis_but_the_model_and_routing_varies():
    cases = sample(lora_cases(), 100)
    constant = {f.name for f in fields(LoraCase) if len({getattr(c, f.name) for c in cases}) == 1}
    assert constant == {"model", "vocab", "routing", "dora", "modules_to_save"}
    assert cases[0].routing is None
    assert {target for case in cases for target in case.targets} > {"attn", "mlp", "unembed"}
    assert any(not case.targets for case in cases)
    assert all(eval(repr(case)) == case for case in cases)


def test_shrinking_leaves_only_what_the_failure_needs():
    tried = set()

    def fails(case):
        tried.add(case)
        return case.routing == "expert"

    found = shrunk(lora_cases(routing=st.sampled_from([None, "expert"])), fails)
    assert found == LoraCase(r=1, targets="attn", world_size=2, depth=1, routing="expert")
    assert len(tried) < 40


def test_shrinking_finds_the_least_r_between_padding_edges():
    assert shrunk(lora_ranks(world_size=8), lambda r: r >= 20) == 20


def test_axes_take_values_or_strategies():
    strategy = lora_cases(
        r=st.integers(3, 5), world_size=st.integers(2, 8), targets=["mlp", "q"], routing=True
    )
    cases = sample(strategy)
    assert {case.r for case in cases} == {3, 4, 5}
    assert {case.targets for case in cases} == {("q", "mlp")}
    assert {case.routing for case in cases} == {"adapter", "expert"}


def test_searched_axes_fit_the_given_ones():
    cases = sample(lora_cases(replicas=3, adapter_layers=[5], frozen="layers.6"))
    assert {case.world_size for case in cases} == {6}
    assert min(case.depth for case in cases) == 7


def test_none_is_a_value():
    cases = sample(lora_cases(world_size=None, depth=None), 10)
    assert {(case.world_size, case.depth, case.replicas) for case in cases} == {(None, None, 1)}


def test_lora_ranks_favour_padding_edges():
    ranks = sample(lora_ranks(5, 200, world_size=16), 100)
    assert 5 <= min(ranks) <= max(ranks) <= 200
    assert sum(r < 16 or r % 16 in (15, 0, 1) for r in ranks) > len(ranks) / 2


def test_targets_are_empty_only_on_request():
    assert () not in sample(lora_targets())
    assert shrunk(lora_targets(allow_empty=True), lambda targets: not targets) == ()


def test_meshes_cover_the_world():
    assert sorted(sample(meshes(12))) == [(1, 12), (2, 6), (3, 4), (4, 3), (6, 2)]
    assert sample(meshes(), 1) == [(1, 2)]


def test_memory_limits_worlds_unless_they_are_simulated(memory):
    memory.total = 1300 * 2**20
    assert set(sample(world_sizes())) == {2, 3}
    assert {case.world_size for case in sample(lora_cases())} == {2, 3}
    limited = lora_cases(world_size=st.integers(2, 4), backend="gloo")
    assert {case.world_size for case in sample(limited)} == {2, 3}
    assert sample(world_sizes(1024, backend="fake")) == [1024]
    with pytest.raises(InvalidArgument, match="memory for 3 gloo ranks, not 8"):
        sample(lora_cases(world_size=8, backend="gloo"))


def test_gpus_limit_nccl_worlds(monkeypatch):
    torch = SimpleNamespace(cuda=SimpleNamespace(device_count=lambda: 4))
    monkeypatch.setitem(sys.modules, "torch", torch)
    assert set(sample(world_sizes(backend="nccl"))) == {2, 3, 4}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lora_cases(rank=8), "unknown axis 'rank'"),
        (lambda: lora_cases(r=0), "r must be"),
        (lambda: lora_cases(r=st.just(0)), "r must be"),
        (lambda: lora_cases(world_size=st.just("2")), "world_size must be"),
        (lambda: lora_cases(targets="atn"), "unknown target 'atn'"),
        (lambda: lora_cases(world_size=4, replicas=3), "does not divide"),
        (lambda: lora_cases(backend="mpi"), "backend must be"),
        (lambda: lora_ranks(9, 8), "above max_value"),
        (lambda: lora_ranks(world_size=0), "world_size must be"),
        (lambda: world_sizes(0), "min_value must be"),
        (lambda: meshes(2.0), "world_size must be"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(InvalidArgument, match=message):
        sample(make())
