"""`distrepro run --repeat`, interventions and scratch files, on real ranks."""

import json
import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from pytest_distrepro._launch.forkserver.messages import Job
from pytest_distrepro._launch.results import results_of
from pytest_distrepro._model.spec import WorldSpec
from pytest_distrepro._rank import scratch
from pytest_distrepro._rank.bodies import Call, Script
from pytest_distrepro._trials.runner import Runner, Trial, quietly
from pytest_distrepro.cli import main

TRAIN = """\
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 0 or os.environ.get("DISTREPRO_TRIAL") != "8":
    dist.all_reduce(torch.ones(1))
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(TRAIN)
    return tmp_path / "train.py"


@pytest.mark.usefixtures("warm_starts", "script")
def test_a_repeated_script_fails_with_its_one_failure_and_reproduces_it(capsys):
    assert main(["run", "--json", "--repeat=3", "--seed=7", "--emit=tests", "train.py"]) == 1
    output = capsys.readouterr()
    found = json.loads(output.out)
    assert found["findings"][0]["kind"] == "missing_rank"
    (rate,) = found["repeats"]
    assert (rate["runs"], rate["hangs"], rate["failing_seeds"]) == (3, 1, [8])
    assert rate["summary"].endswith("; with --seed 8")
    assert "distrepro: hang       seed 8\n" in output.err
    assert "test_train_missing_rank.py  confirmed" in output.err


def test_an_intervention_changes_one_run_and_reports_from_a_rank_that_hangs(launcher, script):
    class UnluckySeed:
        @contextmanager
        def applied_to(self, rank):
            rank.note("changed", rank.world.rank)
            with mock.patch.dict(os.environ, DISTREPRO_TRIAL="8"):
                yield

    runner = Runner(quietly(launcher))
    job, spec = Job(Script(script, ())), WorldSpec(2, init=False)
    record, outcome = runner.run(Trial("unlucky", job, spec, (UnluckySeed(),)))
    assert (record.result, outcome.noted("changed")) == ("hang", [(0, 0), (1, 1)])
    assert runner.run(Trial("plain", job, spec))[0].result == "pass"


@pytest.mark.skipif(bool(scratch.obstacle()), reason="needs overlays")
def test_ranks_in_scratch_see_each_others_writes_and_leave_none(launcher, tmp_path, monkeypatch):
    def change_files():
        if dist.get_rank() == 1:
            Path("data/old").unlink()
            Path("data").rename("moved")
            with Path("log").open("a") as log:
                log.write(" more")
            torch.save(1, tmp_path / "checkpoint")
        dist.barrier()
        return sorted(map(str, Path().rglob("*"))), Path("log").read_text()

    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/old").touch()
    Path("log").write_text("start")
    for _ in range(2):
        outcome = launcher.run(WorldSpec(2, scratch=True), Job(Call.of(change_files)))
        assert results_of(outcome).values == [(["checkpoint", "log", "moved"], "start more")] * 2
        assert sorted(map(str, Path().rglob("*"))) == ["data", "data/old", "log"]
        assert Path("log").read_text() == "start"
