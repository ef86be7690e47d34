"""Snapshots are compared in bounded memory, in whatever order the ranks are read."""

import gc
import tracemalloc

import pytest

from pytest_distrepro._analysis.diagnosis import diagnose
from pytest_distrepro._analysis.replicas import ReplicaLedger
from pytest_distrepro._model.records import Group
from pytest_distrepro._model.replicas import Moment, ReplicaSet, Snapshot, Standing
from pytest_distrepro._model.run import RankLog, Run, Status

STEPS = 3000
IN_STEP = [(rank, step) for step in range(1, STEPS + 1) for rank in range(3)]
ORDERS = {
    "in step": IN_STEP,
    "rank by rank": sorted(IN_STEP),
    "without rank 0": [(rank, step) for rank, step in IN_STEP if rank],
}


def compared(order, parts_at):
    logs = [RankLog(rank, Status.FINISHED) for rank in range(3)]
    run = Run(logs, {"default": Group("default", (0, 1, 2))})
    ledger = ReplicaLedger(run)
    ledger.declare(ReplicaSet("key", "default", "DDP", Standing.MANAGED, ("weight", "bias")))
    for rank, step in order:
        bias = b"odd!" if rank == 2 and step >= parts_at else b"same"
        ledger.add(rank, Snapshot("key", Moment(step, 0, True), step.to_bytes(4) + bias, step, ()))
    return ledger, run


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("parts_at", [7, STEPS // 2, STEPS])
def test_a_divergence_is_never_lost(order, parts_at):
    (finding,) = diagnose(compared(ORDERS[order], parts_at)[1])
    assert finding.names == ("bias",)
    assert finding.step >= parts_at
    if order != "rank by rank" or parts_at != STEPS // 2:  # There, the middle was forgotten.
        assert finding.step == parts_at


@pytest.mark.parametrize("order", ORDERS)
def test_memory_does_not_grow_with_the_steps(order):
    def kept(steps):
        some = [(rank, step) for rank, step in ORDERS[order] if step <= steps]
        tracemalloc.start()
        ledger, run = compared(some, parts_at=STEPS + 1)
        gc.collect()  # This empties the free lists, which would count as 400 kB that is kept.
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert ledger
        assert not diagnose(run)
        return size

    assert kept(STEPS) < 1.5 * kept(STEPS // 4) + 100_000
