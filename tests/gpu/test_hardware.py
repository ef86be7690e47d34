"""NCCL's path: on one real card by `make test-gpu`, and on virtual ones by `make test-virtual`."""

import os
import subprocess

import psutil
import pytest
import torch
import torch.distributed as dist

from pytest_distrepro import DeadlockError, HazardWarning, MismatchError, StallError, faults, lora

on_nccl = pytest.mark.dist(ranks=2, backend="nccl")


def ones(count=4):
    return torch.ones(count, device="cuda")


@on_nccl
@pytest.mark.filterwarnings("error:barrier")
def test_the_default_group_is_plain_nccl(dist_world, collectives):
    dist.all_reduce(tensor := ones())
    assert tensor.tolist() == [2] * 4
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(4))
    dist.barrier()
    assert [record.device for record in collectives] == ["cuda", "cuda"]
    assert (dist.get_backend(), torch.cuda.current_device()) == ("nccl", dist_world.device.index)


def test_the_refusal_of_a_cpu_tensor_says_what_to_do(dist_run):
    with pytest.raises(RuntimeError, match="No backend type") as raised:
        dist_run(lambda: dist.all_reduce(torch.ones(1)), ranks=2, backend="nccl")
    assert "Move the tensor to the rank's GPU" in raised.value.__notes__[0]


@pytest.mark.parametrize("order", ["device sync", "later wait"])
def test_a_call_that_something_later_orders_is_only_suspected(order, dist_run):
    def without_its_own_wait():
        dist.all_reduce(ones(), async_op=True)
        if order == "device sync":
            torch.cuda.synchronize()
        else:
            dist.all_reduce(ones(), async_op=True).wait()

    with pytest.warns(HazardWarning, match="A later call or sync waits for it"):
        dist_run(without_its_own_wait, ranks=2, backend="nccl")


@on_nccl
def test_units_and_the_users_line_from_the_autograd_thread(collectives):
    lora.train_step(lora.build(lora.LoraCase(depth=6)))
    assert collectives.backward.pattern == "AAARARARARARAR"
    assert all(__file__ in {frame.file for frame in record.stack} for record in collectives)


@on_nccl
@pytest.mark.filterwarnings("error::pytest_distrepro.HazardWarning")
def test_batched_transfers(dist_world, collectives):
    incoming, peer = torch.zeros_like(ones()), 1 - dist_world.rank
    ops = [dist.P2POp(dist.isend, ones(), peer), dist.P2POp(dist.irecv, incoming, peer)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    assert (incoming.sum().item(), collectives.pattern) == (4, "><")


def test_a_mismatch(dist_run):
    with pytest.raises(MismatchError):
        dist_run(lambda: dist.all_reduce(ones(4 + dist.get_rank())), ranks=2, backend="nccl")


def hang():
    dist.all_reduce(ones())
    if dist.get_rank() == 0:
        dist.all_reduce(ones())


def test_a_rank_stuck_in_a_kernel_is_killed(dist_run, tmp_path):
    def sign_and_hang():
        (tmp_path / str(os.getpid())).touch()
        hang()

    with pytest.raises(DeadlockError, match="collective #2"):
        dist_run(sign_and_hang, ranks=2, backend="nccl")
    assert [psutil.pid_exists(int(file.name)) for file in tmp_path.iterdir()] == [False, False]


@pytest.mark.skipif("config.option.dist_virtual_gpus", reason="asks the driver of a real card")
def test_a_killed_rank_frees_its_gpu(dist_run):
    def users():
        query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
        return subprocess.check_output(query).split()

    before = users()
    with pytest.raises(DeadlockError):
        dist_run(hang, ranks=2, backend="nccl")
    assert users() == before


def test_the_flight_recorder_shows_where_an_injected_stall_holds_the_gpu(dist_run):
    def three():
        for count in (1, 2, 3):
            dist.all_reduce(ones(count))

    stall = faults.stall(ranks=1, numel=2)
    with pytest.raises(StallError, match="collective #2") as raised:
        dist_run(three, ranks=2, backend="nccl", timeout=10, faults=[stall])
    assert raised.value.kind == "transport_stall"
    assert [site.action for site in raised.value.findings[0].sites] == [
        "all_reduce float32[2] sum"
    ] * 2
