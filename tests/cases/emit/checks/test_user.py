import os
import threading
import unittest

import pytest
import torch
import torch.distributed as dist
from emit_trainer import Shape, check, sync
from hypothesis import assume, event, given, note, settings
from hypothesis import strategies as st

from pytest_distrepro import faults

FEW = settings(max_examples=6, derandomize=True, database=None)


@pytest.fixture
def width(width):
    return width + 1


@pytest.fixture
def marked_use(monkeypatch):
    monkeypatch.setenv("USED", "yes")


# A variable of another name would cost a template of its own.
@pytest.mark.usefixtures("marked_use")
@pytest.mark.dist(env={"GLOO_FLAVOUR": 'say "hi"'}, faults=[faults.delay(0.01, ranks=0)], jitter=1)
def test_fixtures(width, dist_world):
    assert (width, dist_world.size) == (21, 3)
    seen = [os.environ[name] for name in ("AUTOMATIC", "USED", "GLOO_FLAVOUR")]
    assert seen == ["once", "yes", 'say "hi"']
    sync()


@pytest.mark.dist(ranks=[2])
@pytest.mark.parametrize("shape", [Shape(3, torch.float16)], ids=["a/b"])
def test_parameters(shape, scale):
    assert shape == Shape(3, torch.float16)
    check(scale == 100)


@pytest.mark.dist(ranks=lambda size: size)
@FEW
@given(st.just(2), st.sampled_from([Shape(1), Shape(2), Shape(3)]))
def test_given(width, size, shape):
    assume(width == 21)
    note(shape)
    event("ran")
    check(shape.rows != 2)
    if shape.rows == 3:
        sync()


@pytest.mark.dist(ranks=2)
@pytest.mark.parametrize("size", [4])
@pytest.mark.accum(1)
class TestInClass:
    def setup_method(self):
        self.prepared = True

    @pytest.fixture
    def width(self, width):
        return -width

    @pytest.mark.accum.with_args(Shape, steps=4)
    @pytest.mark.skipif(False, reason="never")
    def test_method(self, width, size, request):
        marks = [(mark.args, mark.kwargs) for mark in request.node.iter_markers("accum")]
        assert marks == [((Shape,), {"steps": 4}), ((1,), {})]
        assert (self.prepared, width) == (True, -21)
        sync(size)

    def test_passing(self, size):
        assert size == 4


@pytest.mark.dist(ranks=2)
class Legacy(unittest.TestCase):
    def setUp(self):
        self.size = 5

    def test_unittest(self):
        sync(self.size)


@FEW
@given(size=st.just(6))
def test_dist_run(dist_run, size):
    def step():
        assert dist.get_world_size() == 3
        sync(size)

    dist_run(step)


@FEW
@given(data=st.data())
def test_drawing_as_it_goes(dist_run, data):
    dist_run(sync, data.draw(st.just(7)), ranks=2)


@pytest.mark.dist(ranks=2)
@pytest.mark.parametrize("lock", [threading.Lock()], ids=["lock"])
def test_unwritable(lock):
    sync()
