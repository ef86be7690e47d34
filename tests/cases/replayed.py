"""Programs to record and replay: `replayed.py NAME`, on four ranks."""

import os
import signal
import sys
import threading

import torch
import torch.distributed as dist
from torch import ones

dist.init_process_group("gloo")
rank = dist.get_rank()
following, previous = (rank + 1) % 4, (rank - 1) % 4


def extra_metric():
    for step in range(3):
        dist.all_reduce(ones(1))
        if rank == 0 and step == 1:
            dist.all_reduce(ones(1))


def other_reduce_op():
    dist.all_reduce(ones(3), dist.ReduceOp.MAX if rank == 2 else dist.ReduceOp.SUM)


def other_dtype():
    dist.broadcast(ones(4, dtype=torch.int32 if rank == 0 else torch.float32), src=0)


def wrong_splits():
    expected = [2, 1, 1, 1] if rank == 1 else [1] * 4
    dist.all_to_all_single(ones(sum(expected)), ones(4), expected, [1] * 4)


def crossed_groups():
    rows = [dist.new_group(ranks, group_desc="row") for ranks in ([0, 1], [2, 3])]
    columns = [dist.new_group(ranks, group_desc="column") for ranks in ([0, 2], [1, 3])]
    dist.all_reduce(ones(4), group=rows[rank // 2] if rank in (0, 3) else columns[rank % 2])


def skipped_group():
    if rank != 2:
        dist.new_group([0, 1])
    dist.new_group([1, 2])


def ring_sends_first():
    dist.send(ones(4), following)


def dropped_handle():
    if rank == 0:
        dist.isend(ones(4), 1)
    dist.barrier()
    if rank == 1:
        dist.recv(ones(4), 0)


def short_send():
    """Only the other pair's transfer shows that the sender is the odd one."""
    if rank % 2:
        dist.recv(ones(8), previous)
    else:
        dist.send(ones(8 if rank else 6), following)


def long_send_to_any_source():
    if rank == 0:
        dist.recv(ones(2))
    elif rank == 1:
        dist.send(ones(4), 0)


def send_held_through_a_barrier():
    handle = dist.isend(ones(2), 1) if rank == 0 else None
    if rank == 1:
        dist.recv(ones(2), 0)
    dist.barrier()
    del handle


def destroys_early():
    if rank == 1:
        dist.destroy_process_group()
    elif rank == 0:
        dist.recv(ones(4), 1)


def blocked_loader():
    if rank == 3:
        threading.Event().wait()
    dist.barrier()


def killed():
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


def raises():
    assert rank != 2, "'''\"\"\"\\"
    dist.barrier()


def every_op():
    pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
    parts = [ones(2) for _ in range(4)] if rank == 1 else None
    for _ in range(3):
        for _ in range(5):
            dist.all_gather([ones(3), ones(3)], ones(3), group=pair)
            dist.reduce_scatter(ones(2), [ones(2)] * 4)
        dist.all_reduce(ones(2, dtype=torch.int64), dist.ReduceOp.MIN, async_op=True).wait()
        dist.reduce(ones(2), dst=2)
        dist.gather(ones(2), parts, dst=1)
        dist.scatter(ones(2), parts, src=1)
        dist.all_to_all_single(ones(4), ones(4))
        dist.all_to_all_single(ones(4 * (rank + 1)), ones(10), [rank + 1] * 4, [1, 2, 3, 4])
        ring = dist.P2POp(dist.isend, ones(2), following), dist.P2POp(dist.irecv, ones(2), previous)
        for work in dist.batch_isend_irecv(list(ring)):
            work.wait()
        (dist.recv if rank % 2 else dist.send)(ones(5), rank ^ 1, tag=7)
        dist.monitored_barrier()
        dist.barrier()


for _ in range(20):
    dist.all_reduce(ones(16))
globals()[sys.argv[1]]()
