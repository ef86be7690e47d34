"""Small programs for NCCL, each with its right diagnosis, as `programs.py` has them for gloo.

Each takes its rank, and starts in an NCCL world on its own card, unless it has `own_init`. That
world is lazy up to torch 2.14.
"""

import os
import tempfile
import threading

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from programs import Program
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

LARGE = 1 << 19  # Elements, more than NCCL's buffers hold.
BUGS, HEALTHY, OWN_INIT, NEEDS_LAZY_GROUPS = {}, {}, set(), set()


def bug(kind, culprits, says="", ranks=2):
    def register(function):
        BUGS[function.__name__] = Program(function, ranks, kind, culprits, says)
        return function

    return register


def healthy(function):
    HEALTHY[function.__name__] = Program(function, 3)
    return function


def own_init(function):
    OWN_INIT.add(function)
    return function


def needs_lazy_groups(function):
    NEEDS_LAZY_GROUPS.add(function)
    return function


def join_eagerly(rank, backend="nccl"):
    torch.cuda.set_device(rank)
    dist.init_process_group(backend, device_id=torch.device("cuda", rank))


def ones(count=4):
    return torch.ones(count, device="cuda")


def connected_group():
    group = dist.new_group()
    dist.all_reduce(ones(), group=group)
    torch.cuda.synchronize()
    return group


def wait_all(*works):
    for work in works:
        work.wait()


def exchange(rank, count=4):
    ops = [dist.P2POp(op, ones(count), 1 - rank) for op in (dist.isend, dist.irecv)]
    wait_all(*dist.batch_isend_irecv(ops))


@bug("missing_rank", [], "rank 1 never joins")
def hang_after_a_batch(rank):
    exchange(rank)
    with dist._coalescing_manager():
        for _ in range(2):
            dist.all_gather_into_tensor(ones(8), ones(4))
    if rank == 0:
        total = ones()
        dist.all_reduce(total)  # <- here
        total.tolist()  # <- here


@bug("p2p_mismatch", [], "rank 1 never receives")
def buffered_send_after_a_batch(rank):
    exchange(rank)
    if rank == 0:
        wait_all(*dist.batch_isend_irecv([dist.P2POp(dist.isend, ones(), 1)]))  # <- here


@bug("p2p_deadlock", [], "This depends on the link")
def large_sends_first(rank):
    for sender in range(2):
        (dist.send if rank == sender else dist.recv)(ones(), 1 - rank)
    dist.send(ones(LARGE), 1 - rank)  # <- here
    dist.recv(ones(LARGE), 1 - rank)


@bug("p2p_deadlock", [], "through transfers and collectives")
@own_init
def transfer_crosses_a_collective(rank):
    join_eagerly(rank)
    dist.all_reduce(ones())
    (dist.recv if rank == 0 else dist.send)(ones(), 1 - rank)
    if rank == 0:
        work = dist.irecv(ones(), 1)  # <- here
        dist.all_reduce(ones())
        work.wait()
    else:
        dist.all_reduce(ones())  # <- here
        dist.send(ones(), 0)


@bug("group_cycle", [2], "in different groups", ranks=3)
def hosts_far_ahead_of_crossed_groups(rank):
    groups = [dist.new_group() for _ in range(2)]
    for group in groups:
        dist.all_reduce(ones(), group=group)
    for group in groups[:: -1 if rank == 2 else 1]:
        dist.all_reduce(ones(), group=group)  # <- here
    for _ in range(50):
        dist.all_reduce(ones(), group=groups[0])


@bug("missing_rank", [2], "with a batch of transfers", ranks=3)
@needs_lazy_groups
def first_batch_of_a_few(rank):
    dist.barrier(dist.new_group())  # Its wait for the GPU must not be taken for the next one.
    if rank < 2:
        exchange(rank)  # <- here


@bug("missing_rank", [1], "rank 1 never joins", ranks=3)
def early_receive_is_not_to_blame(rank):
    stages = dist.new_group([0, 2])
    dist.all_reduce(ones())
    if rank != 1:
        (dist.recv if rank == 0 else dist.send)(ones(), 2 - rank, stages)
        early = dist.irecv(ones(), 2, stages) if rank == 0 else None
        total = ones()
        dist.all_reduce(total)  # <- here
        total.tolist()
        early.wait() if early else dist.send(total, 0, stages)


@bug("group_creation", [2], "split", ranks=3)
@own_init
def eager_group_of_members_alone(rank):
    join_eagerly(rank)
    if rank < 2:
        dist.new_group([0, 1])  # <- here


@bug("group_creation", [2], "rank 2 never calls", ranks=3)
@own_init
def mesh_on_some_ranks(rank):
    join_eagerly(rank)
    if rank < 2:
        init_device_mesh("cuda", (1, 3), mesh_dim_names=("replicas", "shards"))  # <- here


@bug("p2p_mismatch", [], "NCCL ignores tags")
def told_apart_by_tags(rank):
    transfer, tags = (dist.isend, (1, 2)) if rank == 0 else (dist.irecv, (2, 1))
    wait_all(*[transfer(ones(), 1 - rank, tag=tag) for tag in tags])  # <- here


@bug("collective_mismatch", [], "device type")
@own_init
def one_tensor_stays_on_the_cpu(rank):
    join_eagerly(rank, "cpu:gloo,cuda:nccl")
    dist.all_reduce(ones() if rank else torch.ones(4))  # <- here


@bug("wrong_device", [1], "rank 1 uses cuda:0, the GPU of rank 0; its own is cuda:1")
@own_init
def device_is_never_set(rank):
    dist.init_process_group("nccl")
    dist.all_gather_object([None, None], rank)  # <- here


@bug("wrong_device", [1, 2], "Pass map_location", ranks=3)
def loaded_onto_the_first_card(rank):
    dist.all_reduce(ones())
    torch.cuda.synchronize()  # Or the run may be stopped with that call in flight on every rank.
    dist.broadcast(torch.ones(4, device="cuda:0"), 0)  # <- here


@bug("unwaited_work", [], "never wait")
def never_waited(rank):
    dist.all_reduce(ones(), async_op=True)  # <- here


@bug("missing_rank", [], "rank 1 never joins")
def hook_in_a_backward_on_another_thread(rank):
    model = nn.Linear(4, 1, device="cuda")
    dist.all_reduce(ones())
    if rank == 0:
        model.weight.register_hook(lambda gradient: dist.all_reduce(gradient))  # <- here

    def train():
        torch.cuda.set_device(rank)
        model(ones()).sum().backward()  # <- here

    (thread := threading.Thread(target=train)).start()
    thread.join()


@bug("p2p_deadlock", [1], "NCCL passes a broadcast from rank to rank", ranks=3)
def broadcast_through_a_rank_that_waits(rank):
    host, group = dist.new_group(backend="gloo"), connected_group()
    if rank == 1:
        dist.recv(torch.ones(1), 2, host)  # <- here
    dist.broadcast(ones(), 0, group)  # <- here
    torch.cuda.synchronize()
    if rank == 2:
        dist.send(torch.ones(1), 1, host)


@bug("group_cycle", [], "while destroying a group")
def destroyed_before_and_after_a_barrier(rank):
    host, group = dist.new_group(backend="gloo"), connected_group()
    if rank == 0:
        dist.destroy_process_group(group)  # <- here
    dist.barrier(host)  # <- here
    if rank == 1:
        dist.destroy_process_group(group)


@bug("missing_rank", [], "rank 1 never joins")
def one_rank_leaves_early(rank):
    group = connected_group()
    if rank == 0:
        dist.all_reduce(total := ones(), group=group)  # <- here
        total.tolist()
    dist.destroy_process_group()


@bug("group_cycle", [], "in different groups")
def blocking_wait_under_its_old_name(rank):
    os.environ["NCCL_BLOCKING_WAIT"] = "true"
    groups = connected_group(), connected_group()
    dist.all_reduce(ones(), group=groups[rank], async_op=True).wait()  # <- here


@bug("group_cycle", [], "NCCL keeps the host of ranks 0-1 inside the call")
@own_init
def crossed_groups_while_launches_block(rank):
    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    join_eagerly(rank)
    groups = connected_group(), connected_group()
    for group in groups[:: -1 if rank else 1]:
        dist.all_reduce(ones(), group=group, async_op=True)  # <- here


@bug("group_cycle", [], "NCCL keeps the host of rank 0 inside the call")
def second_algorithm_connects_late(rank):
    os.environ["NCCL_ALGO"] = "Ring;AllReduce:Tree"
    host, group = dist.new_group(backend="gloo"), dist.new_group()
    dist.broadcast(ones(), 0, group)
    if rank == 0:
        dist.all_reduce(ones(), group=group, async_op=True)  # <- here
    dist.barrier(host)  # <- here


@bug("group_cycle", [], "waiting for the GPU")
def cache_is_emptied_behind_a_lone_call(rank):
    host, group = dist.new_group(backend="gloo"), connected_group()
    torch.empty(1 << 22, device="cuda")  # Leaves a block to free.
    if rank == 0:
        dist.all_reduce(ones(), group=group)  # <- here
        torch.cuda.empty_cache()  # <- here
    dist.barrier(host)  # <- here


@healthy
def only_one_rank_destroys_its_groups(rank):
    connected_group()
    if rank == 0:
        dist.destroy_process_group()


@healthy
def straggler_in_the_ring_and_at_the_end(rank):
    """Rank 1 is late for longer than any wait needs to be believed."""
    group = connected_group()
    if rank == 1:
        threading.Event().wait(2.5)
    dist.broadcast(ones(), 0, group)
    dist.destroy_process_group()


@healthy
@needs_lazy_groups
def groups_of_members_alone(rank):
    if rank < 2:
        dist.all_reduce(ones(), group=dist.new_group([0, 1], use_local_synchronization=True))
        dist.all_reduce(ones(), group=dist.new_group([0, 1]))


@healthy
def gloo_beside_nccl(rank):
    control = dist.new_group([0, 2], backend="gloo")
    if rank != 1:
        dist.monitored_barrier(control)
    assert dist.get_backend() == "nccl"
    assert dist.distributed_c10d._get_object_coll_device() == "cuda"
    dist.barrier()


@healthy
@own_init
def cpu_and_cuda_calls_in_either_order(rank):
    join_eagerly(rank, "cpu:gloo,cuda:nccl")
    dist.all_reduce(ones())
    tensors = [ones(4), torch.ones(2)][:: -1 if rank else 1]
    wait_all(*[dist.all_reduce(tensor, async_op=True) for tensor in tensors])


@healthy
@own_init
def eager_mesh_and_a_first_batch_of_a_few(rank):
    join_eagerly(rank)
    if rank < 2:
        exchange(rank)
    mesh = init_device_mesh("cuda", (1, 3), mesh_dim_names=("replicas", "shards"))
    dist.barrier(mesh.get_group("shards"))


@healthy
@own_init
def device_is_left_to_the_mesh(rank):
    dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
    init_device_mesh("cuda", (3,))
    dist.all_reduce(ones())


@healthy
def checkpoint_is_saved_in_the_background(rank):
    folder = [tempfile.mkdtemp()]
    dist.broadcast_object_list(folder)
    on_cpu = dist.new_group(backend="gloo")
    saving = dcp.async_save({"weight": ones()}, checkpoint_id=folder[0], process_group=on_cpu)
    dist.all_reduce(ones())
    saving.result()


@healthy
def large_exchange_and_a_straggler(rank):
    dist.all_reduce(ones())
    if rank == 1:
        threading.Event().wait(1)
    if rank < 2:
        exchange(rank, LARGE)
    dist.all_reduce(total := ones())
    assert total.tolist() == [3] * 4
