"""A rank's first exception is shown, whatever its clean-up then does."""

import os
import queue
import threading
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist

from pytest_distrepro import DistReproError


def load(batch):
    return batch["labels"]


def train(clean_up):
    dist.barrier()
    try:
        load({} if dist.get_rank() == 1 else {"labels": 0})
        dist.all_reduce(torch.ones(1))
    finally:
        clean_up()


def hang():
    if dist.get_rank() == 1:
        threading.Event().wait()


def destroy_and_hang():
    rank = dist.get_rank()
    dist.destroy_process_group()
    if rank == 1:
        threading.Event().wait()


def leave():
    if dist.get_rank() == 1:
        os._exit(1)


def swallowing():
    with suppress(KeyError):
        train(dist.destroy_process_group)


def prefetching():
    batches = queue.SimpleQueue()
    batch = {} if dist.get_rank() == 1 else {"labels": 0}
    threading.Thread(target=lambda: batches.put(load(batch))).start()
    batches.get()
    dist.barrier()


@pytest.mark.parametrize(
    "program",
    [
        (train, dist.barrier),
        (train, hang),
        (train, destroy_and_hang),
        (train, leave),
        (swallowing,),
        (prefetching,),
    ],
    ids=lambda program: program[-1].__name__,
)
def test_the_line_that_raised_is_among_the_sites(program, dist_run):
    with pytest.raises(DistReproError) as raised:
        dist_run(*program, ranks=2, timeout=5)
    root_cause = raised.value.findings[0]
    assert root_cause.culprits == (1,)
    assert "KeyError: 'labels'" in root_cause.message
    assert (1, "load") in [(site.rank, site.stack[-1].function) for site in root_cause.sites]


def test_an_exception_that_was_dealt_with_is_not_blamed(dist_run):
    def recover():
        try:
            load({})
        except KeyError:
            dist.barrier()
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(1))

    with pytest.raises(DistReproError) as raised:
        dist_run(recover)
    assert "KeyError" not in str(raised.value)
