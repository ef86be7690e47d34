"""A wrong marker or option gets one clear message."""

import pytest
from sessions import run_pytest, with_cases


@pytest.fixture(scope="module")
def session(tmp_path_factory, run_warm_pytest):
    folder = with_cases(tmp_path_factory.mktemp("misuse"), "test_misuse.py")
    (folder / "pyproject.toml").write_text("[tool.pytest]\ndist_ranks = 3\ndist_timeout = 2.5\n")
    return run_warm_pytest(folder)


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("test_marker[zero]", "ranks must be a whole number, 1 or more, not 0"),
        ("test_marker[text]", "not '8'"),
        ("test_marker[too_many]", "over the limit of 256 real ranks"),
        ("test_marker[no_sizes]", "nothing would run"),
        ("test_marker[fixture_size]", "'tmp_path', which is not parametrized"),
        ("test_marker[backend]", "backend must be one of auto, gloo, nccl, fake, not 'mpi'"),
        ("test_marker[timeout]", "timeout must be more than 0 seconds"),
        ("test_marker[unknown]", "dist has no argument 'rank'"),
        ("test_marker[env]", "env cannot set RANK"),
        ("test_marker[fault]", "faults must come from pytest_distrepro.faults"),
        ("test_marker[fault_rank]", "names a rank outside this world of 3"),
        ("test_marker[check]", "not 'rank_error'"),
        ("test_positional", "write ranks=4"),
        ("test_no_marker", "mark this test with @pytest.mark.dist"),
        ("test_unpicklable_argument", "cannot be sent between processes"),
    ],
)
def test_wrong_test(name, says, session):
    assert session[name].outcome in ("failed", "error")
    (line,) = session[name].text.strip().splitlines()
    assert says in line


def test_the_settings_are_named_once_before_the_tests(session):
    assert session.output.count("distrepro: ranks 3, backend ") == 1
    assert session.output.index("--dist-seed=") < session.output.index("test_misuse.py")


def test_what_cannot_run_here_skips_with_its_reason(session):
    assert session["test_needs_nccl"].outcome == "skipped"
    assert "needs NCCL: " in session["test_needs_nccl"].text
    assert "needs 4 ranks or more, and --dist-ranks is 3" in session["test_needs_more_ranks"].text


@pytest.mark.parametrize(
    ("option", "says"),
    [
        ("--dist-ranks=2,0", "--dist-ranks must be a whole number, 1 or more, not 0"),
        ("--dist-backend=mpi", "must be one of auto, gloo, nccl"),
        ("--dist-backend=nccl", "--dist-backend=nccl cannot run here"),
        ("--dist-timeout=nan", "--dist-timeout must be more than 0 seconds"),
        ("--dist-report=test_a.py", "would overwrite Python source"),
        ("--dist-arm=NCCL_NET=Socket", "must look like"),
        ("-odist_repeat=0", "dist_repeat must be from 1 to"),
    ],
)
def test_wrong_option(option, says, tmp_path):
    session = run_pytest(tmp_path, option, CUDA_VISIBLE_DEVICES="")
    assert session.status == pytest.ExitCode.USAGE_ERROR
    (line,) = session.output.strip().splitlines()
    assert says in line
