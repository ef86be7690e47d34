"""Races between streams: nothing hangs and nothing raises, and the numbers are sometimes wrong.

Shows: four common forms, each found from the order of streams and events, and the wait that each
lacks. Only a virtual GPU can tell, so elsewhere the bugs are skipped.

Does not show: the wrong numbers, which take luck.
"""

import pytest
import torch
import torch.distributed as dist

from pytest_distrepro import RaceError

pytestmark = pytest.mark.dist(backend="nccl", min_ranks=2)


def side_stream(fixed):
    gradient, side = torch.ones(1024, device="cuda"), torch.cuda.Stream()
    gradient.mul_(2)
    if fixed:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        dist.all_reduce(gradient)
    torch.cuda.current_stream().wait_stream(side)
    return gradient[0].item()


def late_wait(fixed):
    gradient = torch.ones(1024, device="cuda")
    work = dist.all_reduce(gradient, async_op=True)
    if fixed:
        work.wait()
    doubled = gradient * 2
    work.wait()
    return doubled[0].item()


def early_free(fixed):
    activations, side = torch.ones(1024, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        doubled = activations * 2
        dist.all_reduce(doubled)
    if fixed:
        activations.record_stream(side)
    del activations
    torch.zeros(1024, device="cuda")
    side.synchronize()
    return doubled[0].item()


def non_blocking_copy(fixed):
    loss = torch.full((), 2.0, device="cuda")
    dist.all_reduce(loss)
    logged = loss.to("cpu", non_blocking=True)
    if fixed:
        torch.cuda.current_stream().synchronize()
    return logged.item()


each_form = pytest.mark.parametrize("form", [side_stream, late_wait, early_free, non_blocking_copy])


@each_form
@pytest.mark.xfail(raises=RaceError, strict=True)
@pytest.mark.skipif(
    "not (config.getoption('dist_virtual_gpus') or config.getini('dist_virtual_gpus'))",
    reason="needs virtual GPUs",
)
def test_bug(form):
    form(fixed=False)


@each_form
def test_fix(form, dist_world):
    assert form(fixed=True) == 2 * dist_world.size
