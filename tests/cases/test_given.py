"""Hypothesis on ranks, as users write it. test_hypothesis.py says how each should end."""

import os
import threading
import unittest
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import assume, event, example, given, note, settings, target
from hypothesis import strategies as st

few = settings(max_examples=4, derandomize=True)
enough = settings(max_examples=30, derandomize=True, print_blob=False)


def log(name, text):
    with Path(name).open("a") as file:
        file.write(f"{text}\n")


@pytest.fixture
def pid():
    return os.getpid()


@pytest.mark.dist(ranks=lambda size: size)
@few
@example(size=4)
@given(size=st.integers(1, 3))
def test_world_follows_the_example(size, dist_world, pid):
    assert dist_world.size == size
    assert pid == os.getpid()
    assume(size != 2)
    event("size", size)
    target(float(size))
    log("sizes.txt", size)


@pytest.mark.dist
@enough
@given(n=st.integers(0, 4))
def test_hang_shrinks(n, dist_world):
    note(f"seen on rank {dist_world.rank}")
    if n < 3 or dist_world.rank == 0:
        dist.barrier()


@pytest.mark.dist
@enough
@given(n=st.integers(0, 3))
def test_two_bugs(n, dist_world):
    if n == 1 and dist_world.rank == 1:
        os._exit(3)
    op = dist.ReduceOp.MAX if n * dist_world.rank > 1 else dist.ReduceOp.SUM
    dist.all_reduce(torch.ones(1), op=op)


@pytest.mark.dist(ranks=1)
@settings(max_examples=20, derandomize=False)
@given(n=st.integers(0, 3))
def test_database(n):
    log("drawn.txt", n)
    assert n < 2


@pytest.mark.dist
@given(data=st.data())
def test_drawing_in_ranks(data):
    data.draw(st.integers())


def double(n):
    note(f"doubling {n}")
    assert n < 2
    return 2 * n


@enough
@given(n=st.integers(0, 3))
def test_dist_run(n, dist_run):
    assert dist_run(double, n).values == [2 * n, 2 * n]


@pytest.mark.dist
@pytest.mark.timeout(1)
@given(n=st.integers())
def test_timeout_ends_the_search(n):
    threading.Event().wait()


@pytest.mark.dist
class TestInClass(unittest.TestCase):
    def setUp(self):
        self.rank = dist.get_rank()

    @few
    @given(st.booleans())
    def test_method(self, flag):
        assert self.rank == dist.get_rank()
        assert flag in (True, False)
