"""The race detector: each bug is found from the ordering alone, and each repair silences it."""

import io
import threading
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from pytest_distrepro._torch_private import nccl
from pytest_distrepro._virtual import races

HOST, DEFAULT, SIDE, NCCL = "host", "default_stream", "side_stream", "nccl_stream"
BUGS = {}


def bug(first, second, memory="same_tensor"):
    """Registers `function(side, fixed)`. Each access is an operator and what runs it."""

    def register(function):
        BUGS[function.__name__] = function, (first, second, memory)
        return function

    return register


def ones(*shape):
    return torch.ones(shape or (256,), device="cuda")


def main():
    return torch.cuda.default_stream()


def let_the_watchdog_poll():
    time.sleep(0.25)  # A busy machine makes this less searching, and never makes it fail.


@bug(("mul_", DEFAULT), ("all_reduce", SIDE))
def side_stream_does_not_wait(side, fixed):
    values = ones().mul_(2)
    if fixed:
        side.wait_stream(main())
    with side:
        dist.all_reduce(values)


@bug(("all_reduce", SIDE), ("item", DEFAULT))
def side_stream_is_not_awaited(side, fixed):
    values = ones()
    side.wait_stream(main())
    with side:
        dist.all_reduce(values)
    let_the_watchdog_poll()
    if fixed:
        main().wait_stream(side)
    values[0].item()


@bug(("add_", DEFAULT), ("sum", SIDE))
def event_is_recorded_too_early(side, fixed):
    values, ready = ones(), torch.cuda.Event()
    ready.record()
    values.add_(1)
    if fixed:
        ready.record()
    with side:
        ready.wait()
        values.sum()


@bug(("all_reduce", NCCL), ("div_", DEFAULT))
def result_is_used_before_the_wait(side, fixed):
    values = ones()
    work = dist.all_reduce(values, async_op=True)
    let_the_watchdog_poll()
    if fixed:
        work.wait()
    values.div_(2)
    work.wait()


@bug(("all_gather", NCCL), ("sum", SIDE))
def wait_is_under_another_stream(side, fixed):
    parts = [ones(), ones()]
    work = dist.all_gather(parts, ones(), async_op=True)
    with side if fixed else main():
        work.wait()
    with side:
        parts[1].sum()


@bug(("all_reduce", NCCL), ("broadcast", NCCL))
def two_groups_share_a_buffer(side, fixed):
    values, other = ones(), dist.new_group()
    work = dist.all_reduce(values, async_op=True)
    if fixed:
        work.wait()
    dist.broadcast(values, 0, other, async_op=True).wait()


@bug(("send", NCCL), ("zero_", DEFAULT))
def send_buffer_is_overwritten(side, fixed):
    outgoing, peer = ones(), 1 - dist.get_rank()
    ops = [dist.P2POp(dist.isend, outgoing, peer), dist.P2POp(dist.irecv, ones(), peer)]
    works = dist.batch_isend_irecv(ops)
    outgoing.sum()  # Two reads are no race.
    for work in works if fixed else ():
        work.wait()
    outgoing.zero_()


@bug(("mul", SIDE), ("zeros", DEFAULT), "freed_early")
def record_stream_is_missing(side, fixed):
    values = ones()
    side.wait_stream(main())
    with side:
        values * 2
    if fixed:
        values.record_stream(side)
    del values
    torch.zeros(256, device="cuda")


@bug(("all_reduce", SIDE), ("zeros", DEFAULT), "freed_early")
def buffer_of_a_collective_is_freed(side, fixed):
    values = ones()
    side.wait_stream(main())
    with side:
        dist.all_reduce(values)
    let_the_watchdog_poll()
    if fixed:
        main().wait_stream(side)
    del values
    torch.zeros(256, device="cuda")


@bug(("ones", DEFAULT), ("zero_", SIDE), "reused")
def empty_tensor_is_filled_on_another_stream(side, fixed):
    ones()
    values = torch.empty(256, device="cuda")
    if fixed:
        side.wait_stream(main())
    with side:
        values.zero_()


@bug(("to", SIDE), ("sum", DEFAULT))
def prefetched_batch_is_not_awaited(side, fixed):
    with side:  # The pinned allocator finds the first copy over as it serves the second.
        batches = [torch.ones(256).pin_memory().cuda(non_blocking=True) for _ in range(2)]
    if fixed:
        main().wait_stream(side)
    batches[0].sum()


@bug(("to", DEFAULT), ("item", HOST))
def host_reads_a_non_blocking_copy(side, fixed):
    loss = ones(1).to("cpu", non_blocking=True)
    loss.view(1, 1).detach()
    if fixed:
        main().synchronize()
    loss.item()


@bug(("copy_", SIDE), ("tolist/numpy/save", HOST))
def host_awaits_the_wrong_stream(side, fixed):
    pinned = torch.empty(256, pin_memory=True)
    with side:
        pinned.copy_(ones(), non_blocking=True)
    (side if fixed else main()).synchronize()
    pinned.tolist()


@bug(("copy_", DEFAULT), ("tolist/numpy/save", HOST))
def host_hands_it_to_numpy(side, fixed):
    pinned = torch.empty(256, pin_memory=True).copy_(ones(), non_blocking=True)
    done = main().record_event()
    while fixed and not done.query():
        pass
    pinned.numpy()


@bug(("to", DEFAULT), ("tolist/numpy/save", HOST))
def host_saves_a_checkpoint_too_soon(side, fixed):
    weights = ones().to("cpu", non_blocking=True)
    if fixed:
        main().synchronize()
    torch.save({"weights": weights}, io.BytesIO())


@bug(("to", DEFAULT), ("fill_", HOST))
def host_refills_a_staging_buffer(side, fixed):
    staging = torch.ones(256).pin_memory()
    staging.cuda(non_blocking=True)
    staging.sum()
    if fixed:
        torch.cuda.synchronize()
    staging.fill_(2)


@bug(("add_", DEFAULT), ("add_", SIDE))
def slices_overlap(side, fixed):
    matrix = ones(64, 8)
    side.wait_stream(main())
    matrix[:, :4].add_(1)
    with side:
        matrix[:, 4 if fixed else 3 :].add_(1)


@bug(("add_", DEFAULT), ("index_put_", SIDE))
def indexed_rows_overlap(side, fixed):
    matrix, rows = ones(8, 8), torch.tensor([0, 3 if fixed else -4], device="cuda")
    side.wait_stream(main())
    matrix[4:].add_(1)
    with side:
        matrix.index_put_((rows,), ones(8))


@bug(("add_", DEFAULT), ("gather", SIDE))
def indices_pick_from_what_is_written_whole(side, fixed):
    values, places = ones(), torch.arange(4, device="cuda")
    side.wait_stream(main())
    values[4 if fixed else 0 :].add_(1)
    with side:
        values.gather(0, places)


@bug(("mul", DEFAULT), ("all_reduce", SIDE))
def hook_reduces_on_a_side_stream(side, fixed):
    def reduce(weight):
        if fixed:
            side.wait_stream(main())
        with side:
            dist.all_reduce(weight.grad)

    weight = ones().requires_grad_()
    weight.register_post_accumulate_grad_hook(reduce)
    (weight * 2).sum().backward()


@bug(("add_", SIDE), ("nonzero", DEFAULT))
def only_our_own_thread_has_polled(side, fixed):
    with side:
        values = ones().add_(1)
    poller = threading.Thread(target=side.query, name="user" if fixed else "distrepro monitor")
    poller.start()
    poller.join()
    values.nonzero()


def join(rank, store):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=2)
    dist.all_reduce(ones())


def race_in(function, *args):
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    sent = []
    races.watch(SimpleNamespace(send=sent.append))
    function(*args)
    return sent[0] if sent else None


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_and_its_fix(on_ranks, name):
    function, expected = BUGS[name]

    @on_ranks(2)
    def _(rank, store):
        join(rank, store)
        assert race_in(function, torch.cuda.Stream(), True) is None
        race = race_in(function, torch.cuda.Stream(), False)
        accesses = race.first, race.second
        assert (*((each.op, each.runner) for each in accesses), race.memory) == expected
        assert race.first.stack != race.second.stack
        assert name in {frame.function for frame in race.first.stack}


def test_a_send_has_ended_once_its_peer_has_replied(on_ranks):
    def reuse(back, waits_for_reply):
        request, reply = ones(), ones()
        if dist.get_rank() == 1:
            dist.recv(reply, 0)
            dist.send(reply, 0, back)
            return
        handles = dist.isend(request, 1), dist.irecv(reply, 1, back)
        if waits_for_reply:
            handles[1].wait()
        request.zero_()

    @on_ranks(2)
    def _(rank, store):
        join(rank, store)
        back = dist.new_group()
        assert race_in(reuse, back, True) is None
        assert bool(race_in(reuse, back, False)) == (rank == 0)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="this torch has no nccl2")
def test_on_nccl2_only_a_wait_orders_a_call_that_torch_has_found_finished(on_ranks):
    def finished_early(waits, is_functional=False):
        if is_functional:
            values = functional.all_reduce(ones(), "sum", dist.group.WORLD)
        else:
            work = dist.all_reduce(values := ones(), async_op=True)
        time.sleep(1.1 if waits else 0.1)  # Its watchdog polls every second.
        dist.all_reduce(ones(), async_op=True)  # And so does each call.
        if waits and not is_functional:
            work.wait()
        values.sum().item()

    def after_a_barrier():
        pinned = ones().to("cpu", non_blocking=True)
        dist.barrier()
        pinned.sum()

    @on_ranks(2)
    def _(rank, store):
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl2", store=store, rank=rank, world_size=2)
        dist.all_reduce(ones())
        assert race_in(finished_early, True) is None
        assert race_in(finished_early, True, True) is None
        assert race_in(after_a_barrier) is None
        assert race_in(finished_early, False).first.runner == NCCL
        for function in (side_stream_is_not_awaited, wait_is_under_another_stream):
            assert race_in(function, torch.cuda.Stream(), True) is None
            assert race_in(function, torch.cuda.Stream(), False)


def test_what_is_safe_raises_no_alarm(on_ranks):
    def safe(side):
        ops = [dist.all_reduce]
        if not nccl.is_nccl2_in_use():  # nccl2 holds only the inputs, so there this is a race.
            ops.append(lambda x, **how: dist.all_gather([ones(), ones()], x, **how))
        for op in ops:
            for _ in range(3):  # torch holds these tensors until its watchdog sees the end.
                op(ones(), async_op=True)
                let_the_watchdog_poll()

        work = dist.all_reduce(values := ones(), async_op=True)
        while not work.is_completed():
            pass
        values.add_(1)

        dist.all_reduce(values, async_op=True)
        dist.all_reduce(values)  # One communicator keeps its order.

        work = dist.broadcast(values, 0, async_op=True)
        if dist.get_rank() == 0:
            values.sum()
        work.wait()

        norm, batch = torch.nn.BatchNorm1d(4).cuda().eval(), ones(2, 4)
        side.wait_stream(main())
        for stream in (side, main(), side, main()):
            with stream:
                norm(batch)
                torch.ones(4).pin_memory().cuda(non_blocking=True)

        dist.all_reduce(values, group=dist.new_group(backend="gloo"))
        values.add_(1).sum().item()

    @on_ranks(2)
    def _(rank, store):
        join(rank, store)
        assert race_in(safe, torch.cuda.Stream()) is None
