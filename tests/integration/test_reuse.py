"""--dist-reuse: which tests share their ranks, and what the later ones see of the earlier."""

from itertools import groupby

import pytest
from sessions import run_pytest, with_cases

from pytest_distrepro import _virtual

SECOND_MODULE = """
import os, random, pytest
from test_reused import total, world

random.seed(3)

@pytest.mark.dist(ranks=3)
def test_in_another_module(world):
    assert random.random() == random.Random(3).random()
    assert total(world) == 3

def test_dist_run(dist_run):
    first, second = (dist_run(os.getpid, ranks=3).values for _ in range(2))
    assert first != second, "the same ranks"
"""
# Each list ran on ranks of its own.
SHARING = [
    [
        *("test_meddles", "test_sees_nothing_of_it", "test_groups[0]", "test_groups[1]"),
        *("test_fsdp[0]", "test_fsdp[1]", "test_joins_by_itself", "test_destroys_the_group"),
        *("test_given", "test_given", "test_given", "test_hangs"),
    ],
    ["test_raises_on_fresh_ranks"],
    ["test_fails_in_the_controller"],
    ["test_leaves[thread]"],
    ["test_leaves[child]"],
    ["test_leaves[setting]"],
    ["test_leaves[global]"],
    ["test_leaves[patch]"],
    ["test_leaves[handler]"],
    ["test_breaks_the_handover"],
    ["test_after_a_broken_handover"],
    ["test_another_size", "test_in_another_module"],
]
FAILING = {
    "test_hangs",
    "test_raises_on_fresh_ranks",
    "test_fails_in_the_controller",
    "test_dist_run",
}


def project(folder):
    (folder / "test_second.py").write_text(SECOND_MODULE)
    (folder / "pytest.ini").write_text("[pytest]\ndist_reuse = true\n")
    return with_cases(folder, "test_reused.py")


def sharing(session, rank):
    lines = (session.folder / f"rank{rank}.txt").read_text().splitlines()
    by_process = groupby(map(str.split, lines), key=lambda line: line[1])
    return [[name for name, _ in tests] for _, tests in by_process]


def failing(session):
    return {name for name, result in session.results.items() if result.outcome != "passed"}


@pytest.fixture(scope="module")
def session(tmp_path_factory, run_warm_pytest):
    return run_warm_pytest(project(tmp_path_factory.mktemp("reuse")), "--dist-backend=gloo")


def test_a_test_on_reused_ranks_ends_as_on_fresh_ones(session):
    assert failing(session) == FAILING, session.output
    (finding,) = session.entries["test_hangs"]["findings"]
    assert (finding["kind"], finding["proven"]) == ("missing_rank", True)
    assert "collective #1" in finding["message"]


@pytest.mark.parametrize("rank", [0, 1])
def test_only_a_clean_pass_hands_its_ranks_on(session, rank):
    assert sharing(session, rank) == SHARING


def test_a_failure_says_whether_its_ranks_were_reused(session):
    assert "These ranks were reused" in session["test_hangs"].text
    assert "reused" not in session["test_raises_on_fresh_ranks"].text.replace("test_reused", "")
    assert session.entries["test_hangs"]["reused"]
    assert not session.entries["test_raises_on_fresh_ranks"]["reused"]
    assert "These ranks were reused" in session.output.partition("the same ranks")[2]


def test_faults_stay_with_their_test(session):
    assert session.entries["test_meddles"]["injected"]
    assert not session.entries["test_sees_nothing_of_it"]["injected"]


def test_each_example_reaches_ranks_that_differ_in_their_seeds(session):
    first, second = (
        [line.split() for line in (session.folder / f"examples{rank}").read_text().splitlines()]
        for rank in range(2)
    )
    assert len({number for number, _ in first}) == 3
    assert first[0][1] != second[0][1]


def test_the_summary_says_what_kept_ranks_from_being_reused(session):
    for what in (
        *("left threads running", "left child processes", "registered an atexit handler"),
        *("changed anomaly detection", "changed the globals of test_reused"),
        "patched Linear.forward",
    ):
        assert f"ranks were not reused after a test that {what}" in session.output
    assert (session.folder / "exited0").exists()


@pytest.mark.slow
def test_on_virtual_gpus(tmp_path):
    if reason := _virtual.obstacle():
        pytest.skip(reason)
    names = {name.partition("[")[0] for name in SHARING[0]}
    session = run_pytest(project(tmp_path), "--dist-virtual-gpus", "-k", " or ".join(names))
    assert failing(session) == {"test_hangs"}, session.output
    assert session.entries["test_hangs"]["backend"] == "nccl"
    own_gpu = SHARING[0].index("test_joins_by_itself")  # It gets fresh ranks, and hands them on.
    assert sharing(session, 0) == [SHARING[0][:own_gpu], SHARING[0][own_gpu:]]


SETS_ITS_DEVICE = """
import pytest, torch

@pytest.mark.dist(ranks=2, backend="nccl", init=False)
@pytest.mark.parametrize("turn", range(2))
def test_starts_on_the_first_card(turn, dist_world):
    assert not torch.cuda.is_initialized()
    torch.cuda.set_device(dist_world.rank)
    torch.distributed.init_process_group("nccl")
    torch.distributed.all_reduce(torch.ones(1, device="cuda"))
"""


def test_a_chosen_gpu_never_reaches_a_test_that_should_choose_its_own(tmp_path):
    if reason := _virtual.obstacle():
        pytest.skip(reason)
    (tmp_path / "test_device.py").write_text(SETS_ITS_DEVICE)
    session = run_pytest(tmp_path, "--dist-reuse", "--dist-virtual-gpus")
    assert [entry["outcome"] for entry in session.entries.values()] == ["passed"] * 2
