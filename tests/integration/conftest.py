"""Importing torch is most of what these tests cost, so they share one import where they can."""

import os
import shutil
import sys
from functools import partial

import pytest
import warm
from sessions import run_pytest

from pytest_distrepro._launch.launcher import Launcher

# xdist hands out these files first. While one worker has the longest, the other has those whose
# worlds would otherwise queue for the cores. The quick unit tests come last, and fill the gap.
FIRST = [
    *("multinode", "diagnoses", "failures", "hazards", "units", "recorder", "lora_on_ranks"),
    *("schedules_on_ranks", "peft", "processes", "pytest_features"),
]


def pytest_collection_modifyitems(items):
    places = {("integration", f"test_{name}.py"): place for place, name in enumerate(FIRST)}
    items.sort(key=lambda item: places.get(item.path.parts[-2:], len(places)))


@pytest.fixture(scope="session", autouse=True)
def without_real_gpus(tmp_path_factory):
    """These tests use CPU tensors with the default backend, so it must be gloo on any machine."""
    with pytest.MonkeyPatch.context() as patch:
        if shutil.which("nvidia-smi"):
            folder = tmp_path_factory.mktemp("no-gpus")
            (folder / "nvidia-smi").write_text("#!/bin/sh\n")
            (folder / "nvidia-smi").chmod(0o700)
            patch.setenv("PATH", str(folder), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def warm_python():
    with warm.python() as path:
        yield path


@pytest.fixture(scope="session")
def run_warm_pytest(warm_python):
    return partial(run_pytest, command=[warm_python, "-m", "pytest"], PYTHONHASHSEED="random")


@pytest.fixture(scope="session")
def launcher():
    """Its templates stay from test to test."""
    with Launcher() as launcher:
        yield launcher


@pytest.fixture
def warm_starts(warm_python, monkeypatch):
    """For commands that are called in this process, and start others."""
    monkeypatch.setattr(sys, "executable", warm_python)
