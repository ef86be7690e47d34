"""What is certain to jam NCCL fails, what may jam it warns, and torch's own patterns pass."""

import pytest
import torch
import torch.distributed as dist
from programs import on_this_rank
from torch import nn
from torch.distributed import pipelining

from pytest_distrepro import DistReproError, HazardWarning

quiet = pytest.mark.filterwarnings("error::pytest_distrepro.HazardWarning")
pytestmark = quiet
lazy_groups = pytest.mark.skipif(torch.__version__ >= "2.15", reason="every group is eager")


def wait_all(*works):
    for work in works:
        work.wait()


def crossed_groups(rank, size, backend=None):
    groups = [dist.new_group(backend=backend) for _ in range(2)][:: -1 if rank else 1]
    wait_all(*[dist.all_reduce(torch.ones(1), group=group, async_op=True) for group in groups])


def both_send_first(rank, size):
    work = dist.isend(torch.ones(1), dst=(rank + 1) % size)
    dist.recv(torch.empty(1), src=(rank - 1) % size)
    work.wait()


def matched_by_tag(rank, size):
    if rank == 0:
        wait_all(*[dist.isend(torch.ones(1), dst=1, tag=tag) for tag in (1, 2)])
    elif rank == 1:
        wait_all(*[dist.irecv(torch.empty(1), src=0, tag=tag) for tag in (2, 1)])


def first_batch_of_a_few(rank, size):
    if rank < 2:
        ops = [dist.P2POp(op, torch.ones(1), 1 - rank) for op in (dist.isend, dist.irecv)]
        wait_all(*dist.batch_isend_irecv(ops))


def receive_crosses_a_collective(rank, size):
    dist.monitored_barrier()
    work = dist.irecv(torch.empty(1), 1) if rank == 0 else None
    dist.all_reduce(torch.ones(1))
    if rank == 0:
        work.wait()
    elif rank == 1:
        dist.send(torch.ones(1), 0)


def receive_batch_before_send_batch(rank, size):
    receive = dist.P2POp(dist.irecv, torch.empty(1), (rank - 1) % size)
    send = dist.P2POp(dist.isend, torch.ones(1), (rank + 1) % size)
    wait_all(*dist.batch_isend_irecv([receive]), *dist.batch_isend_irecv([send]))


def never_waited(rank, size):
    dist.all_reduce(torch.ones(1), async_op=True)
    dist.barrier()


@pytest.mark.parametrize(
    ("program", "says"),
    [
        (crossed_groups, "several groups in different orders"),
        (both_send_first, "queued before the one its peer needs"),
        (matched_by_tag, "NCCL ignores tags"),
        pytest.param(first_batch_of_a_few, "batch_isend_irecv without rank 2", marks=lazy_groups),
        (receive_crosses_a_collective, "a transfer and a collective in different orders"),
        (receive_batch_before_send_batch, "a jam on NCCL is certain"),
        (never_waited, "never wait for an asynchronous operation"),
    ],
)
def test_a_hazard_only_warns_where_gloo_was_asked_for(program, says, dist_run):
    with pytest.warns(HazardWarning, match=says) as caught:
        dist_run(on_this_rank, program, ranks=3, backend="gloo")
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("program", [both_send_first, matched_by_tag])
def test_a_certain_jam_fails_where_gloo_only_stands_in(program, dist_run):
    with pytest.raises(DistReproError, match="is certain") as raised:
        dist_run(on_this_rank, program, ranks=3)
    assert (raised.value.kind, raised.value.findings[0].proven) == ("nccl_hazard", True)


def in_own_world(backend, program):
    dist.init_process_group(backend)
    on_this_rank(program)


def test_a_program_that_names_gloo_is_only_warned(dist_run):
    with pytest.warns(HazardWarning, match="is certain"):
        dist_run(in_own_world, "gloo", matched_by_tag, init=False)
    with pytest.raises(DistReproError, match="is certain"):
        dist_run(in_own_world, None, matched_by_tag, init=False)


def test_a_first_barrier_on_gloo_guesses_no_gpu(dist_run):
    results = dist_run(in_own_world, "gloo", lambda rank, size: dist.barrier(), init=False)
    assert results.traces[0].pattern == "|"


def waits_only_for_the_last(rank, size):
    works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2)]
    works[-1].wait()


def test_a_later_wait_orders_a_call_on_nccl_and_not_on_gloo(dist_run):
    with pytest.warns(HazardWarning, match="never wait"):
        dist_run(on_this_rank, waits_only_for_the_last)
    with pytest.raises(DistReproError, match="never wait"):
        dist_run(on_this_rank, waits_only_for_the_last, backend="gloo")


def cpu_groups_may_cross(rank, size):
    crossed_groups(rank, size, backend="gloo")


def batch_after_a_collective(rank, size):
    dist.barrier()
    first_batch_of_a_few(rank, size)


def batched_ring(rank, size):
    send = dist.P2POp(dist.isend, torch.ones(1), (rank + 1) % size)
    receive = dist.P2POp(dist.irecv, torch.ones(1), (rank - 1) % size)
    wait_all(*dist.batch_isend_irecv([send, receive]))


def polled_and_chained(rank, size):
    polled = dist.all_reduce(torch.ones(1), async_op=True)
    dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
    while not polled.is_completed():
        pass


@pytest.mark.parametrize(
    "program", [cpu_groups_may_cross, batch_after_a_collective, batched_ring, polled_and_chained]
)
def test_no_hazard(program, dist_run):
    assert dist_run(on_this_rank, program, ranks=3).traces[0]


def test_a_hazard_can_be_switched_off(dist_run):
    assert dist_run(on_this_rank, both_send_first, checks={"nccl_hazard": False}).traces[0]


@pytest.mark.dist(ranks=3, backend="gloo")
@pytest.mark.parametrize(
    ("name", "stages_per_rank"),
    [
        ("GPipe", 1),
        ("1F1B", 1),
        ("Interleaved1F1B", 2),
        ("LoopedBFS", 2),
        ("InterleavedZeroBubble", 2),
    ],
)
def test_pipeline_schedules(name, stages_per_rank, dist_world, collectives):
    count = stages_per_rank * dist_world.size
    stages = [
        pipelining.PipelineStage(nn.Linear(4, 4), index, count, dist_world.device)
        for index in range(dist_world.rank, count, dist_world.size)
    ]
    schedule = getattr(pipelining, f"Schedule{name}")(
        stages if stages_per_rank > 1 else stages[0], 6, loss_fn=nn.functional.mse_loss
    )
    inputs = [torch.ones(6, 4)] if dist_world.rank == 0 else []
    schedule.step(*inputs, target=torch.ones(6, 4))
    assert collectives.counts["send"] >= 6
