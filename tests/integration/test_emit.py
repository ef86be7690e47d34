"""`--dist-emit` on a user's project: the files fail from a clean folder, and pass after the fix."""

import shutil
import subprocess
import sys

import pytest
from folders import CASES

KINDS = {
    "test_fixtures_missing_rank": "missing_rank",
    "test_parameters_rank_error": "rank_error",
    "test_given_rank_error": "rank_error",
    "test_given_missing_rank": "missing_rank",
    "test_method_missing_rank": "missing_rank",
    "test_unittest_missing_rank": "missing_rank",
    "test_dist_run_missing_rank": "missing_rank",
    "test_drawing_as_it_goes_missing_rank": "missing_rank",
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return shutil.copytree(CASES / "emit", tmp_path_factory.mktemp("emit") / "project")


@pytest.fixture(scope="module")
def emitting(project, run_warm_pytest):
    return run_warm_pytest(project, "--dist-emit=../emitted", "--dist-ranks=3", "--dist-seed=5")


@pytest.fixture(scope="module")
def clean(project, emitting, tmp_path_factory):
    """The emitted folder, in a colleague's copy of all that the author has."""
    return shutil.copytree(project.parent, tmp_path_factory.mktemp("clean") / "a") / "emitted"


def by_function(session):
    return {name.partition("[")[0]: entry for name, entry in session.entries.items()}


def test_each_distinct_failure_gets_a_file(clean, emitting):
    expected = {name.replace("test_", "test_user_", 1) + ".py" for name in KINDS}
    assert {path.name for path in clean.glob("*.py")} == expected, emitting.output


def test_no_file_holds_the_authors_folders(project, clean):
    for path in clean.glob("*.py"):
        assert str(project.parent) not in path.read_text()
        assert sys.prefix not in path.read_text()


def test_files_are_run_before_they_are_called_confirmed(emitting):
    for kind in ("rank_error", "missing_rank"):
        assert f"test_user_given_{kind}.py  confirmed: it fails with {kind}" in emitting.output


def test_a_value_without_source_is_named(emitting):
    assert "'lock' cannot be written as source: it is or holds an instance of" in emitting.output


def test_the_world_and_the_example_are_pinned(clean):
    text = (clean / "test_user_fixtures_missing_rank.py").read_text()
    for pinned in (
        "ranks=3",
        'backend="gloo"',
        "seed=5",
        "jitter=1",
        "GLOO_FLAVOUR",
        "faults.delay(",
    ):
        assert pinned in text
    assert "never joins" in text
    assert "Written with pytest-distrepro" in text
    text = (clean / "test_user_given_missing_rank.py").read_text()
    assert "shape=ORIGINAL.module.Shape(rows=3" in text
    assert "skipif" not in (clean / "test_user_method_missing_rank.py").read_text()


@pytest.mark.parametrize("command", [("check", "--extend-select=I,E501,PT"), ("format", "--diff")])
def test_files_are_ruff_clean(clean, command):
    # A long path is one word, which ruff excuses.
    done = subprocess.run(
        [sys.executable, "-m", "ruff", *command, "--isolated", "--no-cache"],
        cwd=clean,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout


def test_files_fail_from_a_clean_folder_until_the_bug_is_fixed(clean, run_warm_pytest):
    project = clean.parent / "project"
    broken = run_warm_pytest(
        clean, "-p", "no:cacheprovider", "--strict-markers", "--dist-emit=again"
    )
    kinds = {name: entry["findings"][0]["kind"] for name, entry in by_function(broken).items()}
    assert kinds == KINDS, broken.output
    assert "ValueError: out of range" in broken["test_given_rank_error"].text
    assert not (clean / "again").exists()

    trainer = project / "src" / "emit_trainer.py"
    trainer.write_text(trainer.read_text().replace("BROKEN = True", "BROKEN = False"))
    fixed = run_warm_pytest(clean)
    outcomes = {name: entry["outcome"] for name, entry in by_function(fixed).items()}
    assert outcomes == dict.fromkeys(KINDS, "passed"), fixed.output
