"""`distrepro search` on real gloo ranks. The searches share one launcher, to start torch once."""

import json
import shutil
import subprocess
import sys

import pytest
from sessions import users_environment

from pytest_distrepro._commands import search as command
from pytest_distrepro._launch.launcher import Launcher
from pytest_distrepro._trials.runner import Runner
from pytest_distrepro.cli import main

pytestmark = pytest.mark.usefixtures("warm_starts")

SMALL = ("--ranks=2", "--depth=1", "--targets=attn")
# On 2 ranks a block's reduce-scatter has 352, 448, 800, 896 and 1248 elements for r from 1 to 5.
STALL = "--inject=stall op=reduce_scatter numel=448..800"


@pytest.fixture(scope="module")
def launcher():
    with Launcher() as shared:
        yield shared


@pytest.fixture
def search(launcher, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "launch", lambda work, multinode: work(launcher))

    def run(*arguments):
        status = main(["search", "--backend=gloo", "--report=found.json", *arguments])
        output = capsys.readouterr()
        assert status != 2, output.err
        return status, json.loads((tmp_path / "found.json").read_text()), output

    return run


def test_a_search_finds_shrinks_and_reproduces_each_bug(search, tmp_path):
    status, found, output = search("--routing=off,adapter", "--examples=1", "--report=page.html")

    assert status == 1
    least = "LoraCase(r=1, targets=('attn',), world_size=2, depth=1"
    assert {each["outcome"]: each["case"] for each in found["failures"]} == {
        "imbalanced": f"{least})",
        "mismatch": f"{least}, routing='adapter')",
    }
    separating = {(each["outcome"], each["axis"]) for each in found["separating"]}
    assert separating == {
        ("mismatch", "routing"),
        ("imbalanced", "reshard_after_forward"),
        ("imbalanced", "keep_frozen_gathered"),
    }
    assert [each["confirmed"] for each in found["reproducers"]] == [True] * 4, output.out
    assert "mismatch with adapter," in output.out
    assert "imbalanced" in (tmp_path / "page.html").read_text()
    assert {path.name for path in tmp_path.iterdir()} == {
        "distrepro-search",
        "found.json",
        "page.html",
    }

    clean = tmp_path / "clean"
    clean.mkdir()
    script = shutil.copy(tmp_path / "distrepro-search/lora_unit_imbalance_r1_on_2_ranks.py", clean)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    done = subprocess.run(
        [*torchrun, "--standalone", "--local-addr=127.0.0.1", script],
        cwd=clean,
        env=users_environment(GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0"),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode != 0
    assert "no reduce-scatter: ['norm, output', 'tok_embeddings']" in done.stderr


def test_an_interrupted_boundary_search_resumes_to_both_edges(search, monkeypatch):
    arguments = (*SMALL, STALL, "--boundary=r", "--r=1..4", "--repeat=2", "--no-reproducers")
    run, ran = Runner.run, []

    def interrupted_once(runner, trial):
        ran.append(trial.subject.r)
        if len(ran) == 3:
            raise KeyboardInterrupt
        return run(runner, trial)

    monkeypatch.setattr(Runner, "run", interrupted_once)
    status, found, output = search(*arguments)
    assert (status, found["complete"]) == (130, False)
    assert [row["outcome"] for row in found["rows"]] == ["imbalanced", "hang"]
    assert "Run the same command to resume" in output.out

    status, found, output = search(*arguments)
    assert (status, found["complete"], ran[3:]) == (1, True, [3, 4, 1, 2, 3, 4])
    assert [row["numel"] for row in found["rows"]] == [352, 448, 800, 896]
    assert "Edge: r=1 imbalanced (2 of 2), r=2 hang (2 of 2)." in output.out
    assert "Edge: r=3 hang (2 of 2), r=4 imbalanced (2 of 2)." in output.out
    assert "Not monotone" in output.out
    assert "hang (transport_stall, injected), first at LoraCase(r=2," in output.out


def test_a_grid_lists_what_its_budget_left_out(search):
    arguments = (*SMALL, STALL, "--grid", "--r=1,5", "--allow-frozen", "--budget=1e-9", "--json")
    status, found, output = search(*arguments)
    assert (status, json.loads(output.out)) == (1, found)
    assert [row["outcome"] for row in found["rows"]] == ["pass", "not run"]
    assert "nothing was in fact injected" in " ".join(found["notes"])


def test_a_killed_rank_is_a_crash(search):
    _, found, _ = search(*SMALL, "--grid", "--inject=kill ranks=1 at=2", "--no-reproducers")
    assert [row["outcome"] for row in found["rows"]] == ["crash"]


def test_a_simulated_grid_gives_real_sizes_and_says_that_it_is_simulated(search):
    model = ("--model=agpt-2b", "--depth=1", "--ranks=24", "--r=17")
    _, found, output = search(*model, "--grid", "--backend=fake", "--no-reproducers")
    assert [(row["outcome"], row["numel"]) for row in found["rows"]] == [("imbalanced", 1056864)]
    assert "Simulated" in output.out
