"""What earlier releases wrote still runs. See the README beside the files."""

import json
import shutil
import subprocess
import sys

import pytest
from folders import DATA
from sessions import run_pytest

from pytest_distrepro import _virtual

STORED = DATA / "version_1" / "project"
FAILURES = {
    "test_fixtures_missing_rank": ("missing_rank", [1]),
    "test_parameters_collective_mismatch[dtype0]": ("collective_mismatch", [2]),
    "test_given_rank_error": ("rank_error", [1]),
    "test_dist_run_p2p_deadlock": ("p2p_deadlock", []),
    "test_own_error_collective_mismatch": ("collective_mismatch", [2]),
    "test_stall_stall": ("stall", [1]),
    "test_injected_rank_crash": ("rank_crash", [1]),
    "test_lora_unit_imbalance_r1_on_2_ranks": ("unit_imbalance", []),
    "test_lora_transport_stall_r2_on_2_ranks": ("transport_stall", []),
}
SEARCH = [
    *("--backend=gloo", "--grid", "--ranks=2", "--depth=1", "--targets=attn", "--r=1,2"),
    *("--seed=7", "--inject=stall op=reduce_scatter numel=448", "--out=search"),
]


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(STORED, tmp_path / "project")


def test_reproducers_fail_as_they_did(project, run_warm_pytest):
    (stalling,) = project.glob("search/*transport_stall*.py")
    # Its timeout is waited out.
    stalling.write_text(stalling.read_text().replace("timeout=60", "timeout=2"))
    session = run_warm_pytest(project, "--strict-markers", "emitted", "search")
    first = {name: entry["findings"][0] for name, entry in session.entries.items()}
    verdicts = {name: (finding["kind"], finding["culprits"]) for name, finding in first.items()}
    assert verdicts == FAILURES, session.output
    assert {result.outcome for result in session.results.values()} == {"failed"}
    assert "size 2 is too large" in session["test_given_rank_error"].text


def test_a_journal_resumes_without_running_a_case_again(project, tmp_path):
    # A journal belongs to one build of torch. With only its version here, no rank could start.
    stand_in = tmp_path / "packages" / "torch"
    stand_in.mkdir(parents=True)
    (stand_in / "__init__.py").touch()
    (stand_in / "version.py").write_text("__version__ = '2.14.1+cu130'\ncuda = '13.0'\n")
    (journal,) = project.glob("search/*.jsonl")
    before = journal.read_text()

    code = "import sys; from pytest_distrepro.cli import main; sys.exit(main())"
    done = subprocess.run(
        [sys.executable, "-c", code, "search", *SEARCH, "--no-reproducers", "--json"],
        cwd=project,
        env={"PYTHONPATH": str(stand_in.parent)},  # NCCL's variables would make it another search.
        capture_output=True,
        text=True,
        timeout=300,
    )

    assert (done.returncode, "resuming after 2 runs" in done.stderr) == (1, True), done.stderr
    assert journal.read_text() == before + '\n{"type":"finished"}'
    found, stored = json.loads(done.stdout), json.loads((STORED / "search.json").read_text())
    assert found.keys() >= stored.keys()
    for field in ("version", "mode", "backend", "seed", "complete", "injected", "environment"):
        assert found[field] == stored[field]
    for field in ("rows", "failures", "separating"):
        assert len(found[field]) == len(stored[field]) > 0
        for now, then in zip(found[field], stored[field], strict=True):
            assert now.items() >= then.items()


@pytest.mark.skipif(bool(_virtual.obstacle()), reason=str(_virtual.obstacle()))
def test_reproducers_of_the_later_release_fail_as_they_did(tmp_path):
    project = shutil.copytree(DATA / "release_c4b9ae7", tmp_path / "project")
    session = run_pytest(project, "--dist-virtual-gpus", "search", "emitted")
    kinds = [entry["findings"][0]["kind"] for entry in session.entries.values()]
    assert kinds == ["missing_rank"] * 2, session.output
