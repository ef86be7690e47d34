"""Installed as users install it, away from the checkout, the plugin runs their test."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from folders import ROOT
from sessions import run_pytest

TEST = """
import sys, pytest, pytest_distrepro

@pytest.mark.dist(ranks=2)
def test_sum(collectives):
    import torch
    assert pytest_distrepro.__file__.startswith(sys.prefix)
    torch.distributed.all_reduce(torch.ones(1))
    assert collectives.pattern == "L"
"""


def run(*command, cwd=None):
    subprocess.run(command, cwd=cwd, check=True, capture_output=True, timeout=500)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install(source, tmp_path):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "pytest_distrepro", project / "pytest_distrepro")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", project)
        (target,) = project.glob("dist/*.whl")
    else:
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
            run(*git, *arguments, cwd=project)
        target = f"git+{project.as_uri()}"

    # A new environment that borrows this one's torch, but not its editable install.
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    borrowed = [folder for folder in sys.path if Path(folder).name == "site-packages"]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    pip = python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed"
    run(*pip, target)
    shutil.rmtree(project)

    (tmp_path / "test_user.py").write_text(TEST)
    session = run_pytest(tmp_path, "test_user.py", "-Werror", command=[python, "-m", "pytest"])
    assert session["test_sum"].outcome == "passed", session.output
    run(tmp_path / "env" / "bin" / "distrepro", "run", "--help")
