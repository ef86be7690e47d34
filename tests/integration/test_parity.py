"""N ranks that train another model than one rank are found, with the cause. Look-alikes pass."""

import json
from pathlib import Path

import pytest
from sessions import with_cases

from pytest_distrepro.cli import main

# The headline's start and end, and words of the cause.
BUGS = {
    "summed": ("at step 1, the gradients", "all 6 parameters", "2.0 times as long, in the same"),
    "scale_hidden_by_clipping": ("at step 1, the gradients", "", "gradients before clipping"),
    "two_percent": ("at step 1, the gradients", "all 6 parameters", "about 1.02 times as long"),
    "clipped_by_a_shard": ("at step 1, the gradients", "all 6 parameters", "The losses agree"),
    "schedule_by_rank": ("at step 2, the updates", "", "0.0081 on 2 ranks, and 0.009 on one"),
    "mean_of_means_from_a_loader": ("at step", "all 6 parameters", "was fed the samples"),
    "mean_of_means_in_bfloat16": ("at step 1, the gradients", "", "may be rounding or the fault"),
    "own_inputs_with_a_summed_loss": ("at step 1", "all 6 parameters", "an extra division by 2"),
    "no_sampler": ("at step 1, the gradients", "", "repeat each other's samples"),
    "untied": ("at step 1", ": 0.weight", "0.weight and 2.weight are one tensor"),
    "adapter_left_out": ("at step 1", ": b", "The losses agree"),
    "input_gradient_not_reduced": ("at step 1", "first.weight, first.bias", "before fused differ"),
    "batch_norm": ("at step 1, the gradients", "", "Use SyncBatchNorm"),
}
# Words of what was done.
HEALTHY = {
    "hand_sharded": "All 2 ranks computed on the same samples",
    "shards_drawn_by_each_rank": "The starting weights differed",
    "sequence_parallel": "122 trained elements",
    "renumbered_stages": "108 trained elements",
    "flat_zero": "186 trained elements",
    "meta_init_in_bfloat16": "The starting weights differed",
    "fsdp_and_tensor_parallel": "4 ranks train as one does",
    "fsdp1_with_original_parameters": "Dropout was switched off",
    "batch_size_for_each_device": "over 6 steps. The one rank was fed",
    "accumulation_in_a_closure": "over 4 steps. The one rank was fed",
    "optimizer_that_reduces": "only its updates were compared",
    "own_random_inputs": "was called with the 2 ranks' inputs",
    "steps_in_backward": "over 3 steps",
}
UNCHECKED = {
    "own_random_batches": "not checked: the ranks computed on samples that the one rank did not",
    "own_random_targets": "not checked: the ranks computed on samples that the one rank did not",
    "noise_in_the_forward_pass": "not checked: the forward pass draws other random numbers",
    "random_weights_in_the_loss": "not checked: the forward pass draws other random numbers",
    "same_samples": "only partly checked: all 2 data-parallel ranks had the same samples",
    "same_samples_in_one_unit": "all 2 data-parallel ranks had the same samples",
    "needs_two_ranks": "It ended with: AssertionError: this needs two ranks",
}
SCRIPT = """
import sys
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
weight = torch.randn(4, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
for _ in range(int(sys.argv[1])):
    optimizer.zero_grad()
    (torch.randn(8, 4)[rank::size] @ weight).square().mean().backward()
    dist.all_reduce(weight.grad)
    weight.grad /= size if sys.argv[2] == "mean" else 1
    optimizer.step()
dist.barrier()
"""


@pytest.fixture(scope="module")
def session(tmp_path_factory, run_warm_pytest):
    folder = with_cases(tmp_path_factory.mktemp("parity"), "parity.py")
    options = "--dist-parity", "--dist-artifacts=kept", "--dist-report=page.html"
    return run_warm_pytest(folder, "parity.py", "--dist-backend=gloo", *options)


def only_finding(name, session):
    findings = session.entries[f"test_{name}"]["findings"]
    (finding,) = (each for each in findings if each["kind"] != "replica_divergence")
    return finding, " ".join(finding["message"].split())


@pytest.mark.parametrize("name", BUGS)
def test_bug(name, session):
    start, end, cause = BUGS[name]
    finding, message = only_finding(name, session)
    assert session[f"test_{name}"].text.startswith(f"ParityError: {start}")
    assert (finding["kind"], finding["proven"]) == ("parity_mismatch", True)
    assert finding["message"].partition("\n")[0].endswith(end)
    assert cause in message
    assert ".backward()" in message
    assert "optimizer.step()" in message


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy(name, session):
    entry = session.entries[f"test_healthy_{name}"]
    assert (entry["outcome"], entry["findings"]) == ("passed", [])
    assert entry["parity"]["compared_elements"] == entry["parity"]["trained_elements"] > 0
    assert HEALTHY[name] in entry["parity"]["summary"]
    assert entry["parity"]["summary"] in session.output


@pytest.mark.parametrize("name", UNCHECKED)
def test_what_cannot_be_compared_warns(name, session):
    finding, message = only_finding(f"unchecked_{name}", session)
    assert (session[f"test_unchecked_{name}"].outcome, finding["kind"]) == ("passed", "not_checked")
    assert UNCHECKED[name] in message


def test_no_step_is_passed_over_unless_parity_is_required(session):
    assert session.entries["test_without_a_step"]["findings"] == []
    assert "1 test was passed over" in session.output
    assert "takes no optimizer step" in session["test_required_without_a_step"].text
    assert session["test_required_without_a_step"].outcome == "failed"


def test_the_comparison_is_kept_and_drawn(session, capsys, monkeypatch):
    monkeypatch.chdir(session.folder)
    (kept,) = Path("kept").glob("*test_summed*")
    assert main(["explain", "--json", str(kept)]) == 1
    (explained,) = json.loads(capsys.readouterr().out)["findings"]
    assert explained["message"] == only_finding("summed", session)[0]["message"]
    assert "dist.all_reduce(parameter.grad)" in explained["message"]
    page = Path("page.html").read_text()
    assert '<td class="level-4" title="differs by 100%' in page
    assert "<th>first.weight</th>" in page


def test_run_parity(tmp_path, monkeypatch, capsys, warm_starts):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(SCRIPT)
    assert main(["run", "--parity", "train.py", "20", "mean"]) == 0
    assert "compared 100% of 4 trained elements, over 8 steps" in capsys.readouterr().out
    assert main(["run", "--parity", "train.py", "0", "mean"]) == 2
    assert "takes no optimizer step" in capsys.readouterr().err

    assert main(["run", "--parity", "--emit=repros", "train.py", "2", "sum"]) == 1
    output = capsys.readouterr().out
    assert "a sum in place of a mean" in output
    assert "confirmed" in output
    assert "NOT confirmed" not in output
    (written,) = Path("repros").glob("test_*.py")
    assert "parity=True" in written.read_text()
