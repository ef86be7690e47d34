"""Real bugs on real ranks get their right diagnosis, and their look-alikes get none."""

from datetime import timedelta

import programs
import pytest
import torch.distributed as dist

from pytest_distrepro import DeadlockError, DistReproError, MismatchError, StallError

ERRORS = {
    "collective_mismatch": MismatchError,
    "p2p_mismatch": MismatchError,
    "forward_order_violation": MismatchError,
    "stall": StallError,
    "unwaited_work": DistReproError,
}


@pytest.mark.parametrize("name", programs.BUGS)
def test_bug(name, dist_run):
    bug = programs.BUGS[name]
    timeout = 2 if bug.kind == "stall" else 120
    with pytest.raises(DistReproError) as raised:
        dist_run(programs.on_this_rank, bug.function, ranks=bug.ranks, timeout=timeout)

    error = raised.value
    assert (error.kind, error.culprits) == (bug.kind, bug.culprits), error
    assert type(error) is ERRORS.get(bug.kind, DeadlockError)
    assert bug.says in " ".join(str(error).split())
    shown = {frame.line for site in error.findings[0].sites for frame in site.stack}
    assert programs.marked_lines(bug.function) <= shown, error


@pytest.mark.filterwarnings("error::pytest_distrepro.HazardWarning")
@pytest.mark.parametrize("name", programs.HEALTHY)
def test_healthy(name, dist_run):
    # A world of only some ranks is not compared, and test_not_checked.py has the warning for that.
    checks = {"not_checked": name != "smaller_worlds_in_between"}
    program = programs.HEALTHY[name].function
    assert dist_run(programs.on_this_rank, program, ranks=3, checks=checks).traces[0]


def test_a_check_can_be_switched_off(dist_run):
    off = {"collective_mismatch": False}
    results = dist_run(programs.on_this_rank, programs.other_reduce_op, ranks=2, checks=off)
    assert [trace[0].reduce_op for trace in results.traces] == ["sum", "max"]


@pytest.mark.filterwarnings("error::pytest_distrepro.HazardWarning")
def test_a_monitored_barrier_may_be_expected_to_fail(dist_run):
    def probe():
        group = dist.new_group()
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError):
                dist.monitored_barrier(group, timeout=timedelta(seconds=1))
        dist.barrier()

    traces = dist_run(probe, checks={"missing_rank": False}).traces
    assert [trace.pattern for trace in traces] == ["||", "|"]


def test_a_hang_whose_check_is_off_still_fails(dist_run):
    with pytest.raises(StallError, match="switches off the check for missing_rank"):
        dist_run(
            programs.on_this_rank,
            programs.ddp_on_one_rank,
            ranks=2,
            timeout=3,
            checks={"missing_rank": False},
        )
