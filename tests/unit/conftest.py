"""A unit test starts no process. One that needs to belongs in `tests/integration`."""

import sys
from functools import cache

import pytest

STARTS = {"os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "os.system", "subprocess.Popen"}
# The standard library runs these itself, to name the platform and to find a shared library.
LOOK_UPS = ("uname", "/sbin/ldconfig")


class ProcessGuard:
    """An audit hook cannot be removed, so this one is armed for each unit test."""

    armed = False

    def __call__(self, event, arguments):
        if self.armed and event in STARTS and not (arguments and arguments[0] in LOOK_UPS):
            pytest.fail(f"a unit test may not start a process: {event}{arguments[:2]}")


@cache
def installed_guard():
    """Not on import: the ranks of other tests import this file, and dynamo would trace the hook."""
    sys.addaudithook(guard := ProcessGuard())
    return guard


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from guarded())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from guarded())


def guarded():
    guard = installed_guard()
    guard.armed = True
    try:
        return (yield)
    finally:
        guard.armed = False
