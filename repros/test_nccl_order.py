"""Orders that pass on gloo and jam NCCL, which runs a communicator's calls one after another.

Shows: on gloo, the prediction; on NCCL, the proof. Each fix passes on both without a warning.

Does not show: jams that depend on the size of NCCL's buffers. From torch 2.15 every group is set up
as it is made, so a first batch between two stages is no longer a bug.
"""

import pytest
import torch
import torch.distributed as dist

from pytest_distrepro import DistReproError

pytestmark = pytest.mark.dist(min_ranks=3, strict=True)


def wait_all(works):
    for work in works:
        work.wait()


def ring_of_receives(world, fixed):
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    incoming, outgoing = torch.ones(2, 4, device=world.device)
    if fixed:
        ops = [dist.P2POp(dist.irecv, incoming, before), dist.P2POp(dist.isend, outgoing, after)]
        wait_all(dist.batch_isend_irecv(ops))
    else:
        wait_all([dist.irecv(incoming, before), dist.isend(outgoing, after)])


def groups_in_the_order_of_readiness(world, fixed):
    groups = [dist.new_group(group_desc=name) for name in ("dense", "expert")]
    if world.rank == 0 and not fixed:
        groups.reverse()
    gradients = torch.ones(2, 4, device=world.device)
    wait_all([dist.all_reduce(gradients[n], group=groups[n], async_op=True) for n in (0, 1)])


def first_batch_between_two_stages(world, fixed):
    activations = torch.ones(4, device=world.device)
    if fixed:
        dist.all_reduce(activations)
    if world.rank < 2:
        transfer = dist.isend if world.rank == 0 else dist.irecv
        wait_all(dist.batch_isend_irecv([dist.P2POp(transfer, activations, 1 - world.rank)]))


def keys_and_values_by_tag(world, fixed):
    keys, values = torch.ones(2, 4, device=world.device)
    if world.rank == 0:
        wait_all([dist.isend(keys, 1, tag=1), dist.isend(values, 1, tag=2)])
    elif world.rank == 1 and fixed:
        wait_all([dist.irecv(keys, 0, tag=1), dist.irecv(values, 0, tag=2)])
    elif world.rank == 1:
        wait_all([dist.irecv(values, 0, tag=2), dist.irecv(keys, 0, tag=1)])


each_form = pytest.mark.parametrize(
    "form",
    [
        ring_of_receives,
        groups_in_the_order_of_readiness,
        first_batch_between_two_stages,
        keys_and_values_by_tag,
    ],
)


@each_form
@pytest.mark.xfail(raises=DistReproError, strict=True)
def test_bug(form, dist_world):
    if form is first_batch_between_two_stages and torch.__version__ >= "2.15":
        pytest.skip("this torch sets up every group as it is made")
    form(dist_world, fixed=False)


@each_form
def test_fix(form, dist_world, collectives):
    form(dist_world, fixed=True)
    assert collectives or dist_world.rank > 1
