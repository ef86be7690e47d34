"""A prediction from gloo follows the NCCL backend of the torch that ran."""

from dataclasses import replace

import pytest

from pytest_distrepro._model.records import Collective, Group, Meeting
from pytest_distrepro._model.run import RankLog, Run, Status
from pytest_distrepro._report.wording import explain

OLD = {"torch": "2.14.1+cu130"}
OPTED_IN = {**OLD, "env TORCH_DIST_USE_NCCL2": "1"}
OPTED_OUT = {"torch": "2.15.0", "env TORCH_DIST_USE_NCCL2": "0"}
NEW = {"torch": "2.16.0+cpu"}

SEND = Collective("send", numel_in=1, peer=1, dtype="float32")
RECV = Collective("recv", numel_out=1, peer=0, dtype="float32")
REDUCE = Collective("all_reduce", numel_in=1, numel_out=1, dtype="float32")


def predictions(environment, programs, made=((), (), ()), *, has_device=True, cpu_only=False):
    """`made` has, for each rank, the members of the groups that it called `new_group` for."""
    groups = {"default": Group("default", (0, 1, 2), has_device=has_device)}
    logs = []
    for rank, records in enumerate(programs):
        log = RankLog(rank, Status.FINISHED, records=records, environment=environment)
        for members in made[rank]:
            groups[str(members)] = Group(str(members), members, cpu_only=cpu_only)
            log.meetings.append(Meeting("new_group", str(members), members))
        logs.append(log)
    return [" ".join(verdict.message.split()) for verdict in explain(Run(logs, groups))]


def test_a_first_transfer_needs_the_whole_group_only_on_a_lazy_nccl2():
    programs = [[SEND], [RECV], []]
    (message,) = predictions(OPTED_IN, programs)
    assert "a transfer without rank 2: without device_id, a jam on NCCL is certain" in message
    assert "the nccl2 backend of torch 2.14.1." in message
    assert predictions(OLD, programs) == predictions(NEW, programs) == []


@pytest.mark.parametrize("environment", [OLD, OPTED_OUT])
def test_half_a_batch_misses_its_peer_only_on_the_old_backend(environment):
    programs = [[REDUCE, replace(SEND, batched=True, opens_batch=True)], [REDUCE, RECV], [REDUCE]]
    (message,) = predictions(environment, programs)
    assert "only one side of this transfer" in message
    assert "the ProcessGroupNCCL backend" in message
    assert predictions(OPTED_IN, programs) == predictions(NEW, programs) == []


def test_a_receive_that_crosses_a_collective_is_certain_to_jam_on_nccl2():
    early = replace(RECV, asynchronous=True)
    programs = [[REDUCE, REDUCE, SEND], [REDUCE, early, REDUCE], [REDUCE, REDUCE]]
    assert "a jam on NCCL is certain" in predictions(NEW, programs)[0]


@pytest.mark.parametrize(
    ("has_device", "misguesses", "warns"),
    [(False, True, True), (True, True, False), (False, False, False)],
)
def test_a_first_barrier_may_set_up_a_lazy_group_on_the_wrong_gpu(has_device, misguesses, warns):
    barrier = Collective("barrier", device="cuda", misguesses_card=misguesses)
    logs = [RankLog(rank, Status.FINISHED, records=[barrier]) for rank in range(2)]
    groups = {"default": Group("default", (0, 1), has_device=has_device)}
    headlines = [verdict.headline for verdict in explain(Run(logs, groups, backend="nccl"))]
    assert ["starts with a barrier" in headline for headline in headlines] == [True] * warns


GATHER = Collective("all_gather", numel_in=1, numel_out=3, dtype="float32", form="tensor")
GATHER_LIST = replace(GATHER, form="list")


def test_a_list_that_meets_a_tensor_is_predicted_to_jam_only_on_nccl2():
    programs = [[GATHER, GATHER_LIST], [GATHER, GATHER], [GATHER, GATHER]]
    (message,) = predictions(NEW, programs)
    assert "a list, and others one tensor: a jam on NCCL is certain" in message
    assert "collective #2" in message
    assert predictions(OLD, programs) == predictions(NEW, [[GATHER, GATHER_LIST]] * 3) == []


@pytest.mark.parametrize(("backend", "culprits"), [("nccl", []), ("nccl2", [(1,)])])
def test_a_list_that_meets_a_tensor_is_a_mismatch_only_on_nccl2(backend, culprits):
    calls = [replace(call, device="cuda") for call in (GATHER, GATHER_LIST, GATHER)]
    logs = [RankLog(rank, Status.FINISHED, records=[call]) for rank, call in enumerate(calls)]
    groups = {"default": Group("default", (0, 1, 2), nccl=backend)}
    assert [verdict.culprits for verdict in explain(Run(logs, groups, backend="nccl"))] == culprits


def test_every_rank_must_split_equally_often_from_2_15():
    programs, by_members = [[REDUCE]] * 3, [[(0, 1)], [(0, 1)], []]
    (message,) = predictions(NEW, programs, by_members)
    assert "without NCCL's split by rank 2: a jam on NCCL is certain" in message
    assert predictions(OLD, programs, by_members) == []
    assert predictions(NEW, programs, by_members, cpu_only=True) == []
    assert predictions(NEW, programs, [[(0, 1)], [(0, 1)], [(2,)]]) == []
