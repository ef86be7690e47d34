"""How a node finds its seat, compares its checkout, and notices silence."""

import socket
import sys
from types import SimpleNamespace

import pytest

from pytest_distrepro._launch.cluster import checkout
from pytest_distrepro._launch.cluster.link import NodeLink
from pytest_distrepro._launch.cluster.rendezvous import NodeError, Seat, find_seat, first_host
from pytest_distrepro._model.errors import InputError


def test_a_file_may_be_absent_unless_it_was_imported(tmp_path, monkeypatch):
    for name in ("imported_here", "reproducer"):
        (tmp_path / f"{name}.py").write_text("")
    module = SimpleNamespace(__file__=str(tmp_path / "imported_here.py"))
    monkeypatch.setitem(sys.modules, "imported_here", module)
    survey = checkout.ModuleSurvey(tmp_path)
    sources = survey.new_files()
    assert checkout.differing(sources) == []
    for path in tmp_path.glob("*.py"):
        path.unlink()
    assert checkout.differing(sources) == [tmp_path / "imported_here.py"]
    assert survey.new_files() == {}


def test_a_silent_node_is_lost():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as connection,
    ):
        link = NodeLink(connection, "node 1", patience=0.05)
        with pytest.raises(NodeError, match=r"lost node 1: no answer in 0\.05 s"):
            link.receive()
        link.close()


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("a,b", "a"), ("gpu[007-010,012],login1", "gpu007"), ("r[1-2]n[03,07]", "r1n03"), ("x", "x")],
)
def test_the_first_of_slurms_hosts(hosts, first):
    assert first_host(hosts) == first


SRUN = {
    "SLURM_PROCID": "1",
    "SLURM_NTASKS": "2",
    "SLURM_JOB_ID": "9",
    "SLURM_JOB_NODELIST": "n[4-5]",
}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "x", "RANK": "2", "WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "1"}


def test_torchrun_inside_srun_goes_by_torchrun():
    variables = {**SRUN, **TORCHRUN, "MASTER_ADDR": "head", "MASTER_PORT": "5"}
    assert find_seat(variables) == Seat(2, 3, "head", 5, store_is_up=False)


def test_each_slurm_step_has_a_port_of_its_own():
    seats = [find_seat({**SRUN, "SLURM_STEP_ID": step}) for step in "01"]
    assert seats[0][:3] == (1, 2, "n4")
    assert seats[0].port != seats[1].port


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({}, "need a launcher"),
        ({**TORCHRUN, "LOCAL_WORLD_SIZE": "8"}, "--nproc-per-node=1, not 8"),
        ({**SRUN, "MASTER_PORT": "http"}, "MASTER_PORT to be a whole number"),
    ],
)
def test_a_wrong_launch_is_explained(variables, message):
    with pytest.raises(InputError, match=message):
        find_seat(variables)
