import os

import pytest

from pytest_distrepro._plugin.controller import emit
from pytest_distrepro._reproduce.confirm import Reproducer


def confirm_one(expected, *args, confirm=emit.confirm_tests):
    """Each confirmation starts a pytest, so the others are run together afterwards."""
    if any("given" in path.name for path in expected):
        return confirm(expected, *args)
    return [Reproducer(path, False, "left for later") for path in expected]


emit.confirm_tests = confirm_one


@pytest.fixture
def width():
    return 2


@pytest.fixture(autouse=True)
def automatic(monkeypatch):
    monkeypatch.setenv("AUTOMATIC", os.environ.get("AUTOMATIC", "") + "once")
