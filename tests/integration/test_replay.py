"""`distrepro replay`: the scripts are run on real ranks, and must fail as the recording did."""

import ast
import json
import subprocess
import sysconfig
from pathlib import Path

import pytest
from folders import CASES, DATA
from sessions import users_environment

from pytest_distrepro._launch.forkserver.messages import Job
from pytest_distrepro._launch.launcher import Launcher
from pytest_distrepro._model.run import Run
from pytest_distrepro._model.spec import WorldSpec
from pytest_distrepro._rank.bodies import Script
from pytest_distrepro._report.artifacts import keep_artifacts
from pytest_distrepro.cli import main

pytestmark = pytest.mark.usefixtures("warm_starts")

BUGS = {
    "extra_metric": ("missing_rank", [0]),
    "other_reduce_op": ("collective_mismatch", [2]),
    "other_dtype": ("collective_mismatch", [0]),
    "wrong_splits": ("collective_mismatch", [1]),
    "crossed_groups": ("group_cycle", []),
    "skipped_group": ("group_creation", [2]),
    "ring_sends_first": ("p2p_deadlock", []),
    "dropped_handle": ("p2p_deadlock", [0]),
    "short_send": ("p2p_mismatch", [0]),
    "long_send_to_any_source": ("p2p_mismatch", []),
    "destroys_early": ("p2p_hang_after_abort", [1]),
    "blocked_loader": ("stall", [3]),
    "killed": ("rank_crash", [1]),
    "raises": ("rank_error", [2]),
}


@pytest.fixture(scope="module")
def run_script():
    with Launcher() as launcher:

        def run(path, *arguments, ranks=4, timeout=60):
            spec = WorldSpec(ranks, init=False, timeout=timeout)
            return launcher.run(spec, Job(Script(path, arguments)), lambda *_: None)

        yield run


@pytest.fixture
def replay(tmp_path, capsys):
    def write(source, *options):
        if isinstance(source, Run):
            source = keep_artifacts(tmp_path, "recorded", source, [])
        path = tmp_path / f"replay_{len(list(tmp_path.iterdir()))}.py"
        assert main(["replay", "--json", str(source), "--out", str(path), *options]) == 0
        return path, json.loads(capsys.readouterr().out)

    return write


def verdict(outcome):
    assert outcome.errors
    return outcome.errors[0].kind.value, list(outcome.errors[0].culprits)


@pytest.mark.parametrize("name", BUGS)
def test_a_replay_fails_as_its_artifact_did(name, run_script, replay):
    timeout = 2 if name == "blocked_loader" else 60
    recorded = run_script(CASES / "replayed.py", name, timeout=timeout)
    assert verdict(recorded) == BUGS[name]
    path, result = replay(recorded.run)
    assert verdict(run_script(path, timeout=timeout)) == BUGS[name]
    assert tuple(result["expected"].values()) == BUGS[name]
    assert "zeros(16)" not in result["script"]
    if name == "dropped_handle":  # Or the receive would race with the freeing of the handle.
        calls = [result["script"].index(f"dist.{call}(") for call in ("isend", "barrier", "recv")]
        assert calls == sorted(calls)


def test_a_replay_of_dumps_fails_under_distrepro_run(replay):
    path, result = replay(DATA / "gloo_dumps")
    command = [Path(sysconfig.get_path("scripts"), "distrepro"), "run", "--json", "--ranks=4", path]
    done = subprocess.run(command, capture_output=True, env=users_environment(), timeout=300)
    finding = json.loads(done.stdout)["findings"][0]
    assert (done.returncode, finding["kind"], finding["culprits"]) == (
        1,
        "collective_mismatch",
        [2],
    )
    assert result["calls"] == 4
    assert "# The dump did not record: reduce ops" in result["script"]
    assert "# A replay cannot keep" in result["script"]
    imports = [n for n in ast.walk(ast.parse(result["script"])) if isinstance(n, ast.Import)]
    assert {node.names[0].name for node in imports} == {"os", "torch", "torch.distributed"}


def test_a_replay_from_the_first_release_still_fails(run_script):
    outcome = run_script(DATA / "version_1" / "project" / "replay.py", ranks=3)
    assert verdict(outcome) == ("collective_mismatch", [2])


def test_whole_keeps_the_lead_up(run_script, replay):
    path, result = replay(DATA / "gloo_dumps", "--whole")
    assert result["calls"] > 12
    assert verdict(run_script(path)) == ("collective_mismatch", [2])


def test_every_op_is_reissued_as_recorded_and_loops_fold(run_script, replay):
    def calls(outcome):
        assert not outcome.errors, outcome.report
        fields = "op group numel_in numel_out dtype reduce_op root peer tag splits batched"
        return [
            [[getattr(record, name) for name in fields.split()] for record in log.records]
            for log in outcome.run.ranks
        ]

    recorded = run_script(CASES / "replayed.py", "every_op")
    path, result = replay(recorded.run)
    assert calls(run_script(path)) == calls(recorded)
    loops = [
        line for line in result["script"].splitlines() if line.endswith("):") and "for" in line
    ]
    assert loops == ["for _ in range(20):", "for _ in range(3):", "    for _ in range(5):"]


def test_a_handle_that_died_in_good_time_makes_no_fault(run_script, replay):
    path, result = replay(run_script(CASES / "replayed.py", "send_held_through_a_barrier").run)
    assert (result["recorded"], result["expected"]) == (None, None)
    assert run_script(path).findings == []


def stuck_log(path, *calls):
    path.write_text(
        "".join(
            f"[rank{rank}]:[E ProcessGroupNCCL.cpp:1] [PG ID 1 PG GUID {group} Rank {place}]"
            f" Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5, OpType={op},"
            f" NumelIn={numel_in}, NumelOut={numel_out}, Timeout(ms)=1000)\n"
            for rank, group, place, op, numel_in, numel_out in calls
        )
    )
    return path


def test_a_rank_keeps_its_own_stuck_call(replay, run_script, tmp_path):
    scatters = [(rank, 3, rank // 2, "_REDUCE_SCATTER_BASE", 400, 200) for rank in (0, 2)]
    path, result = replay(stuck_log(tmp_path / "log", *scatters, (1, 1, 1, "ALLREDUCE", 64, 64)))
    assert "3 of its 3 calls" in result["notes"][0]
    assert "if rank == 1:\n    dist.all_reduce(zeros(64)" in result["script"]
    assert "else:\n    reduce_scatter(zeros(200), zeros(400)" in result["script"]
    assert verdict(run_script(path, ranks=3)) == tuple(result["expected"].values())
