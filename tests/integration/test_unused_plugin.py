"""A session in which no test needs a world starts no process, and says nothing of ranks."""

import os

import pytest
from sessions import run_pytest

# It notes every process that the plugin starts, in pytest and in xdist's workers.
CONFTEST = """
import sys

def note(event, arguments):
    if event == "subprocess.Popen":
        command = " ".join(map(str, arguments[1]))
        if "nvidia-smi" in command or "forkserver" in command:
            with open("started.txt", "a") as file:
                print(command, file=file)

sys.addaudithook(note)
"""
PLAIN = """
import os, sys, pytest

# @pytest.mark.dist
@pytest.mark.distributed
def test_plain():
    assert "torch" not in sys.modules and "RANK" not in os.environ
"""
MARKED = """
@pytest.mark.dist
def test_marked():
    pass
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = distributed\n")
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "started.txt").touch()
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n")
    (tmp_path / "nvidia-smi").chmod(0o700)

    def run(source, *options, runner=run_pytest):
        (tmp_path / "test_it.py").write_text(source)
        session = runner(tmp_path, *options, PATH=f"{tmp_path}:{os.environ['PATH']}")
        assert session.status == 0, session.output
        return session, (tmp_path / "started.txt").read_text()

    return run


@pytest.mark.parametrize(
    ("source", "options"),
    [
        pytest.param(PLAIN, [], id="another project's mark"),
        pytest.param(PLAIN + MARKED, ["--collect-only"], id="only listed"),
        pytest.param(PLAIN + MARKED, ["test_it.py::test_plain"], id="not named"),
        pytest.param(PLAIN + MARKED, ["--deselect=test_it.py::test_marked"], id="deselected"),
        pytest.param(PLAIN + MARKED, ["-n1", "-m", "not dist"], id="xdist"),
    ],
)
def test_nothing_is_started(source, options, run):
    session, started = run(source, *options)
    assert (started, session.entries) == ("", {})
    assert "distrepro: ranks" not in session.output


def test_xdist_names_the_seed_once_a_world_has_run(run, run_warm_pytest):
    session, started = run(f"import pytest\n{MARKED}", "-n1", runner=run_warm_pytest)
    assert "forkserver" in started
    assert session.output.count("distrepro: ranks 2, backend gloo") == 1
    assert "--dist-seed=" in session.output
