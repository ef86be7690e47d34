"""A report gives every reading that its evidence allows, and explains its own figures."""

import pytest

from pytest_distrepro._analysis.replicas import ReplicaLedger
from pytest_distrepro._analysis.rules.no_training import NoTraining, Reason
from pytest_distrepro._model.findings import Section, Site, State
from pytest_distrepro._model.records import Collective, Frame, Group
from pytest_distrepro._model.replicas import THE_END, Moment, ReplicaSet, Snapshot, Standing
from pytest_distrepro._model.run import RankLog, Run, Status
from pytest_distrepro._report.wording import explain, verdicts


def all_reduce(numel, line, **fields):
    stack = (Frame("train.py", line, "train"),)
    return Collective("all_reduce", "default", numel, numel, "float32", stack=stack, **fields)


EXTRA = all_reduce(1, 76)
IN_BACKWARD = all_reduce(21, 49, phase="backward", issuer="ddp")


def run_of(programs):
    logs = [RankLog(rank, Status.FINISHED, records=each) for rank, each in enumerate(programs)]
    return Run(logs, {"default": Group("default", tuple(range(len(logs))))})


def test_without_a_majority_a_lone_backward_pass_has_two_readings():
    advice = explain(run_of([[EXTRA], [IN_BACKWARD]]))[0].advice
    assert "Even out the batches" in advice
    assert "if only rank 0 makes the call at train.py:76, make it on every rank" in advice


def test_a_majority_settles_that_the_backward_pass_is_the_odd_one():
    verdict = explain(run_of([[EXTRA], [EXTRA], [IN_BACKWARD]]))[0]
    assert verdict.culprits == (2,)
    assert "makes the call" not in verdict.advice


def untrained(reason, shown_step):
    section = Section((Site(0, State.STEPPED, number=shown_step),))
    finding = NoTraining(sections=(section,), steps=96, reason=reason)
    return verdicts([finding], run_of([[]]))[0]


def test_a_step_that_is_not_the_headlines_is_explained():
    assert "Step 35 is the last that was." in untrained(Reason.NO_EFFECT, 35).notes[0]
    assert "recorded" not in untrained(Reason.NO_EFFECT, 96).message


@pytest.mark.parametrize("reason", [Reason.NO_GRADIENTS, Reason.NO_EFFECT])
def test_the_advice_on_zero_grad_is_last_and_conditional(reason):
    *others, last = untrained(reason, 96).advice.split(". ")
    assert last.startswith("If zero_grad")
    assert "zero_grad" not in " ".join(others)


def test_a_proven_divergence_says_how_to_silence_it():
    run = run_of([[], []])
    ledger = ReplicaLedger(run)
    ledger.declare(ReplicaSet("key", "default", "DDP", Standing.MANAGED, ("weight",)))
    for step in range(1, 9):
        for rank in range(2):
            digest = (2 * step + rank).to_bytes(4)
            ledger.add(rank, Snapshot("key", Moment(step, 0, True), digest, step, ()))
    for rank in range(2):
        ledger.add(rank, Snapshot("key", THE_END, (16 + rank).to_bytes(4), 8, ()))
    (verdict,) = explain(run)
    assert verdict.proven
    assert '{"replica_divergence": False}), or --ignore replica_divergence.' in verdict.message
