"""However one rank fails, the test fails, names it, and leads with the cause."""

import ctypes
import datetime
import os
import signal
import sys
import threading

import pytest
import torch
import torch.distributed as dist

from pytest_distrepro import DistReproError, RankCrashError, StallError, faults


def on_rank_1(act, others):
    dist.barrier()
    if dist.get_rank() == 1:
        act()
    else:
        others()


def segfault():
    ctypes.string_at(0)


def abort():
    os.abort()


def exit_quietly():
    os._exit(0)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def terminate():
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("others", [int, dist.barrier], ids=["finished", "waiting"])
@pytest.mark.parametrize(
    ("act", "says"),
    [
        (segfault, "died of SIGSEGV"),
        (abort, "died of SIGABRT"),
        (exit_quietly, "exited with status 0"),
        (kill, "died of SIGKILL"),
        (terminate, "died of SIGTERM"),
    ],
)
def test_crash(act, says, others, dist_run):
    with pytest.raises(RankCrashError, match=f"^rank 1 {says}") as raised:
        dist_run(on_rank_1, act, others, ranks=3)
    (finding,) = raised.value.findings
    assert finding.culprits == (1,)
    assert finding.line.function == act.__name__
    assert ("waiting on rank 1" in finding.message) == (others is dist.barrier)


def fail():
    raise KeyError("lost")


@pytest.mark.parametrize(
    ("others", "says"),
    [
        (int, "KeyError: 'lost' (on rank 1)"),
        (dist.barrier, "waiting on rank 1\n  ranks 0, 2  barrier"),
        (lambda: threading.Event().wait(), "still running, and stopped"),
    ],
)
def test_an_exception_keeps_its_type_and_comes_before_the_timeout(others, says, dist_run):
    with pytest.raises(KeyError) as raised:
        dist_run(on_rank_1, fail, others, ranks=3, timeout=3600)
    assert raised.value.args == ("lost",)
    assert says in raised.value.__notes__[0]


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("act", [sys.exit, interrupt])
def test_leaving_early_is_no_pass_and_does_not_end_the_run(act, dist_run):
    with pytest.raises(DistReproError, match=r"\(on rank 1\)"):
        dist_run(on_rank_1, act, int)


@pytest.mark.parametrize(("torchs", "ours"), [(600, 2), (1, 600)])
def test_a_late_rank_whichever_timeout_comes_first(torchs, ours, dist_run):
    def start_late():
        if os.environ["RANK"] == "1":
            threading.Event().wait()
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=torchs))

    with pytest.raises(StallError, match="rank 1 is late at start-up") as raised:
        dist_run(start_late, init=False, timeout=ours)
    assert (raised.value.kind, raised.value.culprits) == ("init_timeout", [1])


def three_sizes():
    for size in (1, 2, 2):
        dist.all_reduce(torch.ones(size))


def test_an_injected_stall_is_a_transport_stall(dist_run):
    stall = faults.stall(op="all_reduce", numel=range(2, 9), at=2, ranks=1)
    with pytest.raises(StallError, match="all 3 ranks joined the all_reduce, and none") as raised:
        dist_run(three_sizes, ranks=3, timeout=2, faults=[stall])
    assert (raised.value.kind, raised.value.culprits) == ("transport_stall", [])
    assert "collective #3" in str(raised.value)
    assert "Injected on rank 1: faults.stall(" in str(raised.value)


def test_an_injected_kill(dist_run):
    with pytest.raises(RankCrashError, match="Injected on rank 1") as raised:
        dist_run(three_sizes, faults=[faults.kill(ranks=1, numel=2)])
    assert raised.value.findings[0].line.function == "three_sizes"


def test_survivors_may_handle_an_injected_kill(dist_run):
    def survive():
        with pytest.raises(RuntimeError):
            three_sizes()
        return "handled"

    killed = {"faults": [faults.kill(ranks=1, at=2)], "checks": {"rank_crash": False}}
    assert dist_run(survive, **killed).values == ["handled", None]
    with pytest.raises(RankCrashError):
        dist_run(on_rank_1, kill, int, checks={"rank_crash": False})


def sleeps_of(function):
    import time

    slept = []
    time.sleep = slept.append
    function()
    return slept


def test_delays_strike_where_chosen(dist_run):
    delay = faults.delay(7, ranks=[1], numel=2)
    assert dist_run(sleeps_of, three_sizes, faults=[delay]).values == [[], [7, 7]]


def test_jitter_follows_the_seed(dist_run):
    first, again, other = (
        dist_run(sleeps_of, three_sizes, jitter=20, seed=seed).values for seed in (1, 1, 2)
    )
    assert first == again != other
    assert first[0] != first[1]
    assert len(first[0]) == 6
    assert all(0 <= seconds <= 0.02 for seconds in first[0])
