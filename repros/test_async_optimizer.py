"""Incident 2 (pytorch/pytorch#152623): the communication of a sharded optimizer, at small size.

Each step all-reduces every gradient asynchronously. The parameters are then dealt to the ranks in
turn, and each round's updates are shared by an async all-gather whose input is one of its outputs.
A placeholder, repeated, pads the last round.

Shows: that the pattern is symmetric and gives a single process's result, with futures and with
work handles.

Does not show: the hang, which came in some runs on NCCL 2.26.2 and never on gloo. One pass proves
little: on GPUs, use `--dist-repeat`.
"""

import pytest
import torch
import torch.distributed as dist

PARAMETERS, STEPS = 11, 10
WAITS = {"futures": lambda work: work.get_future().wait(), "handles": lambda work: work.wait()}


def gradient(parameter, rank, step):
    return parameter.cos() * (rank + 1) + step


def updated(parameter, total):
    return parameter - 0.01 * total.tanh()


def initial(device):
    return [torch.arange(4.0, device=device) + index for index in range(PARAMETERS)]


def in_one_process(size, device):
    parameters = initial(device)
    for step in range(STEPS):
        totals = [sum(gradient(p, rank, step) for rank in range(size)) for p in parameters]
        parameters = list(map(updated, parameters, totals))
    return parameters


@pytest.mark.dist
@pytest.mark.filterwarnings("error::pytest_distrepro.HazardWarning")
@pytest.mark.parametrize("waiting_on", WAITS)
def test_matches_a_single_process(waiting_on, dist_world, collectives):
    rank, size, wait = dist_world.rank, dist_world.size, WAITS[waiting_on]
    parameters = initial(dist_world.device)
    padded = parameters + [torch.zeros_like(parameters[0])] * (-PARAMETERS % size)
    for step in range(STEPS):
        totals = [gradient(parameter, rank, step) for parameter in parameters]
        for work in [dist.all_reduce(total, async_op=True) for total in totals]:
            wait(work)
        rounds = []
        for first in range(0, PARAMETERS, size):
            own = padded[first + rank]
            if first + rank < PARAMETERS:
                own.copy_(updated(own, totals[first + rank]))
            rounds.append(dist.all_gather(padded[first : first + size], own, async_op=True))
        for work in rounds:
            wait(work)

    torch.testing.assert_close(parameters, in_one_process(size, dist_world.device))
    assert collectives.pattern == ("L" * PARAMETERS + "A" * (len(padded) // size)) * STEPS
    collectives.assert_same_on_all_ranks()
