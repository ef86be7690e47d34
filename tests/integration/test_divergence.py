"""Replicas that part are found, with their step and cause, and those that may differ are not."""

import json
import re

import pytest
import torch
import torch.distributed as dist
from sessions import run_pytest, with_cases
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from pytest_distrepro import DeadlockError, DivergenceError, _virtual
from pytest_distrepro.cli import main

ALL = "0.weight, 0.bias, 1.weight, 1.bias"
# The step or None for the end, the parameters, the culprits, and words of the cause.
BUGS = {
    "bypassed": (1, ALL, [], "DDP reduced no gradient"),
    "never_synced": (3, ALL, [], "DDP reduced no gradient"),
    "unfrozen": (3, "0.weight, 0.bias", [], "frozen when DDP wrapped"),
    "added_after_ddp": (1, "2.weight, 2.bias", [], "added after DDP"),
    "loaded_on_one_rank": (1, ALL, [0], "differed before the first step"),
    "reset_midway": (3, "1.bias", [1], "other than the optimizer wrote"),
    "step_skipped": (3, ALL, [1], "different numbers of steps"),
    "only_one_rank_steps": (3, ALL, [0], "different numbers of steps"),
    "last_step_skipped": (3, ALL, [2], "different numbers of steps"),
    "scheduler_on_one_rank": (3, ALL, [0], "0.05 on rank 0; 0.1 on ranks 1-2"),
    "weight_decay": (1, ALL, [2], "settings, such as weight decay"),
    "state_lost": (3, ALL, [2], "state differs"),
    "scaled_by_a_local_count": (1, ALL, [], "scaling by a local value"),
    "added_after_fully_shard": (1, "2.weight, 2.bias", [], "after the model was sharded"),
    "added_after_fsdp1": (1, "2.weight, 2.bias", [], "after the model was sharded"),
    "hsdp_seeded_by_rank": (1, ALL, [], "FSDP does not copy them"),
    "hybrid_fsdp1_seeded_by_rank": (1, "_flat_param", [], "FSDP does not copy them"),
    "to_local": (1, "norm.gain", [], "grad_placements=[Partial()]"),
    "one_broadcast": (3, ALL, [], "DDP reduced no gradient"),
    "loaded_after_the_last_step": (None, ALL, [0], "after the last step"),
    "masters_made_before_wrapping": (2, ALL, [], "trains copies of them"),
    "update_by_hand": (None, ALL, [], "loaded or updated differently"),
    "step_in_backward": (None, ALL, [], "stepped within the backward pass"),
    "fifth_optimizer": (1, ALL, [], "DDP reduced no gradient"),
    "step_skipped_late": (40, ALL, [1], "different numbers of steps"),
    "hybrid_fsdp1_of_one_shard": (1, "_flat_param", [], "shards over one rank"),
}
SUSPICIONS = {
    "frozen_base_loaded_on_one_rank": (1, "0.weight, 0.bias", [0], "They are not trained"),
    "ignored_by_fully_shard": (1, "1.bias", [], "FSDP was told to ignore"),
    "personal_heads": (1, "1.weight, 1.bias", [], "has brought them together before"),
    "averaged_by_hand_made_steps": (None, ALL, [], "may be averaging them"),
    "shard_added_after_ddp": (1, "2.weight, 2.bias", [], "may be shards"),
    "outside_ddp": (1, "1.weight, 1.bias", [], "no wrapper has them"),
    "left_out_of_a_reduction": (1, "1.bias", [], "no wrapper has them"),
    "norm_beside_shards": (1, "1.weight, 1.bias", [], "no wrapper has them"),
}
# The kind, and words of the message.
WARNINGS = {
    "optimizer_before_sharding": ("no_training", "2 optimizer steps", "holds other tensors"),
    "sync_left_off": ("no_training", "have no gradients"),
    "masters_never_copied_back": ("no_training", "never reach the model"),
    "nan_under_fsdp": ("not_finite", "on rank 1 at optimizer step 2"),
    "nan_late_under_ddp": ("not_finite", "on rank 1 at optimizer step 36"),
    "out_of_memory_in_the_digests": ("not_checked", "on rank 1", "injected: out of memory"),
}


@pytest.fixture(scope="module")
def session(tmp_path_factory, run_warm_pytest):
    folder = with_cases(tmp_path_factory.mktemp("replicas"), "replicas.py")
    options = "--dist-backend=gloo", "--dist-artifacts=kept", "--dist-report=page.html"
    return run_warm_pytest(folder, "replicas.py", *options)


def only_finding(name, session):
    findings = session.entries[f"test_{name}"]["findings"]
    (finding,) = (each for each in findings if each["kind"] != "nccl_hazard")
    return finding


def check_divergence(name, session):
    step, names, culprits, cause = (BUGS | SUSPICIONS)[name]
    finding = only_finding(name, session)
    headline, _, rest = finding["message"].partition("\n")
    when = f"after optimizer step {step}" if step else "at the end"
    assert headline == f"replicas differ {when}: {names}"
    assert cause in " ".join(rest.split())
    assert finding["culprits"] == culprits
    outcome = session[f"test_{name}"].outcome, finding["severity"], finding["proven"]
    assert outcome == (("failed", "error", True) if name in BUGS else ("passed", "warning", False))
    assert 'checks={"replica_divergence": False}' in rest
    lines = [site["stack"][-1]["code"] for site in finding["sites"] if site["stack"]]
    assert re.search(r"\.step\(\)" if step else r"\.step\(\)|grad_hook|DDP\(", lines[-1])


def check_warning(name, session):
    kind, *phrases = WARNINGS[name]
    finding = only_finding(name, session)
    assert (session[f"test_{name}"].outcome, finding["kind"]) == ("passed", kind)
    for phrase in phrases:
        assert phrase in " ".join(finding["message"].split())


def check_healthy(session):
    healthy = {name: entry for name, entry in session.entries.items() if "healthy" in name}
    assert healthy
    for name, entry in healthy.items():
        kinds = {finding["kind"] for finding in entry["findings"]} - {"nccl_hazard"}
        assert (entry["outcome"], kinds) == ("passed", set()), (name, session.output)


@pytest.mark.parametrize("name", BUGS | SUSPICIONS)
def test_divergence(name, session):
    check_divergence(name, session)


@pytest.mark.parametrize("name", WARNINGS)
def test_warning(name, session):
    check_warning(name, session)


def test_look_alikes(session):
    check_healthy(session)


def test_a_suspicion_warns_and_when_strict_fails(session, capsys, monkeypatch):
    monkeypatch.chdir(session.folder)
    assert "DivergenceWarning: replicas differ" in session.output
    assert session["test_strict"].text.startswith("DivergenceError: replicas differ")
    (kept,) = (session.folder / "kept").glob("*test_strict*")
    assert main(["explain", "--json", str(kept)]) == 1
    explained = json.loads(capsys.readouterr().out)["findings"]
    assert explained[0]["message"] == session.entries["test_strict"]["findings"][0]["message"]
    assert "replicas differ" in (session.folder / "page.html").read_text()


def test_verdicts_of_random_programs_agree_with_their_final_weights(tmp_path, run_warm_pytest):
    """Set TRAINING_PROGRAMS to run more of them."""
    folder = with_cases(tmp_path, "random_training.py")
    session = run_warm_pytest(folder, "random_training.py", "--dist-backend=gloo")
    verdicts, wrong = set(), []
    for seed in range(len(session.entries)):
        entry = session.entries[f"test_program[{seed}]"]
        assert {each["kind"] for each in entry["findings"]} <= {"replica_divergence"}
        verdict = "warned" if entry["findings"] else "quiet"
        if entry["outcome"] == "failed":
            verdict = "failed"
        actions = (folder / f"{seed}.actions").read_text().split()
        weights = {file.read_text() for file in folder.glob(f"{seed}.rank*")}
        if verdict not in right_verdicts(actions, ends_equal=len(weights) == 1):
            wrong.append((seed, verdict, actions))
        verdicts.add(verdict)
    assert not wrong
    assert {"quiet", "failed"} <= verdicts


def right_verdicts(actions, ends_equal):
    if ends_equal:
        return {"quiet"}
    if actions.count("average") > 1:  # This may be local SGD, between two rounds.
        return {"quiet", "warned", "failed"}
    reunions = sum(action.startswith(("reload", "broadcast")) for action in actions)
    if "average" in actions or reunions > 1:
        return {"warned", "failed"}
    return {"failed"}


@pytest.mark.skipif(bool(_virtual.obstacle()), reason=str(_virtual.obstacle()))
def test_on_virtual_gpus(tmp_path):
    bugs = ["never_synced", "update_by_hand", "added_after_fully_shard"]
    chosen = " or ".join([*bugs, "healthy_ddp", "healthy_local_sgd", "nan_under_fsdp"])
    folder = with_cases(tmp_path, "replicas.py")
    session = run_pytest(folder, "replicas.py", "--dist-virtual-gpus", "-k", chosen)
    check_healthy(session)
    check_warning("nan_under_fsdp", session)
    for name in bugs:
        check_divergence(name, session)


@pytest.mark.dist(ranks=2, backend="gloo")
def test_a_compiled_step_has_the_same_graphs():
    from torch._dynamo.utils import counters

    def graphs():
        torch.compiler.reset()
        counters.clear()
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
        step = torch.compile(torch.optim.SGD(model.parameters()).step, backend="eager")
        for _ in range(2):
            model(torch.ones(2)).sum().backward()
            step()
        return counters["stats"]["unique_graphs"], counters["graph_break"].total()

    watched = graphs()
    from torch.optim import optimizer

    optimizer._global_optimizer_pre_hooks.clear()
    optimizer._global_optimizer_post_hooks.clear()
    assert watched == graphs()


@pytest.mark.dist(ranks=1, backend="gloo")
def test_a_finalizer_of_another_base_still_runs():
    freed = []

    class Closing:
        def __del__(self):
            freed.append(True)

    class Layer(nn.Identity, Closing):
        pass

    Layer()
    assert freed == [True]


def raised(world, value, group=None):
    with pytest.raises(DivergenceError) as caught:
        world.assert_replicated(value, group)
    assert caught.value.kind == "replica_divergence"
    return caught.value.culprits, " ".join(str(caught.value).split())


@pytest.mark.dist(ranks=3, backend="gloo")
def test_assert_replicated(dist_world, collectives):
    rank, same = dist_world.rank, torch.arange(600.0).view(20, 30)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model(torch.randn(4, 2) + rank)
    layouts = [same, same.T.contiguous().T, torch.cat([same, same], 1)[:, :30]]
    odd_ones = [torch.tensor(float("nan")), torch.empty(0), same.bfloat16(), same > 3, None, 0.5]
    dist_world.assert_replicated({"a": [layouts[rank], (model,)], "b": odd_ones})
    dist_world.assert_replicated(same.to_sparse())

    assert raised(dist_world, same.flip(0) if rank == 1 else same) == (
        [1],
        "rank 1 differs from the rest in value",
    )
    assert "ranks differ in value['1.running_mean']" in raised(dist_world, model.state_dict())[1]
    model.register_buffer("mask", torch.tensor(rank == 2))
    assert raised(dist_world, model) == ([2], "rank 2 differs from the rest in mask")
    reshaped = raised(dist_world, [same.view(-1) if rank else same])[1]
    assert "value[0] is float32[20, 30] on rank 0; float32[600] on ranks 1-2" in reshaped
    assert "missing on rank 0" in raised(dist_world, {"a": same} if rank else {})[1]
    assert "nothing to compare" in raised(dist_world, {})[1]
    with pytest.raises(TypeError, match=r"value\[0\] is a set"):
        dist_world.assert_replicated([set()])
    assert len(collectives) == 0


@pytest.mark.dist(ranks=4, backend="gloo")
def test_assert_replicated_on_a_mesh(dist_world):
    mesh, rank = init_device_mesh("cpu", (2, 2)), dist_world.rank
    column = torch.tensor([rank % 2])
    dist_world.assert_replicated(column, mesh.get_group(0))
    assert raised(dist_world, column, mesh.get_group(1)) == ([], "the ranks differ in value")
    dist_world.assert_replicated(torch.tensor(rank // 2), dist.new_group([2, 3]))

    dist_world.assert_replicated(DTensor.from_local(column, mesh, [Replicate(), Shard(0)]))
    assert raised(dist_world, DTensor.from_local(column, mesh, [Shard(0), Replicate()]))
    sharded = DTensor.from_local(column, mesh, [Shard(0), Shard(0)])
    assert "nothing to compare" in raised(dist_world, sharded)[1]


@pytest.mark.dist(ranks=3, backend="gloo")
@pytest.mark.xfail(raises=DivergenceError, strict=True)
def test_an_assertion_that_nobody_catches_fails_the_test(dist_world):
    dist_world.assert_replicated(torch.tensor(dist_world.rank))


@pytest.mark.dist(ranks=3, backend="gloo")
@pytest.mark.xfail(raises=DeadlockError, strict=True)
def test_an_assertion_that_a_rank_skips(dist_world):
    if dist_world.rank:
        dist_world.assert_replicated(torch.ones(1))
    dist.barrier()
