"""Ordinary pytest keeps working inside ranks. The tests themselves are in cases/."""

import json
import shutil
import subprocess

import pytest
from folders import CASES
from sessions import users_environment, with_cases

OUTCOMES = {
    "test_fixtures": "passed",
    "test_parameters[1-values0]": "passed",
    "test_parameters[2-values0]": "passed",
    "test_fixture_error": "error",
    "test_sizes[ranks=1]": "passed",
    "test_sizes[ranks=3]": "passed",
    "test_size_of_a_parameter[2]": "passed",
    "test_size_of_a_parameter[3]": "passed",
    "test_plain_method": "passed",
    "test_unittest_passes": "passed",
    "test_unittest_fails": "failed",
    "test_unittest_skips": "skipped",
    "test_unittest_expects_failure": "xfailed",
    "test_unittest_subtests": "failed",
    "test_skip": "skipped",
    "test_skip_on_one_rank": "failed",
    "test_xfail_call": "xfailed",
    "test_xfail_raises": "xfailed",
    "test_xfail_other_error": "failed",
    "test_xfail_strict_passes": "failed",
    "test_xfail_added_late": "xfailed",
    "test_xfail_unpicklable": "xfailed",
    "test_raises": "passed",
    "test_subtests": "failed",
    "test_warning": "passed",
    "test_warning_as_error": "failed",
    "test_builtin_fixtures": "passed",
    "test_rerun": "passed",
    "test_teardown_error": "failed",
    "test_skip_then_teardown_error": "failed",
    "test_failed_by_a_plugin": "failed",
    "test_only_a_rank_runs_this_line": "passed",
}

CONFTEST = """
import pytest

@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.when == "call" and getattr(item, "soft_failure", None):
        report.outcome, report.longrepr = "failed", item.soft_failure
    return report
"""


def folder_of_cases(tmp_path_factory):
    folder = with_cases(tmp_path_factory.mktemp("ordinary"), "test_ordinary.py")
    (folder / "conftest.py").write_text(CONFTEST)
    return folder


@pytest.fixture(scope="module")
def session(tmp_path_factory, run_warm_pytest):
    options = "--cov=.", "--cov-report=json", "--dist-artifacts=kept", "-o", "junit_family=xunit1"
    return run_warm_pytest(folder_of_cases(tmp_path_factory), *options)


def test_outcomes(session):
    assert {name: session[name].outcome for name in OUTCOMES} == OUTCOMES


def test_fixtures_run_in_each_rank_and_never_in_the_controller(session):
    lines = (session.folder / "fixtures.txt").read_text().splitlines()
    assert sorted(lines) == ["session down 0", "session down 1", "session up 0", "session up 1"]


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("test_fixture_error", "OSError: no dataset (on rank 1 in setup)"),
        ("test_fixture_error", "waiting on rank 1\n  rank 0  barrier"),
        ("test_teardown_error", "OSError: cannot clean up (on rank 1 in teardown)"),
        ("test_skip_on_one_rank", "only rank 1 called skip: shy"),
        ("test_assertion_is_rewritten", "At index 2 diff: 2 != 3"),
        ("test_fail_call", "Failed: by request (on ranks 0-1)"),
        ("test_parameter_value_differs[pid]", "the parameter 'pid' differs between processes"),
    ],
)
def test_reports(name, says, session):
    assert says in session[name].text


def test_differing_ids_get_a_clear_error(session):
    (result,) = [result for name, result in session.results.items() if "id_differs" in name]
    assert "its parameters differ between processes" in result.text


def test_identical_failures_are_shown_once(session):
    assert session["test_assertion_is_rewritten"].text.count("At index 2 diff") == 1


@pytest.mark.parametrize("method", ["signal", "thread"])
def test_pytest_timeout_fails_one_test_with_every_stack(method, session):
    text = session[f"test_timeout[{method}]"].text
    assert "Timeout (>2s) from pytest-timeout" in text
    assert "threading.Event().wait()" in text.partition("rank 0, main thread")[2]
    assert "dist.barrier()" in text.partition("rank 1, main thread")[2]


def test_output_is_labelled(session):
    for line in ("[rank 1] out of 1", "[rank 0] unfinished error of 0", "log of 1"):
        assert line in session.output


def test_warnings_subtests_and_properties_come_once(session):
    assert session.output.count("DeprecationWarning: careful") == 1
    assert session.output.count("SUBFAILED(number=") == 2
    assert (session.folder / "junit.xml").read_text().count('name="answer" value="42"') == 1


def test_coverage_counts_the_ranks(session):
    lines = (CASES / "test_ordinary.py").read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if line.endswith("# covered")]
    files = json.loads((session.folder / "coverage.json").read_text())["files"]
    assert number in files["test_ordinary.py"]["executed_lines"]


def test_json_report(session):
    report = json.loads((session.folder / "report.json").read_text())
    assert report["version"] == 1
    assert report["environment"]["torch"].startswith("2.")
    entry = session.entries["test_unittest_fails"]
    assert (entry["ranks"], entry["backend"], entry["outcome"]) == (2, "gloo", "failed")
    (finding,) = entry["findings"]
    assert (finding["kind"], finding["severity"], finding["culprits"]) == (
        "rank_error",
        "error",
        [1],
    )
    assert finding["sites"][0]["stack"][-1]["code"] == 'self.fail("only here")'
    assert session.entries["test_xfail_raises"]["outcome"] == "xfailed"
    assert session.entries["test_rerun"]["outcome"] == "passed"


def test_artifacts_explain_to_the_live_findings(session, capsys):
    from pytest_distrepro.cli import main

    kept = session.folder / "kept"
    assert "out of 1" in (kept / "test_ordinary.py_test_output" / "rank1.stdout.txt").read_text()
    assert not list(kept.glob("*test_fixtures"))
    assert main(["explain", "--json", str(kept / "test_ordinary.py_test_timeout_signal")]) == 1
    (explained,) = json.loads(capsys.readouterr().out)["findings"]
    (live,) = session.entries["test_timeout[signal]"]["findings"]
    assert [explained[key] for key in ("kind", "culprits", "sites")] == [
        live[key] for key in ("kind", "culprits", "sites")
    ]


def test_last_failed_and_exit_first(session, tmp_path, run_warm_pytest):
    folder = shutil.copytree(session.folder, tmp_path / "copy")
    again = run_warm_pytest(folder, "--lf", "-x")
    assert "1 error" in again.output.splitlines()[-1]
    assert "passed" not in again.output.splitlines()[-1]


def test_xdist(tmp_path_factory, run_warm_pytest):
    names = ["test_fixture_error", "test_subtests", "test_skip", "test_rerun", "test_fixtures"]
    session = run_warm_pytest(
        folder_of_cases(tmp_path_factory), "-n", "2", "-k", " or ".join(names)
    )
    assert {name: session[name].outcome for name in names} == {n: OUTCOMES[n] for n in names}
    assert "no dataset (on rank 1 in setup)" in session["test_fixture_error"].text
    assert session.entries["test_fixture_error"]["findings"][0]["culprits"] == [1]


LIVE = """
import os, pytest

@pytest.mark.dist(ranks=1)
def test_live():
    print("ready")
    assert open("fifo").read() == "seen"
"""


def test_output_is_live_without_capture(tmp_path, warm_python):
    (tmp_path / "test_live.py").write_text(LIVE)
    subprocess.run(["mkfifo", tmp_path / "fifo"], check=True)
    options = {"cwd": tmp_path, "env": users_environment(), "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([warm_python, "-m", "pytest", "-s"], **options) as process:
        assert any("[rank 0] ready" in line for line in process.stdout)
        (tmp_path / "fifo").write_text("seen")
        assert "1 passed" in process.stdout.read()
