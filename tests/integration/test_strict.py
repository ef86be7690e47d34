"""Under `--dist-strict`, a warning finding is an error everywhere that findings go."""

import json

import pytest
from sessions import run_pytest

from pytest_distrepro.cli import main

FORGETS_TO_WAIT = """
import pytest, torch
import torch.distributed as dist

def forget():
    dist.all_reduce(torch.ones(1), async_op=True)
    dist.barrier()

@pytest.mark.dist
def test_marked():
    forget()

@pytest.mark.dist(strict=False)
def test_lenient():
    forget()

@pytest.mark.dist(checks={"unwaited_work": False})
def test_switched_off():
    forget()

if __name__ == "__main__":
    dist.init_process_group("gloo")
    forget()
"""


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    path = tmp_path_factory.mktemp("strict") / "test_forgets.py"
    path.write_text(FORGETS_TO_WAIT)
    return path


def test_under_pytest(script, capsys):
    session = run_pytest(script.parent, "--dist-strict", "--dist-artifacts=kept")
    assert {
        name: (entry["outcome"], [each["severity"] for each in entry["findings"]])
        for name, entry in session.entries.items()
    } == {
        "test_marked": ("failed", ["error"]),
        "test_lenient": ("passed", ["warning"]),
        "test_switched_off": ("passed", []),
    }
    assert session["test_marked"].text.startswith("DistReproError: ranks 0-1 never wait")
    assert main(["explain", "--json", str(script.parent / "kept")]) == 1
    assert json.loads(capsys.readouterr().out)["findings"][0]["kind"] == "unwaited_work"


def test_under_the_run_command(script, capsys):
    assert main(["run", "--strict", "--json", str(script)]) == 1
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert (finding["kind"], finding["severity"]) == ("unwaited_work", "error")
