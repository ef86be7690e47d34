"""The recorder sees every collective, describes it rightly, and changes nothing."""

import gc
import json
import runpy
import subprocess
import threading
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from folders import CASES
from sessions import users_environment
from torch import nn
from torch.distributed import all_reduce as imported_early
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.nn.parallel import DistributedDataParallel

from pytest_distrepro import DeadlockError, MismatchError, Trace

on_ranks = pytest.mark.dist(ranks=2, backend="gloo")


@pytest.mark.dist(ranks=3, backend="gloo")
def test_every_op(dist_world, collectives):
    is_root = dist_world.rank == 1

    def parts():
        return [torch.ones(2) for _ in range(3)]

    imported_early(torch.ones(4, dtype=torch.int64), op=dist.ReduceOp.MAX)
    dist.all_gather(parts(), torch.ones(2))
    dist.all_gather_into_tensor(torch.ones(6), torch.ones(2))
    dist.reduce_scatter_tensor(torch.ones(2), torch.ones(6))
    dist.all_to_all_single(torch.ones(6), torch.ones(6))
    dist.broadcast(torch.ones(5), src=1)
    dist.reduce(torch.ones(5), dst=1)
    dist.gather(torch.ones(2), parts() if is_root else None, dst=1)
    dist.scatter(torch.ones(2), parts() if is_root else None, src=1)
    dist.barrier()

    at_root = 6 if is_root else None
    assert [(r.op, r.numel_in, r.numel_out, r.reduce_op, r.root) for r in collectives] == [
        ("all_reduce", 4, 4, "max", None),
        ("all_gather", 2, 6, None, None),
        ("all_gather", 2, 6, None, None),
        ("reduce_scatter", 6, 2, "sum", None),
        ("all_to_all", 6, 6, None, None),
        ("broadcast", 5, 5, None, 1),
        ("reduce", 5, 5, "sum", 1),
        ("gather", 2, at_root, None, 1),
        ("scatter", at_root, 2, None, 1),
        ("barrier", None, None, None, None),
    ]
    assert collectives.pattern == "LAARTBDGC|"
    first = collectives[0]
    assert (first.dtype, first.group, first.unit, first.phase) == (
        "int64",
        "default",
        None,
        "other",
    )
    assert [(frame.file, frame.function) for frame in first.stack] == [(__file__, "test_every_op")]
    collectives.assert_same_on_all_ranks()


@pytest.mark.dist(ranks=3, backend="gloo")
def test_peers_are_global_ranks(dist_world, collectives):
    group = dist.new_group([1, 2])
    if dist_world.rank == 1:
        dist.send(torch.ones(3), dst=2, group=group, tag=7)
    elif dist_world.rank == 2:
        dist.recv(torch.ones(3), src=1, group=group, tag=7)
    expected = [[], [("send", 2, 7)], [("recv", 1, 7)]][dist_world.rank]
    assert [(record.op, record.peer, record.tag) for record in collectives] == expected


@on_ranks
def test_ddp(collectives):
    model = DistributedDataParallel(nn.Linear(4, 2))
    with collectives.capture() as step:
        model(torch.ones(4)).sum().backward()
    assert [(r.op, r.numel_in, r.phase) for r in step] == [("all_reduce", 10, "backward")]


@on_ranks
def test_fsdp1(dist_world, collectives):
    model = FullyShardedDataParallel(nn.Linear(4, 2), device_id=dist_world.device)
    model(torch.ones(4)).sum().backward()
    assert collectives.forward.counts["all_gather"] >= 1
    assert collectives.backward.counts == {"reduce_scatter": 1}


@on_ranks
def test_dtensor_functional_and_threads(dist_world, collectives):
    partial = DTensor.from_local(torch.ones(3), dist_world.mesh, [Partial()])
    assert partial.redistribute(placements=[Replicate()]).to_local().tolist() == [2, 2, 2]
    assert funcol.all_gather_tensor(torch.ones(1), 0, dist_world.mesh).sum() == 2
    thread = threading.Thread(target=dist.barrier)
    thread.start()
    thread.join()
    assert collectives.pattern == "LA|"


def test_compilation_is_unchanged(dist_run, warm_python):
    script = str(CASES / "compiled.py")
    loopback = users_environment(GLOO_SOCKET_IFNAME="lo")
    without_plugin = json.loads(subprocess.check_output([warm_python, script], env=loopback))
    results = dist_run(
        lambda: runpy.run_path(script)["compile_and_count"](), ranks=1, backend="gloo"
    )
    assert results.values == [without_plugin]
    assert without_plugin[0] == [[4, 4]] * 2
    assert results.traces[0].pattern == "LL|L" * 2


@on_ranks
def test_nothing_is_kept_alive():
    gc.disable()
    tensor = torch.ones(1)
    work = dist.all_reduce(tensor, async_op=True)
    work.wait()
    handle = weakref.ref(work)
    del work
    assert handle() is None


@on_ranks
def test_traces_are_live_and_captures_end(collectives):
    assert isinstance(collectives, Trace)
    assert (str(collectives), collectives.counts, collectives.units) == ("no collectives", {}, {})
    dist.barrier()
    with collectives.capture() as step:
        for _ in range(3):
            dist.all_reduce(torch.ones(2))
        assert len(step) == 3
    dist.barrier()
    assert (step.pattern, collectives.pattern, collectives[1:3].pattern) == ("LLL", "|LLL|", "LL")
    assert "#2-4  all_reduce float32[2] sum  group default" in str(collectives)
    with pytest.raises(KeyError, match="no collective belongs to an FSDP2 unit 'layers'"):
        collectives.units["layers"]


@pytest.mark.dist(ranks=3, backend="gloo")
def test_a_difference_raises_on_every_rank_at_the_call(dist_world, collectives):
    pair = dist.new_group([0, 1])
    dist.barrier()
    if dist_world.rank < 2:
        dist.all_reduce(torch.ones(1), group=pair)
    with pytest.raises(MismatchError, match="rank 2 differs from the rest at #2") as raised:
        collectives.assert_same_on_all_ranks()
    assert "rank 2     nothing: its trace ends after #1" in str(raised.value)
    collectives[:1].assert_same_on_all_ranks()
    assert len(collectives) == 1 + (dist_world.rank < 2)


@pytest.mark.xfail(raises=DeadlockError, strict=True)
@on_ranks
def test_comparing_on_one_rank_alone_is_a_deadlock(dist_world, collectives):
    if dist_world.rank == 0:
        collectives.assert_same_on_all_ranks()


def test_the_traces_of_a_finished_world_compare(dist_run):
    def exchange():
        dist.barrier()
        (dist.recv if dist.get_rank() else dist.send)(torch.ones(1), 1 - dist.get_rank())
        return dist.get_rank()

    results = dist_run(exchange, ranks=2)
    assert results.values == [0, 1]
    results.traces[0][:1].assert_same_on_all_ranks()
    with pytest.raises(MismatchError, match="at #2"):
        results.traces[0].assert_same_on_all_ranks()
