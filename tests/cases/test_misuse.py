"""Tests written wrongly. test_usage.py says what each should be told."""

import threading

import pytest

from pytest_distrepro import faults

WRONG = {
    "zero": {"ranks": 0},
    "text": {"ranks": "8"},
    "too_many": {"ranks": 5000},
    "no_sizes": {"ranks": []},
    "fixture_size": {"ranks": lambda tmp_path: 2},
    "backend": {"backend": "mpi"},
    "timeout": {"timeout": -1},
    "unknown": {"rank": 2},
    "env": {"env": {"RANK": "3"}},
    "fault": {"faults": ["stall"]},
    "fault_rank": {"faults": [faults.kill(ranks=3)]},
    "check": {"checks": {"rank_error": False}},
}


@pytest.mark.xfail(reason="must not hide a wrong marker")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.dist(**WRONG[n])) for n in WRONG]
)
def test_marker(name):
    assert name


@pytest.mark.dist(4)
def test_positional():
    pytest.fail("must not run")


def test_no_marker(dist_world):
    assert dist_world


def test_unpicklable_argument(dist_run):
    dist_run(print, threading.Lock())


@pytest.mark.dist(backend="nccl", ranks=200)
def test_needs_nccl():
    pytest.fail("must not run")


@pytest.mark.dist(min_ranks=4)
def test_needs_more_ranks():
    pytest.fail("must not run")
