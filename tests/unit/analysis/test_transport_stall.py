"""The network is suspected only once somebody has waited in vain."""

import pytest

from pytest_distrepro._model.records import Collective, Group
from pytest_distrepro._model.run import Ending, Failure, RankLog, Role, Run, Status, ThreadState
from pytest_distrepro._report.wording import explain


@pytest.mark.parametrize(("abandoned", "kind"), [(set(), "rank_error"), ({0}, "transport_stall")])
def test_a_backend_that_raises_in_a_call_that_all_have_joined(abandoned, kind):
    call = Collective("all_reduce", numel_in=1, numel_out=1)
    waiting = ThreadState("MainThread", Role.WAITING, records=(0,))
    failure = Failure("RuntimeError", "RuntimeError: no peer", issued=1, is_peer_failure=True)
    logs = [
        RankLog(0, Status.RUNNING, records=[call], threads=(waiting,)),
        RankLog(1, Status.FINISHED, records=[call], failure=failure, abandoned=abandoned),
    ]
    run = Run(logs, {"default": Group("default", (0, 1))}, ending=Ending.STOPPED)
    assert explain(run)[0].kind == kind
