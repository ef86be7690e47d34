"""What the builder makes of events that arrive in an unlucky order."""

import pickle

import pytest

from pytest_distrepro._analysis.diagnosis import diagnose
from pytest_distrepro._model.channel import Chunk, StateReply, Withdrawn, framed
from pytest_distrepro._model.records import Collective, Group
from pytest_distrepro._model.run import RankLog, Role, Run, ThreadState
from pytest_distrepro._supervise.builder import RunBuilder

IN_THE_CALL = StateReply(
    (ThreadState("main", Role.WAITING, records=(0,), gpu="issuing"),), still=True
)


@pytest.mark.parametrize("events", [(IN_THE_CALL, Withdrawn()), (Withdrawn(), IN_THE_CALL)])
def test_nobody_waits_in_a_call_that_was_refused(events):
    run = Run([RankLog(0), RankLog(1)])
    before = Group("default", (0, 1)), Collective("barrier", device="cuda")
    data = b"".join(framed(pickle.dumps(event)) for event in (*before, *events))
    RunBuilder(run, print).take([Chunk(0, "events", data)])
    assert (run.ranks[0].waits_in, run.ranks[0].still, diagnose(run)) == ([], False, [])
