"""A world in which nothing was recorded is never a plain green."""

import multiprocessing
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from pytest_distrepro import DeadlockError, DistReproError, HazardWarning

OWN_WORLD = "import torch.distributed as d; d.init_process_group('gloo', store=d.HashStore(), {})"


def own_world():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def in_a_fork():
    (child := multiprocessing.get_context("fork").Process(target=own_world)).start()
    child.join()


def in_a_new_python():
    if os.environ["RANK"] == "0":
        subprocess.run([sys.executable, "-c", OWN_WORLD.format("rank=0, world_size=1")], check=True)


@pytest.mark.parametrize("alone", [int, own_world])
def test_ranks_that_never_join_one_world(alone, dist_run):
    with pytest.raises(DistReproError, match="the ranks never joined one process group"):
        dist_run(alone, init=False)


@pytest.mark.parametrize("start", [in_a_fork, in_a_new_python])
def test_children_that_do_all_the_work(start, dist_run):
    with pytest.raises(DistReproError, match=r"nothing was checked: ranks? 0") as raised:
        dist_run(start, init=start is in_a_new_python)
    assert raised.value.kind == "not_checked"


def test_a_helper_with_a_group_is_only_a_warning(dist_run):
    def with_a_helper():
        in_a_fork()
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(1))

    with pytest.warns(HazardWarning, match="not every call was checked"):
        dist_run(with_a_helper, init=False)


@pytest.mark.skipif(torch.cuda.is_available(), reason="accelerate joins by itself on GPUs")
def test_accelerate_joins_the_world_without_a_gpu(dist_run):
    def gather_on_one_rank():
        from accelerate import Accelerator

        if (accelerator := Accelerator()).is_main_process:
            accelerator.gather(torch.ones(1))

    with pytest.raises(DeadlockError, match="rank 1 never joins"):
        dist_run(gather_on_one_rank, ranks=2, init=False)


def test_a_world_of_only_some_ranks_is_named_as_left_out(dist_run, tmp_path):
    def regroup():
        rank = dist.get_rank()
        dist.barrier()
        dist.destroy_process_group()
        if rank < 2:
            dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
            dist.all_reduce(torch.ones(1))

    with pytest.warns(HazardWarning, match="ranks 0-1 use a group that is not part of this world"):
        dist_run(regroup, ranks=3)
