"""`@given` on ranks. The tests themselves are in cases/test_given.py."""

import pytest
from sessions import with_cases


@pytest.fixture(scope="module")
def session(tmp_path_factory, run_warm_pytest):
    folder = with_cases(tmp_path_factory.mktemp("given"), "test_given.py")
    return run_warm_pytest(folder, "--hypothesis-show-statistics", "--hypothesis-profile=default")


def test_each_example_gets_its_own_world(session):
    assert session["test_world_follows_the_example"].outcome == "passed"
    sizes = (session.folder / "sizes.txt").read_text().split()
    assert sizes[:4] == ["4"] * 4
    assert set(sizes[4:]) == {"1", "3"}
    assert "size: 3" in session.output
    assert "Highest target score: 3" in session.output


def test_a_hang_shrinks_and_keeps_its_notes(session):
    text = session["test_hang_shrinks"].text
    assert text.startswith("DeadlockError: rank 0 waits")
    assert "n=3," in text
    assert "[rank 1] seen on rank 1" in text


def test_different_findings_are_different_bugs(session):
    kinds = {finding["kind"] for finding in session.entries["test_two_bugs"]["findings"]}
    assert kinds == {"rank_crash", "collective_mismatch"}
    assert "n=1," in session["test_two_bugs"].text
    assert "n=2," in session["test_two_bugs"].text


def test_the_database_replays_the_failure_first(session, run_warm_pytest):
    (session.folder / "drawn.txt").unlink()
    run_warm_pytest(session.folder, "-k", "test_database", "--hypothesis-profile=default")
    assert (session.folder / "drawn.txt").read_text().split()[0] == "2"


def test_drawing_in_ranks_is_refused(session):
    assert "ranks cannot draw" in session["test_drawing_in_ranks"].text


def test_dist_run(session):
    assert "n=2," in session["test_dist_run"].text
    assert "doubling 2" in session["test_dist_run"].text


def test_a_timeout_is_not_shrunk(session):
    assert session["test_timeout_ends_the_search"].text.startswith("StallError: Timeout (>1s)")


def test_a_unittest_method(session):
    assert session["test_method"].outcome == "passed"
