"""`--dist-repeat` and `--dist-arm`."""

import pytest

TESTS = """
import os, pathlib, pytest, torch.distributed as dist
from pytest_distrepro import faults

@pytest.mark.dist(timeout=2, faults=[faults.stall(when_env={"NCCL_NET": None})])
def test_plugin_fault():
    dist.barrier()

@pytest.mark.dist(ranks=1)
def test_fails_once():
    with open("order.txt", "a") as file:
        file.write(os.environ.get("NCCL_NET", "-") + " ")
    assert len(pathlib.Path("order.txt").read_text().split()) != 3

@pytest.mark.dist(ranks=1)
def test_skips_under_the_arm():
    if "NCCL_NET" in os.environ:
        pytest.skip()

@pytest.mark.dist(ranks=2)
def test_notes_its_template():
    with open("templates.txt", "a") as file:
        file.write(f"{os.getppid()} ")

@pytest.mark.dist(ranks=1)
def test_overrides_the_arm():
    os.environ["NCCL_NET"] = "IB"
"""


@pytest.fixture(scope="module")
def session(tmp_path_factory, run_warm_pytest):
    folder = tmp_path_factory.mktemp("experiments")
    (folder / "test_flaky.py").write_text(TESTS)
    options = "--dist-repeat=3", "--dist-arm=socket:NCCL_NET=Socket", "--dist-seed=100"
    return run_warm_pytest(folder, *options)


def test_a_fault_that_depends_on_a_variable(session):
    baseline, arm = session.entries["test_plugin_fault"]["repeats"]
    assert (baseline["hangs"], baseline["runs"], arm["hangs"], arm["runs"]) == (3, 3, 0, 3)
    assert baseline["interval"] == pytest.approx([0.025 ** (1 / 3), 1])
    assert arm["interval"] == pytest.approx([0, 1 - 0.025 ** (1 / 3)])
    assert arm["p_value"] == pytest.approx(2 / 20)
    assert "baseline: hung in 3 of 3 (95% interval 29.2% to 100.0%)" in session.output
    assert "p = 0.1 against the baseline; that is no proof of health" in session.output


def test_arms_take_turns_and_one_baseline_failure_fails_the_test(session):
    assert (session.folder / "order.txt").read_text().split() == ["-", "Socket"] * 3
    assert session["test_fails_once"].outcome == "failed"
    assert session.entries["test_fails_once"]["seed"] == 101
    assert "failed in 1 of 3, 0 by hanging" in session.output


def test_an_arm_that_did_not_take_effect_is_an_error(session):
    assert "did not take effect: rank 0 had NCCL_NET=IB" in session["test_overrides_the_arm"].text


def test_an_arm_that_skips_is_still_listed(session):
    assert "socket: never ran (3 skipped)" in session.output


def test_no_two_repeats_fork_from_one_template(session):
    assert len(set((session.folder / "templates.txt").read_text().split())) == 3 * 2
