"""The recorder works in processes that we did not start, with no pytest and no supervisor."""

import subprocess
import sys

import pytest
from folders import CASES
from sessions import users_environment

from pytest_distrepro._analysis.diagnosis import diagnose
from pytest_distrepro._model.channel import Chunk, EventReader, Identity
from pytest_distrepro._model.run import RankLog, Run, Status
from pytest_distrepro._watch.builder import RunBuilder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("events")
    command = [sys.executable, CASES / "spawned.py", folder]
    subprocess.run(command, env=users_environment(GLOO_SOCKET_IFNAME="lo"), check=True, timeout=300)
    return folder


@pytest.mark.parametrize(
    ("attached", "ops"),
    [("early", ["barrier", "all_reduce"]), ("late", ["all_reduce", "barrier"])],
)
def test_its_records_are_diagnosed(folder, attached, ops):
    run = Run([RankLog(0), RankLog(1)])
    builder = RunBuilder(run, print)
    for file in folder.glob(f"{attached}-*"):
        data = file.read_bytes()
        (identity,) = (event for event in EventReader({}).feed(data) if type(event) is Identity)
        assert identity.size == 2
        builder.take([Chunk(identity.rank, "events", data)])

    for log in run.ranks:
        assert (log.status, [record.op for record in log.records]) == (Status.FINISHED, ops)
        assert "torch" in log.environment
    assert [log.records[ops.index("all_reduce")].reduce_op for log in run.ranks] == ["sum", "max"]
    (finding,) = diagnose(run)
    assert finding.kind == "collective_mismatch"
    assert {site.stack[-1].function for site in finding.sites} == {"disagree"}
