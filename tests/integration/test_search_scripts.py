"""Searches of the user's own script, and the regression tests that are written for one."""

import json
import shutil

import pytest

from pytest_distrepro.cli import main

pytestmark = pytest.mark.usefixtures("warm_starts")

SCRIPT = """
import argparse
import torch, torch.distributed as dist
import counted

parser = argparse.ArgumentParser()
parser.add_argument("--lora-r", type=int, default=8)
parser.add_argument("--targets", default="q_proj")
parser.add_argument("--note", default="")
options = parser.parse_args()
with open("notes", "a") as file:
    print(options.note, file=file)
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(options.lora_r))
if options.lora_r > 5 and "up_proj" in options.targets and dist.get_rank() == 0:
    dist.all_reduce(torch.ones(1))
"""
ODD_TEXT = "$(touch pwned); 'a' \"b\""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    (folder / "train.py").write_text(SCRIPT)
    (folder / "counted.py").write_text("with open('imports', 'a') as file: file.write('x')\n")
    monkeypatch.chdir(folder)
    return folder


def fix(script):
    script.write_text(SCRIPT.replace(" and dist.get_rank() == 0", ""))


def test_a_bug_is_shrunk_and_its_test_passes_after_a_move_and_a_fix(
    project, capsys, run_warm_pytest
):
    script = "train.py", "--lora-r", "{r}", "--targets", "{targets}", "--note={note}"
    options = "--json", "--seed=0", "--examples=8", f"--axis=note={ODD_TEXT}", "--out=tests"
    assert main(["search", *options, "--", *script]) == 1
    found = json.loads(capsys.readouterr().out)
    (failure,) = found["failures"]
    assert failure["case"].startswith("train.py --lora-r 6 --targets up_proj ")
    assert [each["confirmed"] for each in found["reproducers"]] == [True]
    assert set((project / "notes").read_text().splitlines()) == {ODD_TEXT}
    # Once in each of the two templates of the search, and once in each rank of the reproducer.
    assert len((project / "imports").read_text()) <= 4 < len(found["rows"])

    moved = shutil.move(project, project.with_name("moved"))
    fix(moved / "train.py")
    session = run_warm_pytest(moved, "tests")
    assert session["test_train_missing_rank"].outcome == "passed", session.output


def test_run_writes_a_test_for_its_failure(project, capsys):
    assert main(["run", "--emit=tests", "train.py", "--targets=up_proj"]) == 1
    assert "confirmed: it fails with missing_rank" in capsys.readouterr().out
    assert "--targets=up_proj" in (project / "tests/test_train_missing_rank.py").read_text()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("-- train.py --lr {lr}", "{lr} has no values"),
        ("--axis=lr=1,2 -- train.py", "would never reach the script"),
        ("-- torchrun train.py", "name the script alone"),
        ("-- trian.py", "no such script"),
        ("-- train.py --rank {r}", "the script refuses its arguments"),
    ],
)
def test_our_failure_is_not_the_users_finding(arguments, complaint, project, capsys):
    assert main(["search", *arguments.split()]) == 2
    assert complaint in capsys.readouterr().err


NEEDS_VARIABLES = """
import os
import torch.distributed as dist
import settings

dist.init_process_group("gloo")
assert os.path.isfile(os.environ["DATA"]) and os.environ["API_TOKEN"]
if os.environ.get("UNEVEN") and os.environ.get(settings.NAME) and dist.get_rank() == 0:
    dist.barrier()
"""


def test_a_reproducer_is_confirmed_only_with_the_variables_that_it_keeps(
    project, capsys, monkeypatch
):
    (project / "train.py").write_text(NEEDS_VARIABLES)
    (project / "src").mkdir()
    (project / "src/settings.py").write_text("NAME = 'RECIPE'")
    monkeypatch.syspath_prepend(project / "src")
    shell = {"UNEVEN": "1", "RECIPE": "sft", "TRITON_INTERPRET": "1", "PYTHONPATH": "src"}
    for name, value in shell.items():
        monkeypatch.setenv(name, value)
    options = "--emit=tests", "--env=API_TOKEN=hunter2", f"--env=DATA={project}/train.py"

    assert main(["run", *options, "train.py"]) == 1
    assert "NOT confirmed: it passed when run once here. It ran without" in capsys.readouterr().out
    shutil.rmtree(project / "tests")
    assert main(["run", *options, "--env=RECIPE=sft", "train.py"]) == 1
    assert "py  confirmed: it fails with missing_rank" in capsys.readouterr().out
    text = (project / "tests/test_train_missing_rank.py").read_text()
    for kept in ('"UNEVEN": "1"', '"TRITON_INTERPRET": "1"', 'str(SCRIPT.root / "train.py")'):
        assert kept in text
    assert "set it yourself: API_TOKEN" in text
    assert "hunter2" not in text
    assert str(project) not in text
