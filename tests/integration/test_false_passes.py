"""No failure ends up green, and none takes the session with it. The tests are in cases/."""

import pytest
from sessions import with_cases

from pytest_distrepro.cli import main

OUTCOMES = {
    "test_namesake[Skipped]": "failed",
    "test_namesake[SkipTest]": "failed",
    "test_namesake[XFailed]": "failed",
    "test_namesake[UnsatisfiedAssumption]": "failed",
    "test_namesake_keeps_its_type": "xfailed",
    "test_xfail_beside[same]": "xfailed",
    "test_xfail_beside[new]": "failed",
    "test_xfail_beside[crash]": "failed",
    "test_xfail_before_a_teardown_error": "failed",
    "test_xfail_and_its_aftermath": "xfailed",
    "test_xfail_added_on_rank_0[0]": "xfailed",
    "test_xfail_added_on_rank_0[1]": "failed",
    "test_xfail_added_before_a_hang[one]": "failed",
    "test_xfail_added_before_a_hang[all]": "xfailed",
    "test_thread_hangs_later": "failed",
    "test_exit_on_one_rank": "failed",
    "test_no_room_for_records": "failed",
    "test_file_name_in_latin_1": "failed",
    "test_the_run_goes_on": "passed",
}


@pytest.fixture(scope="module")
def session(tmp_path_factory, run_warm_pytest):
    folder = with_cases(tmp_path_factory.mktemp("never_green"), "test_never_green.py")
    return run_warm_pytest(folder, "--dist-artifacts=kept", "--dist-report=report.html")


def test_outcomes(session):
    outcomes = {name: result.outcome for name, result in session.results.items()}
    assert outcomes == OUTCOMES, session.output
    assert session.status == pytest.ExitCode.TESTS_FAILED


def test_a_full_disk_is_called_that(session):
    assert "the disk is full" in session["test_no_room_for_records"].text


def test_evidence_with_a_file_name_that_is_not_utf_8_opens(session, capsys):
    (kept,) = (session.folder / "kept").glob("*latin_1")
    assert main(["explain", str(kept)]) == 1
    assert r"OSError: caf\udce9.py" in capsys.readouterr().out


TWO_FAILURES = """
import pytest

@pytest.mark.dist(ranks=1)
@pytest.mark.parametrize("number", [1, 2])
def test_fails(number):
    raise KeyError("the verdict")

def test_later(): ...
"""


def test_evidence_that_cannot_be_kept_costs_one_warning(tmp_path, run_warm_pytest):
    (tmp_path / "test_a.py").write_text(TWO_FAILURES)
    (tmp_path / "kept").symlink_to("unmounted/scratch")
    options = "--dist-artifacts=kept", "--dist-report=kept/report.html", "-Werror::UserWarning"
    session = run_warm_pytest(tmp_path, *options)
    assert "2 failed, 1 passed, 1 warning" in session.output
    assert "the verdict" in session["test_fails[2]"].text
    assert "could not keep the evidence in" in session.output
    assert "distrepro: could not write" in session.output
