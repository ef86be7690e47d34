"""Exploring, on real ranks. `make sweep-latent_hangs` runs all the programs that this samples."""

import json
from contextlib import suppress
from pathlib import Path

import latent_hangs
import pytest
import torch
import torch.distributed as dist

from pytest_distrepro._launch.forkserver.messages import Job
from pytest_distrepro._model.spec import WorldSpec
from pytest_distrepro._rank import scratch
from pytest_distrepro._rank.bodies import Call
from pytest_distrepro._trials.explore.exploration import Exploration
from pytest_distrepro._trials.runner import quietly
from pytest_distrepro.cli import main

SAMPLE = [
    *("batch_without_labels", "expert_gets_no_tokens", "failed_save_skips_the_barrier"),
    *("stream_ends_early", "handler_saves_at_once", "nan_flag_is_reduced_first"),
    *("plan_has_one_seed", "reduced_piece_by_piece", "coins_have_one_seed", "read_is_excused"),
    *("timer_asks_for_a_save", "finds_the_file_that_it_wrote", "parameter_is_saved_by_a_hook"),
]
TRAIN = """\
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
with open(f"log{dist.get_rank()}", "a") as log:
    log.write("ran")
start = time.time()
for step in range(3):
    due = torch.tensor(time.time() - start > 1800)
    if due:
        dist.barrier()
    dist.all_reduce(torch.ones(1))
"""


@pytest.mark.parametrize("name", SAMPLE)
def test_verdict(launcher, name):
    problem, _ = latent_hangs.explore(launcher, name)
    assert problem is None


def explored(launcher, function, *args, runs=40):
    job, spec, launch = Job(Call.of(function, *args)), WorldSpec(2, explore=runs), quietly(launcher)
    exploration = Exploration(launch, job, spec, say=lambda _: None)
    exploration.run()
    return exploration.added_to(launch(spec, job)), exploration.data()


def test_more_steps_need_no_more_reruns_and_a_budget_names_what_it_left_out(launcher):
    def train(steps):
        for _ in range(steps):
            losses = [torch.randn(4).sum().item()]
            dist.all_reduce(torch.tensor(losses))

    (_, short), (_, long) = explored(launcher, train, 3), explored(launcher, train, 30)
    assert short == long
    assert (short["could_differ"], short["tried"], short["left_out"]) == (1, 1, [])
    outcome, cut = explored(launcher, train, 3, runs=1)
    assert (outcome.findings, cut["reruns"], len(cut["left_out"])) == ([], 1, 1)
    assert f"The budget left out changes at {cut['left_out'][0]}." in cut["summary"]


def skip_an_infinite_loss():
    for step in range(3):
        loss = torch.randn(4).sum() / (step != 1 or dist.get_rank() != 1)
        value = loss.item()
        if dist.get_rank() == 0:
            print(value)
        if abs(value) > 1e9:
            continue
        dist.all_reduce(loss)


def test_a_hang_that_happens_gains_its_read_and_its_branch(launcher):
    outcome, data = explored(launcher, skip_an_infinite_loss)
    (verdict,) = outcome.errors
    lines = {table.title: table.sites[0].stack[-1].code for table in verdict.sections}
    assert (verdict.kind, data) == ("missing_rank", None)
    assert lines["the read that decides it"] == "value = loss.item()"
    assert lines["the ranks parted after this line"] == "if abs(value) > 1e9:"


def skip_a_batch_that_does_not_fit():
    for step in range(3):
        with suppress(json.JSONDecodeError):  # Every rank has this one, so it explains nothing.
            json.loads("")
        try:
            if (dist.get_rank(), step) == (1, 1):
                raise torch.OutOfMemoryError("injected")
        except torch.OutOfMemoryError:
            continue
        dist.all_reduce(torch.ones(1))


def test_without_the_option_a_hang_names_what_the_odd_rank_caught(launcher):
    job = Job(Call.of(skip_a_batch_that_does_not_fit))
    (plain,) = quietly(launcher)(WorldSpec(2), job).errors
    (row,) = plain.sections[-1].sites
    assert (row.rank, row.action) == (1, "caught OutOfMemoryError")
    assert row.stack[-1].code == 'raise torch.OutOfMemoryError("injected")'
    assert "--dist-explore" in plain.message
    outcome, _ = explored(launcher, skip_a_batch_that_does_not_fit)
    assert "--dist-explore" not in outcome.report


def is_spike(value):
    return abs(value) > 1e3


def skip_a_spike():
    losses = []
    for _ in range(3):
        loss = torch.randn(4).sum()
        value = loss.item()
        if is_spike(value):
            continue
        dist.all_reduce(torch.ones(1))
        losses.append(loss.item())


def test_of_two_reads_of_a_value_the_one_that_decides_is_shown(launcher):
    outcome, _ = explored(launcher, skip_a_spike)
    (verdict,) = outcome.errors
    lines = {table.title: table.sites[0].stack[-1].code for table in verdict.sections}
    assert lines["the read that decides it"] == "value = loss.item()"
    assert lines["the ranks parted after this line"] == "if is_spike(value):"


def test_a_program_that_fails_only_while_logged_is_not_passed_in_silence(launcher):
    def train():
        dist.barrier()
        assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()

    outcome, _ = explored(launcher, train)
    assert [(each.kind, each.severity) for each in outcome.verdicts] == [("not_checked", "warning")]


@pytest.mark.usefixtures("warm_starts")
def test_a_scripts_reproducer_fails_until_the_fix(tmp_path, monkeypatch, capsys, run_warm_pytest):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(TRAIN)
    assert main(["run", "--explore", "--json", "--emit=tests", "train.py"]) == 1
    output = capsys.readouterr()
    (finding,) = json.loads(output.out)["findings"]
    assert (finding["kind"], finding["culprits"]) == ("latent_hang", [])
    assert finding["message"].startswith("if rank 1 reads a later time at train.py:7, ")
    assert "test_train_latent_hang.py  confirmed" in output.err
    if not scratch.obstacle():  # Or the reproducer could resume from what a run has left.
        assert not Path("log0").exists()
        assert main(["run", "--explore", "train.py"]) == 1
        assert Path("log0").read_text() == "ran"

    Path("train.py").write_text(
        TRAIN.replace("    if due:", "    dist.broadcast(due, 0)\n    if due:")
    )
    session = run_warm_pytest(tmp_path, "tests")
    assert session.status == 0, session.output
    assert "could differ between ranks; tried" in session.output


@pytest.mark.parametrize("options", ["--explore-runs=3", "--explore --explore-runs=0"])
def test_a_bad_budget_is_refused(options, capsys):
    assert main(["run", *options.split(), __file__]) == 2
    assert "--explore-runs" in capsys.readouterr().err
