"""Everyday pytest, in ranks. test_pytest_features.py says how each should end."""

import logging
import os
import sys
import threading
import unittest
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.dist(ranks=2)


def log(text):
    with Path("fixtures.txt").open("a") as file:
        file.write(f"{text} {os.environ.get('RANK', 'controller')}\n")


@pytest.fixture(scope="session")
def lock(dist_world):
    log("session up")
    yield threading.Lock()
    log("session down")


@pytest.fixture(scope="module", autouse=True)
def _everywhere():
    assert dist.is_initialized()


@pytest.fixture(params=[1, 2])
def scale(request):
    return request.param


@pytest.fixture
def broken(dist_world):
    if dist_world.rank == 1:
        raise OSError("no dataset")


def test_fixtures(lock):
    assert lock.acquire(blocking=False)


@pytest.mark.parametrize("values", [{"a", "b", "c"}])
def test_parameters(values, scale):
    total = torch.tensor(len(values) * scale)
    dist.all_reduce(total)
    assert total == 6 * scale


def test_fixture_error(broken):
    dist.barrier()


@pytest.mark.dist(ranks=[1, 3])
def test_sizes(dist_world, request):
    assert request.node.name == f"test_sizes[ranks={dist_world.size}]"


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.dist(ranks=3))])
def test_size_of_a_parameter(size, dist_world):
    assert dist_world.size == size


class TestPlainClass:
    def setup_method(self):
        self.rank = dist.get_rank()

    def test_plain_method(self, dist_world):
        assert self.rank == dist_world.rank


class TestUnittest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.rank = dist.get_rank()

    def test_unittest_passes(self):
        assert self.rank == dist.get_rank()

    def test_unittest_fails(self):
        if self.rank == 1:
            self.fail("only here")

    def test_unittest_skips(self):
        self.skipTest("not today")

    @unittest.expectedFailure
    def test_unittest_expects_failure(self):
        self.fail("known")

    def test_unittest_subtests(self):
        for number in range(2):
            with self.subTest(number=number):
                assert number * self.rank == 0


def test_skip():
    pytest.skip("nothing to do")


def test_skip_on_one_rank(dist_world):
    if dist_world.rank == 1:
        pytest.skip("shy")


def test_xfail_call():
    pytest.xfail("later")


@pytest.mark.xfail(raises=KeyError, strict=True)
def test_xfail_raises(dist_world):
    {0: 0}[dist_world.rank]


@pytest.mark.xfail(raises=KeyError)
def test_xfail_other_error():
    raise ValueError("not that one")


@pytest.mark.xfail(strict=True)
def test_xfail_strict_passes():
    assert dist.is_initialized()


def test_xfail_added_late(request):
    request.applymarker(pytest.mark.xfail(raises=ZeroDivisionError))
    assert 1 / 0


class Stubborn(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")
        self.lock = threading.Lock()


@pytest.mark.xfail(raises=Stubborn, strict=True)
def test_xfail_unpicklable():
    raise Stubborn(1, 2)


def test_raises(collectives):
    with pytest.raises(RuntimeError):
        dist.all_gather([torch.ones(1)] * 5, torch.ones(1))
    assert len(collectives) == 0


def test_subtests(subtests, dist_world):
    for number in range(3):
        with subtests.test(number=number):
            assert (number, dist_world.rank) != (1, 1)


def test_assertion_is_rewritten():
    assert list(range(3)) == [0, 1, 3]


def test_fail_call():
    pytest.fail("by request")


def test_warning():
    warnings.warn("careful", DeprecationWarning, stacklevel=1)


@pytest.mark.filterwarnings("error")
def test_warning_as_error():
    warnings.warn("careful", UserWarning, stacklevel=1)


def test_builtin_fixtures(tmp_path, monkeypatch, capsys, caplog, record_property, dist_world):
    paths = [None, None]
    dist.all_gather_object(paths, (tmp_path, dist_world.shared_dir))
    assert paths[0][0] != paths[1][0]
    assert paths[0][1] == paths[1][1]
    assert paths[0][1].is_dir()
    monkeypatch.setenv("FLAG", "1")
    print("kept")
    assert capsys.readouterr().out == "kept\n"
    logging.getLogger("model").warning("logged")
    assert caplog.messages == ["logged"]
    record_property("answer", 42)


def test_output(dist_world):
    print(f"out of {dist_world.rank}")
    print(f"unfinished error of {dist_world.rank}", file=sys.stderr, end="")
    logging.getLogger("model").warning("log of %d", dist_world.rank)
    raise RuntimeError("see the output")


@pytest.mark.flaky(reruns=2)
def test_rerun(dist_world):
    tried = Path(f"tried-{dist_world.rank}")
    first = not tried.exists()
    tried.touch()
    dist.barrier()
    assert not first


@pytest.mark.parametrize(
    "method",
    [pytest.param(m, marks=pytest.mark.timeout(2, method=m)) for m in ("signal", "thread")],
)
def test_timeout(method, dist_world):
    if dist_world.rank == 0:
        threading.Event().wait()
    dist.barrier()


@pytest.mark.parametrize("pid", [os.getpid()], ids=["pid"])
def test_parameter_value_differs(pid):
    assert pid


@pytest.mark.parametrize("pid", [os.getpid()])
def test_parameter_id_differs(pid):
    assert pid


def test_only_a_rank_runs_this_line(dist_world):
    if dist_world.rank == 1:
        assert dist_world.size == 2  # covered


@pytest.fixture
def untidy(dist_world):
    yield
    dist.barrier()
    if dist_world.rank == 1:
        raise OSError("cannot clean up")


def test_teardown_error(untidy):
    dist.barrier()


def test_skip_then_teardown_error(untidy):
    pytest.skip("must not hide the error")


def test_failed_by_a_plugin(request):
    request.node.soft_failure = "as soft assertions fail a test"
