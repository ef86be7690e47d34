"""What the recorder takes for granted of torch's behaviour, one assumption a test.

These run bare torch in a world of one rank. So when a release breaks an assumption, its test fails
alone, where the recorder's own tests would fail by the hundred.
"""

import inspect
import subprocess
import sys
import traceback
from importlib import import_module

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

# The operations that the rules know how to pair.
KNOWN_OPS = {
    *("all_gather", "all_reduce", "all_to_all", "reduce_scatter", "reduce", "broadcast"),
    *("gather", "scatter", "barrier", "monitored_barrier", "send", "recv"),
}


@pytest.fixture
def private():
    """It is imported here, so that a missing name does not stop the collection of other tests."""
    return import_module("pytest_distrepro._torch_private.recording")


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # torch replaces it.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def calls_of(monkeypatch):
    """`calls_of(owner, name, note)` gives a list that gets `note(*arguments)` at each call."""

    def spy(owner, name, note=lambda *_, **__: None):
        original, notes = getattr(owner, name), []

        def noting(*args, **kwargs):
            notes.append(note(*args, **kwargs))
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, noting)
        return notes

    return spy


def test_the_hooks_can_be_installed():
    program = (
        "import torch.distributed.fsdp; from pytest_distrepro._record import hooks; hooks.install()"
    )
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


def test_every_operator_that_takes_a_group_is_a_known_operation(private):
    from pytest_distrepro._record.operators import Operator

    operators = {name: Operator(name, overload) for name, overload in private.c10d_operators()}
    unknown = [
        name for name, each in operators.items() if each.has_group and each.op not in KNOWN_OPS
    ]
    assert unknown == []
    assert {each.op for each in operators.values()} >= KNOWN_OPS


def test_collectives_pass_through_operators_whose_arguments_we_can_read(private, world):
    from pytest_distrepro._record.operators import Operator

    read = []

    class Reader(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args, kwargs=None):
            if operator.namespace == "c10d":
                call = Operator(operator.overloadpacket.__name__, operator).read(args, 1)
                read.append((call.op, call.numel_in, call.root, call.asynchronous))
            return operator(*args, **kwargs or {})

    values = torch.ones(3)
    with Reader():
        dist.all_reduce(values, async_op=True).wait()
        dist.broadcast(values, 0)
        dist.all_gather([torch.ones(3)], values)
        dist.barrier()
    assert read == [
        ("all_reduce", 3, None, True),
        ("broadcast", 3, 0, False),
        ("all_gather", 3, None, False),
        ("barrier", None, None, False),
    ]


def test_methods_that_issue_calls_say_in_their_docstrings_that_they_return_work(private):
    for owner in (dist.ProcessGroup, private.BACKEND):
        assert {"allreduce", "barrier", "send", "recv"} <= set(private.work_methods(owner))


def test_each_new_group_goes_through_the_helper(private, world, calls_of):
    parameters = set(inspect.signature(getattr(*private.NEW_GROUP)).parameters)
    assert parameters >= {"global_ranks_in_group", "backend", "group_name", "timeout", "device_id"}
    calls = calls_of(*private.NEW_GROUP)
    dist.new_group()
    assert len(calls) == 1


def test_a_batch_starts_by_checking_its_transfers(private, world, calls_of):
    calls = calls_of(*private.OPEN_BATCH)
    with pytest.raises(ValueError, match="p2p_op_list"):
        dist.batch_isend_irecv("no list")
    assert len(calls) == 1


def test_destroying_shuts_each_group_down_and_shows_whether_all_go(private, world, calls_of):
    group = dist.new_group()
    ends_all = calls_of(
        dist.ProcessGroup, "shutdown", lambda _: private.destroys_world(sys._getframe())
    )
    dist.destroy_process_group(group)
    dist.destroy_process_group()
    assert ends_all == [False, True]


def test_a_backward_pass_can_be_recognised_and_followed_to_its_end(private):
    seen = []

    def hook(_):
        seen.append(private.RUN_BACKWARD in [frame.name for frame in traceback.extract_stack()])
        private.after_backward(lambda: seen.append("ended"))
        seen.append(private.in_backward_task() != -1)

    (weight := torch.ones(1, requires_grad=True)).register_hook(hook)
    weight.backward()
    assert seen == [True, True, "ended"]


def test_ddp_copies_its_states_and_names_the_gradients_that_it_awaits(private, world, calls_of):
    copies = calls_of(*private.DDP_SYNC_STATES)
    layer = torch.nn.Linear(1, 1)
    layer.unused = torch.nn.Parameter(torch.ones(1))
    model = torch.nn.parallel.DistributedDataParallel(layer)
    model(torch.ones(1)).backward()
    assert len(copies) == 1
    assert private.ddp_awaited_gradients(model) == {2}


def test_fsdp2_gathers_reduces_and_ends_backward_where_we_hook_it(private, world, calls_of):
    from torch.distributed.fsdp import fully_shard

    from pytest_distrepro._torch_private import fsdp

    places = (fsdp.UNIT, "unshard"), fsdp.UNIT_REDUCE, fsdp.UNITS_END_BACKWARD
    calls = {name: calls_of(owner, name) for owner, name in places}
    model = fully_shard(torch.nn.Linear(1, 1), mesh=dist.init_device_mesh("cpu", (1,)))
    model(torch.ones(1, 1)).sum().backward()
    assert [name for name, made in calls.items() if not made] == []
