"""Small distributed programs, each with its right diagnosis. Each takes its rank and world size.

A `# <- here` marks a line that the report must show. The labels are model-labelled.
"""

import concurrent.futures
import datetime
import fcntl
import inspect
import io
import multiprocessing.pool
import os
import queue
import signal
import tempfile
import threading
import time
from dataclasses import dataclass

import filelock
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP1
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader
from tqdm import tqdm


@dataclass
class Program:
    function: object
    ranks: int
    kind: str | None = None
    culprits: tuple = ()
    says: str = ""


BUGS, HEALTHY = {}, {}


def bug(kind, culprits, says="", ranks=3):
    def register(function):
        BUGS[function.__name__] = Program(function, ranks, kind, culprits, says)
        return function

    return register


def healthy(function):
    HEALTHY[function.__name__] = Program(function, 3)
    return function


def marked_lines(function):
    lines, first = inspect.getsourcelines(function)
    return {number for number, line in enumerate(lines, first) if "# <- here" in line}


def on_this_rank(function):
    return function(dist.get_rank(), dist.get_world_size())


def sharded(model, *units):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (*units, model):
        fully_shard(unit, mesh=mesh)
    return model


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))

    def forward(self, chosen):
        x = torch.ones(2, 6)
        for index in chosen:
            x = self.parts[index](x)
        return x.sum()


def mean(value):
    total = torch.tensor(value)
    dist.all_reduce(total)
    return total / dist.get_world_size()


@bug("collective_mismatch", [0], "which collective comes next")
def other_op(rank, size):
    if rank == 0:
        dist.broadcast(torch.ones(4), src=0)  # <- here
    else:
        dist.all_reduce(torch.ones(4))  # <- here


@bug("collective_mismatch", [2], "float32[5]")
def other_size(rank, size):
    dist.all_reduce(torch.ones(5 if rank == 2 else 4))  # <- here


@bug("collective_mismatch", [1], "dtype")
def other_dtype(rank, size):
    dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == 1 else torch.float32))  # <- here


@bug("collective_mismatch", [], "reduce op", ranks=2)
def other_reduce_op(rank, size):
    dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)  # <- here


@bug("collective_mismatch", [3], "root 3", ranks=4)
def other_root_in_a_subgroup(rank, size):
    group = dist.new_group([1, 2, 3])
    if rank:
        dist.broadcast(torch.ones(1), src=3 if rank == 3 else 1, group=group)  # <- here


@bug("collective_mismatch", [1], "Rank 0 sends 4 elements to rank 1, which expects 6")
def other_splits(rank, size):
    rows = [3, 2, 1] if rank == 1 else [2, 2, 2]
    dist.all_to_all_single(torch.empty(6, 2), torch.ones(6, 2), rows, [2, 2, 2])  # <- here


@bug("collective_mismatch", [1], "first parted at #1")
def skipped_object_gather(rank, size):
    if rank != 1:
        dist.all_gather_object([None] * size, "text")  # <- here
    dist.all_gather_into_tensor(torch.zeros(size, dtype=torch.int64), torch.tensor([9]))  # <- here
    dist.barrier()


@bug("collective_mismatch", [2], "Rank 2 has no gradient for parts.1.bias, parts.1.weight")
def equal_sizes_of_other_gradients(rank, size):
    sharded(Branches())([0, 2 if rank == 2 else 1]).backward()  # <- here


@bug("forward_order_violation", [1], "of model 2")
def two_models_in_another_order(rank, size):
    models = [sharded(nn.Linear(3, 3)), sharded(nn.Linear(3, 3))]
    for model in models[:: -1 if rank == 1 else 1]:
        model(torch.ones(3)).sum().backward()  # <- here


@bug("forward_order_violation", [1], "unit parts.2")
def skipped_unit(rank, size):
    model = Branches()
    sharded(model, *model.parts)([0, 2] if rank == 1 else [0, 1, 2]).backward()  # <- here


@bug("collective_mismatch", [1], "order differs: a, b")
def buffers_in_another_order(rank, size):
    model = nn.Linear(2, 2)
    for name in "ba" if rank == 1 else "ab":
        model.register_buffer(name, torch.ones(2))
    DDP(model)  # <- here


@bug("collective_mismatch", [1], "Rank 1 gave DDP no gradient for parts.1.weight, parts.1.bias")
def unused_parameters_then_a_barrier(rank, size):
    model = DDP(Branches())
    model([0, 2] if rank == 1 else [0, 1, 2]).backward()  # <- here
    dist.barrier()


@bug("collective_mismatch", [1], "was handling ValueError: bad batch", ranks=2)
def barrier_while_unwinding(rank, size):
    try:
        if rank == 1:
            raise ValueError("bad batch")
        mean(1.0)
    finally:
        dist.barrier()  # <- here
        threading.Event().wait()


@bug("collective_mismatch", [2], "Two threads share this group")
def thread_on_the_same_group(rank, size):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        if rank == 2:
            pool.submit(dist.barrier).result()  # <- here
        mean(1.0)


@bug("collective_mismatch", [0], "Only rank 0 is in a backward pass")
def extra_batch_then_a_metric(rank, size):
    model = DDP(nn.Linear(4, 1))
    for _ in range(3 if rank == 0 else 2):
        model(torch.ones(4)).sum().backward()  # <- here
    mean(1.0)


@bug("p2p_mismatch", [], "differ in their size", ranks=2)
def short_message(rank, size):
    if rank == 0:
        dist.send(torch.ones(3), dst=1)  # <- here
    else:
        dist.recv(torch.empty(5), src=0)  # <- here


@bug("p2p_mismatch", [], "differ in their size", ranks=2)
def long_message_to_any_source(rank, size):
    if rank == 0:
        dist.send(torch.ones(9), dst=1)  # <- here
    else:
        dist.recv(torch.empty(5))  # <- here


@bug("p2p_mismatch", [], "differ in their tag", ranks=2)
def other_tag(rank, size):
    if rank == 0:
        dist.send(torch.ones(3), dst=1, tag=1)  # <- here
    else:
        dist.recv(torch.empty(3), src=0, tag=2)  # <- here


@bug("missing_rank", [0], "first parted at #5")
def extra_metric(rank, size):
    if rank == 0:
        dist.barrier()
    else:
        dist.barrier()  # On another line, which is no fault.
    for step in range(6):
        mean(1.0)
        if (rank, step) == (0, 2):
            mean(90.0)  # <- here


@bug("missing_rank", [2], "rank 2 never joins")
def broadcast_without_one_rank(rank, size):
    if rank != 2:
        dist.broadcast(torch.ones(1), src=0)  # <- here


@bug("missing_rank", [0], "rank 0 issued")
def async_work_on_one_rank(rank, size):
    if rank == 0:
        dist.all_reduce(torch.ones(1), async_op=True)  # <- here


@bug("missing_rank", [2], "model.join()")
def uneven_batches(rank, size):
    model = DDP(nn.Linear(4, 1))
    for batch in torch.ones(8, 4)[rank::size]:
        model(batch).sum().backward()  # <- here


@bug("missing_rank", [2], "proven")
def uneven_batches_with_a_hook(rank, size):
    model = DDP(nn.Linear(4, 1))
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    for batch in torch.ones(8, 4)[rank::size]:
        model(batch).sum().backward()  # <- here


@bug("missing_rank", [0], "proven")
def ddp_on_one_rank(rank, size):
    if rank == 0:
        DDP(nn.Linear(4, 1))  # <- here


@bug("missing_rank", [0], "proven")
def full_tensor_on_one_rank(rank, size):
    tensor = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (size,)), [Shard(0)])
    if rank == 0:
        tensor.full_tensor()  # <- here


@bug("missing_rank", [1], "proven")
def functional_collective(rank, size):
    if rank != 1:
        funcol.reduce_scatter_tensor(torch.ones(size), "sum", 0, dist.group.WORLD) + 1  # <- here


@bug("missing_rank", [0], "proven")
def futures(rank, size):
    works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2 + (rank == 0))]
    torch.futures.wait_all([work.get_future().then(lambda done: done.value()) for work in works])


@bug("missing_rank", [2], "monitored_barrier")
def monitored_barrier(rank, size):
    if rank != 2:
        dist.monitored_barrier()  # <- here


@bug("missing_rank", [0], "proven")
def checkpoint_on_one_rank(rank, size):
    if rank == 0:
        dcp.save({"w": torch.ones(1)}, checkpoint_id=tempfile.mkdtemp())  # <- here


@bug("missing_rank", [0], "proven")
def waiting_for_a_stuck_thread(rank, size):
    if rank == 0:
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(mean, 1.0).result()


@bug("missing_rank", [1], "proven")
def with_loader_and_progress_bar(rank, size):
    loader = DataLoader(range(2 if rank == 1 else 9), num_workers=1, persistent_workers=True)
    for _ in tqdm(loader, file=io.StringIO()):
        mean(1.0)  # <- here


@bug("missing_rank", [0], "proven")
def with_idle_pools(rank, size):
    with multiprocessing.pool.ThreadPool(1), concurrent.futures.ThreadPoolExecutor() as executor:
        executor.submit(int).result()
        if rank == 0:
            mean(1.0)  # <- here


@bug("p2p_deadlock", [], "0 -> 1 -> 2 -> 0")
def ring_sends_first(rank, size):
    dist.send(torch.ones(4), dst=(rank + 1) % size)  # <- here
    dist.recv(torch.empty(4), src=(rank - 1) % size)


@bug("p2p_deadlock", [2], "rank 2 never sends")
def one_rank_never_sends(rank, size):
    if rank == 0:
        for source in range(1, size):
            dist.recv(torch.empty(1), src=source)  # <- here
    elif rank == 1:
        dist.send(torch.ones(1), dst=0)


@bug("p2p_deadlock", [0], "from any rank")
def one_receive_too_many(rank, size):
    if rank == 0:
        for _ in range(size):
            dist.recv(torch.empty(1))  # <- here
    else:
        dist.send(torch.ones(1), dst=0)
    dist.barrier()


@bug("p2p_deadlock", [0], "threw away", ranks=2)
def dropped_handle(rank, size):
    if rank == 0:
        dist.isend(torch.ones(4), dst=1)  # <- here
    dist.barrier()
    if rank == 1:
        dist.recv(torch.empty(4), src=0)  # <- here


@bug("p2p_hang_after_abort", [0], "destroyed its group", ranks=2)
def destroyed_too_soon(rank, size):
    if rank == 0:
        dist.destroy_process_group()  # <- here
    else:
        dist.recv(torch.empty(4), src=0)  # <- here


@bug("group_cycle", [0], "in different groups")
def groups_in_another_order(rank, size):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups[:: -1 if rank == 0 else 1]:
        dist.all_reduce(torch.ones(1), group=group)  # <- here


@bug("group_cycle", [], "ranks 0-1 wait for each other", ranks=4)
def cycle_beside_busy_ranks(rank, size):
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    if rank > 1:
        time.sleep(600)
    dist.all_reduce(torch.ones(1), group=groups[rank])  # <- here


@bug("group_creation", [2], "another group than the rest")
def skipped_new_group(rank, size):
    if rank < 2:
        dist.new_group([0, 1])  # <- here
    dist.new_group([0, 1, 2])  # <- here


@bug("group_creation", [0], "never call")
def new_group_on_one_rank(rank, size):
    if rank == 0:
        dist.new_group([0, 1, 2])  # <- here


@bug("unused_parameter", [1], "parts.1.weight, parts.1.bias")
def unused_on_one_rank(rank, size):
    model = DDP(Branches())
    model([0, 2] if rank == 1 else [0, 1, 2]).backward()  # <- here


@bug("unused_parameter", [], "parts.2.weight, parts.2.bias")
def unused_everywhere(rank, size):
    model = DDP(Branches())
    for _ in range(2):
        model([0, 1]).backward()  # <- here


@bug("unused_parameter", [], "for parts.0.weight, parts.0.bias. After DDP wrapped the model at")
def adapter_switched_after_ddp(rank, size):
    branches = Branches()
    branches.parts[1].requires_grad_(False)
    model = DDP(branches)
    branches.parts[0].requires_grad_(False)
    branches.parts[1].requires_grad_(True)
    for _ in range(2):
        model([1, 2]).backward()  # <- here


@bug("forward_order_violation", [1], "which FSDP1 unit comes next")
def fsdp1_adapter_switched_on_one_rank(rank, size):
    branches, cpu = Branches(), torch.device("cpu")
    branches.parts = nn.ModuleList(FSDP1(part, device_id=cpu) for part in branches.parts)
    FSDP1(branches, device_id=cpu)([0, 2 if rank == 1 else 1]).backward()  # <- here


@bug("missing_rank", [2], "give a placeholder requires_grad=True")
def placeholder_needs_no_gradient(rank, size):
    class Shared(torch.autograd.Function):
        forward = staticmethod(lambda context, tensor: tensor.clone())
        backward = staticmethod(lambda context, gradient: mean(1.0) * gradient)

    features = Shared.apply(torch.ones(1, requires_grad=rank != 2))
    (features + torch.ones(1, requires_grad=True)).backward()  # <- here


@bug("stall", [0], "rank 0 is stuck outside communication")
def starved_loader(rank, size):
    if rank == 0:
        queue.Queue().get()  # <- here
    mean(1.0)


@bug("stall", [0], "could still make the missing call")
def unknown_thread(rank, size):
    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
    if rank == 0:
        mean(1.0)  # <- here


@bug("stall", [1], "outside communication")
def holding_the_gil(rank, size):
    if rank == 1:
        sum(range(10**14))  # <- here
    mean(1.0)


@bug("collective_mismatch", [1], "the parts of a coalesced all_reduce")
def coalesced_in_another_order(rank, size):
    with dist._coalescing_manager():  # <- here
        for count in (5, 3) if rank == 1 else (3, 5):
            dist.all_reduce(torch.ones(count))


@bug("collective_mismatch", [1], "layout")
def sparse_on_one_rank(rank, size):
    dist.all_reduce(torch.ones(4).to_sparse() if rank == 1 else torch.ones(4))  # <- here


@bug("collective_mismatch", [], "a view with gaps")
def column_of_a_matrix(rank, size):
    dist.broadcast(torch.ones(4, 4)[:, 0], src=0)  # <- here


def shared_path():
    paths = [tempfile.mktemp()]
    dist.broadcast_object_list(paths)
    return paths[0]


@bug("missing_rank", [1], "which rank 1 holds")
def lock_held_across_a_barrier(rank, size):
    with open(path := shared_path(), "w") as file:  # noqa: PTH123
        if rank == 1:
            fcntl.flock(file, fcntl.LOCK_EX)
        dist.barrier()
        if rank == 1:
            os.unlink(path)  # noqa: PTH108
        fcntl.flock(file, fcntl.LOCK_EX)  # <- here
        dist.barrier()  # <- here


@bug("missing_rank", [0], "key 'ready'")
def key_is_set_too_late(rank, size):
    store = dist.distributed_c10d._get_default_store()
    if rank == 0:
        dist.barrier()  # <- here
        store.set("ready", "")
    else:
        store.wait(["ready"])  # <- here
        dist.barrier()


@healthy
def lock_taken_in_turns(rank, size):
    with filelock.FileLock(shared_path()):
        time.sleep(0.4)
    mean(1.0)


def join_anew(name, rank, size):
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    dist.init_process_group("gloo", store=dist.PrefixStore(name, store), rank=rank, world_size=size)
    mean(1.0)


def leave():
    dist.barrier()
    dist.destroy_process_group()


@healthy
def smaller_worlds_in_between(rank, size):
    leave()
    for smaller in (2, 1):
        if rank < smaller:
            join_anew(f"of {smaller}", rank, smaller)
            leave()
    join_anew("whole", rank, size)


@healthy
def ranks_swap_in_a_second_world(rank, size):
    leave()
    join_anew("swapped", [0, 2, 1][rank], size)


@healthy
def timeout_is_caught(rank, size):
    group = dist.new_group(backend="gloo")
    dist.all_reduce(torch.ones(1), group=group)
    group.set_timeout(datetime.timedelta(seconds=1))
    if rank == 0:
        with pytest.raises(RuntimeError):
            dist.all_reduce(torch.ones(1), group=group)
    mean(1.0)


@healthy
def callback_makes_the_call(rank, size):
    slow, first, second = (
        dist.new_group(pair, backend="gloo") for pair in ([0, 2], [0, 1], [0, 1])
    )
    if rank == 0:
        work = dist.all_reduce(torch.ones(1), group=slow, async_op=True)
        future = work.get_future().then(lambda _: dist.barrier(first))
        dist.barrier(second)
        future.wait()
    elif rank == 1:
        dist.barrier(first)
        dist.barrier(second)
    else:
        time.sleep(1)
        dist.all_reduce(torch.ones(1), group=slow)


@healthy
def signal_wakes_the_main_thread(rank, size):
    group, woken = dist.new_group(backend="gloo"), threading.Event()
    if rank == 0:
        signal.signal(signal.SIGALRM, lambda *_: woken.set())
        signal.setitimer(signal.ITIMER_REAL, 1)
        threading.Thread(target=mean, args=[1.0]).start()
        woken.wait()
    dist.barrier(group)
    if rank:
        mean(1.0)


@healthy
def straggler(rank, size):
    if rank == 1:
        time.sleep(1)
    mean(1.0)


@healthy
def barriers_on_other_lines(rank, size):
    if rank:
        dist.barrier()
    if not rank:
        dist.barrier()


@healthy
def joined_ddp(rank, size):
    model = DDP(nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)))
    with model.join():
        for _ in range(1 + rank):
            model(torch.ones(2, 4)).sum().backward()


@healthy
def ddp_is_freed_after_its_group(rank, size):
    model = DDP(nn.Linear(4, 4))
    for _ in range(4):
        model(torch.ones(2, 4)).sum().backward()
    dist.destroy_process_group()


@healthy
def slow_backward_behind_a_bucket(rank, size):
    model = DDP(Branches(), bucket_cap_mb=1e-5)
    model.module.parts[0].weight.register_hook(lambda _: time.sleep(0.3 * (rank == 1)))
    for _ in range(2):
        model([0, 1, 2]).backward()


@healthy
def unused_parameters_are_found(rank, size):
    model = DDP(Branches(), find_unused_parameters=True)
    for _ in range(2):
        model([rank]).backward()


@healthy
def late_thread_makes_the_call(rank, size):
    done = threading.Event()
    timer = threading.Timer(0.5, lambda: (mean(1.0), done.set()))
    if rank == 0:
        timer.start()
        done.wait()
    else:
        mean(1.0)


@healthy
def thread_outlives_the_test(rank, size):
    if rank == 0:
        threading.Timer(0.2, mean, [1.0]).start()
    else:
        mean(1.0)


@healthy
def receives_from_any_source(rank, size):
    if rank == 0:
        assert sorted(dist.recv(torch.empty(2)) for _ in range(size - 1)) == [1, 2]
    else:
        time.sleep(0.2 * (size - rank))
        dist.send(torch.ones(2), dst=0)


@healthy
def send_is_kept_through_a_barrier(rank, size):
    work = dist.isend(torch.ones(1), dst=1) if rank == 0 else None
    if rank == 1:
        dist.recv(torch.empty(1), src=0)
    dist.barrier()
    del work


@healthy
def uneven_exchanges(rank, size):
    plan = [[1, 0, 3], [2, 2, 1], [0, 4, 2]]
    sends, receives = plan[rank], [row[rank] for row in plan]
    dist.all_to_all_single(torch.empty(sum(receives)), torch.ones(sum(sends)), receives, sends)
    dist.gather_object("x" * rank, [None] * size if rank == 0 else None)
    dist.scatter_object_list([None], ["x" * n for n in range(size)] if rank == 0 else None)


@healthy
def wait_with_a_plan_b(rank, size):
    side = dist.new_group(backend="gloo")
    mean(1.0)  # On NCCL, a group's first call blocks even if it is asynchronous.
    if rank == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        try:
            work.wait(datetime.timedelta(seconds=0.5))
        except RuntimeError:
            dist.barrier(side)
        work.wait()
    else:
        dist.barrier(side)
        dist.all_reduce(torch.ones(1))


@healthy
def groups_of_one_and_empty_tensors(rank, size):
    dist.all_reduce(torch.ones(rank + 1), group=dist.new_group([rank]))
    dist.all_reduce(torch.empty(0))
    dist.all_reduce(torch.eye(2).to_sparse())
    dist.destroy_process_group()


@bug("collective_mismatch", [1], "run the same collectives in different orders")
def two_functions_in_opposite_orders(rank, size):
    def reduce_loss():
        dist.all_reduce(torch.ones(1))  # <- here

    def reduce_accuracy():
        dist.all_reduce(torch.zeros(1))  # <- here

    for reduce in (reduce_loss, reduce_accuracy)[:: -1 if rank == 1 else 1]:
        reduce()


@bug("collective_mismatch", [0], "run the same collectives in different orders")
def two_lines_swapped_in_one_branch(rank, size):
    loss, accuracy = torch.ones(1), torch.zeros(1)
    if rank == 0:
        dist.all_reduce(loss)  # <- here
        dist.all_reduce(accuracy)
    else:
        dist.all_reduce(accuracy)  # <- here
        dist.all_reduce(loss)


@healthy
def ranks_take_turns_at_a_role(rank, size):
    def contribute():
        dist.all_reduce(torch.ones(1))

    def abstain():
        dist.all_reduce(torch.zeros(1))

    for owner in range(size):
        if rank == owner:
            contribute()
        else:
            abstain()
    for owner in range(size):
        (contribute if rank == owner else abstain)()


@bug("collective_mismatch", [2], "Rank 2 has the shape [3, 2]")
def transposed_on_one_rank(rank, size):
    dist.all_reduce(torch.ones((3, 2) if rank == 2 else (2, 3)))  # <- here


@bug("p2p_mismatch", [], "differ in their shape", ranks=2)
def received_transposed(rank, size):
    if rank == 0:
        dist.send(torch.ones(2, 3), 1)  # <- here
    else:
        dist.recv(torch.empty(3, 2), 0)  # <- here


@healthy
def one_buffer_in_several_shapes(rank, size):
    dist.all_reduce(torch.ones([(6,), (1, 2, 3), (2, 3, 1)][rank]))


@bug("unwaited_work", [], "never wait for an asynchronous operation")
def result_is_never_waited_for(rank, size):
    dist.all_reduce(torch.ones(4), async_op=True)  # <- here


@bug("unwaited_work", [1], "rank 1 changes the tensor of an asynchronous operation")
def written_before_the_wait(rank, size):
    work = dist.all_reduce(total := torch.ones(4), async_op=True)  # <- here
    if rank == 1:
        total /= size
    work.wait()


@healthy
def writes_that_miss_the_call_in_flight(rank, size):
    buckets = torch.ones(8).chunk(2)
    work = dist.all_reduce(buckets[0], async_op=True)
    buckets[1].mul_(2)
    work.wait()

    work = dist.all_reduce(total := torch.ones(4), async_op=True)
    dist.barrier()
    total /= size
    work.wait()

    # In these two it is gloo that writes to the input.
    parts = [torch.ones(4) for _ in range(size)]
    gathering = dist.all_gather(parts, parts[rank], async_op=True)
    averaging = dist.all_reduce(total, dist.ReduceOp.AVG, async_op=True)
    for work in (gathering, averaging):
        while not work.is_completed():
            pass

    with torch.inference_mode():
        dist.all_reduce(torch.ones(4), async_op=True).wait()
        dist.all_reduce(total, async_op=True).wait()
