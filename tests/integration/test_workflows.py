import json
import subprocess
import sys

import pytest
from folders import ROOT


def entry(outcome="passed", backend="nccl", nccl="2.30.7", **fields):
    return {
        "nodeid": "test_a",
        "outcome": outcome,
        "backend": backend,
        "ranks": backend and 2,
        "findings": [],
        "environments": [{"nccl": nccl}],
        **fields,
    }


def summary(folder, tests, *options):
    if tests is not None:
        (folder / "report.json").write_text(json.dumps({"tests": tests}))
    command = [sys.executable, "-S", ROOT / ".github/summary.py", folder / "report.json", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert not done.stderr
    return done.returncode, done.stdout


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        (None, "pytest left no report"),
        ([], "no test ran on nccl"),
        ([entry(backend="gloo"), entry("skipped"), entry("skipped", None)], "no test ran on nccl"),
        ([entry(virtual=True)], "no test ran on nccl"),
        ([entry(nccl="2.29.7")], "the job is for NCCL 2.30.7, and loaded 2.29.7"),
    ],
)
def test_a_job_that_tested_less_than_it_claims_fails(tmp_path, tests, cause):
    status, text = summary(tmp_path, tests, "--nccl", "2.30.7")
    assert status == 1
    assert cause in text


def test_the_summary_has_verdicts_and_rates_as_plain_text(tmp_path):
    hang = entry(
        "failed",
        nodeid="test[a|<b>]",
        findings=[{"message": "rank 0 waits\n\n# here"}],
        repeats=[{"summary": "hung in 2 of 10"}],
    )
    status, text = summary(tmp_path, [entry(), hang], "--nccl", "2.30.7")
    assert status == 0
    assert text.startswith("## 1 passed, 1 failed\n")
    assert "\n    rank 0 waits\n    \n    # here\n" in text
    assert "| test&#91;a&#124;&#60;b&#62;&#93; | 2 | nccl | failed | hung in 2 of 10 |" in text


def test_the_workflows_fit_githubs_schema():
    check = [sys.executable, "-m", "check_jsonschema", "--builtin-schema=github-workflows"]
    workflows = sorted(ROOT.glob(".github/workflows/*.yml"))
    done = subprocess.run([*check, *workflows], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr
