"""Properties of the analysis over generated schedules, and its rules on hand-built records."""

from dataclasses import replace

import pytest
import schedules
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_distrepro._analysis.ledger import Ledger
from pytest_distrepro._analysis.waits import deadlocked, stuck_ranks
from pytest_distrepro._model.records import Collective, Frame
from pytest_distrepro._model.run import Ending, Role, ThreadState
from pytest_distrepro._model.verdicts import error_for
from pytest_distrepro._report.wording import explain

thorough = settings(max_examples=200)


def verdict(findings):
    return (findings[0].kind, list(findings[0].culprits)) if findings else None


def is_proven(run):
    ledger = Ledger(run)
    return deadlocked(ledger, stuck_ranks(ledger))


@thorough
@given(schedules.valid())
def test_a_valid_schedule_has_no_finding(schedule):
    assert explain(schedules.on_paper(schedule)) == []


@thorough
@given(schedules.mutated(list(schedules.CHANGES)))
def test_a_changed_collective_is_found_and_its_rank_named(schedule):
    findings = explain(schedules.on_paper(schedule))
    assert verdict(findings) == ("collective_mismatch", [schedule.mutated])


@thorough
@given(schedules.mutated(["drop", "add"]))
def test_a_dropped_or_added_collective_is_found_and_no_innocent_blamed(schedule):
    (finding,) = explain(schedules.on_paper(schedule))
    assert schedule.mutated in {site.rank for site in finding.sites}
    assert finding.culprits in ((schedule.mutated,), ()), finding.message
    if {record.group for program in schedule.programs for record in program} == {"default"} and all(
        record.peer is None for program in schedule.programs for record in program
    ):
        assert finding.culprits == (schedule.mutated,)


@thorough
@given(schedules.mutated(["drop", "dtype"], transfers=True))
def test_a_changed_or_dropped_transfer_is_found(schedule):
    (finding,) = explain(schedules.on_paper(schedule))
    assert schedule.mutated in {site.rank for site in finding.sites}


@thorough
@given(schedules.valid(), st.data())
def test_a_slow_rank_is_never_a_deadlock(schedule, data):
    slow = data.draw(st.integers(0, len(schedule.programs) - 1))
    done = data.draw(st.integers(0, len(schedule.programs[slow])))
    del schedule.programs[slow][done:]
    run = schedules.on_paper(schedule)
    run.ranks[slow].threads = (ThreadState("main", Role.ACTIVE),)
    assert not is_proven(run)


def world(programs):
    return schedules.on_paper(
        schedules.Schedule({"default": tuple(range(len(programs)))}, programs)
    )


def test_the_proof_needs_stillness_and_no_free_thread():
    run = world([[Collective("barrier")], []])
    assert is_proven(run)
    finished = run.ranks[1]
    for role, proven in {Role.ACTIVE: False, Role.PARKED: True, Role.SERVICE: True}.items():
        finished.threads = (ThreadState("other", role),)
        assert is_proven(run) == proven
    run.ranks[0].still = False
    assert not is_proven(run)


@pytest.mark.parametrize("ending", [Ending.STOPPED, Ending.TIMEOUT])
@pytest.mark.parametrize(
    "first_call",
    [
        lambda rank: Collective("all_reduce", numel_in=rank + 1),
        lambda rank: Collective("send", numel_in=1, peer=(rank + 1) % 32),
        lambda rank: Collective("recv", numel_out=rank + 1, peer=(rank + 1) % 32),
    ],
)
def test_a_report_for_32_ranks_fits_a_screen(first_call, ending):
    stack = (Frame("train.py", 41, "step", "dist.call()"),)
    run = world([[replace(first_call(rank), stack=stack)] for rank in range(32)])
    run.ending = ending
    lines = str(error_for(*explain(run))).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 110
