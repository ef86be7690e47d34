"""Tests that are easily taken for passes, skips or expected failures, and their look-alikes."""

import os
import resource
import threading

import pytest
import torch
import torch.distributed as dist

from pytest_distrepro import DeadlockError, MismatchError

pytestmark = pytest.mark.dist(ranks=2)


@pytest.mark.parametrize("name", ["Skipped", "SkipTest", "XFailed", "UnsatisfiedAssumption"])
def test_namesake(name):
    raise type(name, (Exception,), {})("the batch was dropped")


class Failed(Exception):
    pass


@pytest.mark.xfail(raises=Failed, strict=True)
def test_namesake_keeps_its_type():
    raise Failed


@pytest.mark.xfail(raises=ValueError, strict=True)
@pytest.mark.parametrize("other", ["same", "new", "crash"])
def test_xfail_beside(other):
    if dist.get_rank() == 0:
        raise ValueError("known")
    if other == "crash":
        os.abort()
    raise UnicodeError if other == "same" else KeyError("a new bug")


@pytest.fixture
def broken_teardown():
    yield
    raise KeyError("a new bug")


@pytest.mark.xfail(raises=ValueError)
def test_xfail_before_a_teardown_error(broken_teardown):
    raise ValueError("known")


@pytest.mark.xfail(raises=MismatchError, strict=True)
def test_xfail_and_its_aftermath():
    total = torch.ones(1)
    dist.all_reduce(total, dist.ReduceOp.MAX if dist.get_rank() else dist.ReduceOp.SUM)
    raise KeyError("the sum is wrong")


@pytest.mark.parametrize("failing", [0, 1])
def test_xfail_added_on_rank_0(failing, request):
    if dist.get_rank() == 0:
        request.applymarker(pytest.mark.xfail)
    assert dist.get_rank() != failing


@pytest.mark.parametrize("marking", [(0,), (0, 1)], ids=["one", "all"])
def test_xfail_added_before_a_hang(marking, request):
    if dist.get_rank() in marking:
        request.applymarker(pytest.mark.xfail(raises=DeadlockError))
    if dist.get_rank() == 1:
        dist.barrier()


def test_thread_hangs_later():
    def later():
        threading.main_thread().join()
        dist.barrier()

    if dist.get_rank() == 1:
        threading.Thread(target=later).start()


def test_exit_on_one_rank():
    if dist.get_rank() == 1:
        pytest.exit("bye", returncode=0)


@pytest.mark.xfail
def test_no_room_for_records():
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    dist.barrier()


def test_file_name_in_latin_1():
    name = os.fsdecode(b"caf\xe9.py")
    exec(compile("raise KeyError(name) from OSError(name)", name, "exec"), {"name": name})


def test_the_run_goes_on():
    dist.barrier()
