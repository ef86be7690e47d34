"""A short program that must pass on two virtual GPUs before an untried torch may use them.

It checks each part that rests on torch's internals. It is run as a module, with the variables that
give it the cards. If a check fails, the last line that it prints names the check.
"""

from __future__ import annotations

import multiprocessing
import sys
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist

from .._model.channel import EventWriter
from . import races

_RANKS = 2
_FOR_EVER = 10**13  # Cycles of `torch.cuda._sleep`.


def _expect(condition: object, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


def _training_gives_the_cpus_values() -> None:
    block = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    batch, weights = torch.randn(2, 2, 4, 8)
    gradients = []
    for device in ("cpu", "cuda"):
        loss = (block.to(device)(batch.to(device)) * weights.to(device)).sum()
        gradients.append(torch.autograd.grad(loss, list(block.parameters())))
    torch.testing.assert_close(*gradients, check_device=False, rtol=1e-3, atol=1e-4)


def _collectives_and_transfers_give_their_values() -> None:
    rank = dist.get_rank()
    values = torch.full((3,), rank + 1.0, device="cuda")
    dist.all_reduce(values)
    _expect(values.tolist() == [3] * 3, f"an all-reduce of 1 and 2 gave {values}")
    values += rank
    dist.broadcast(values, 1)
    _expect(values.tolist() == [4] * 3, f"a broadcast of 4 gave {values}")
    if rank == 0:
        dist.send(values + 1, 1)
    else:
        dist.recv(values, 0)
        _expect(values.tolist() == [5] * 3, f"a transfer of 5 gave {values}")
    dist.barrier()


class _Reports(list[Any]):
    send = list.append


def _only_unordered_streams_race() -> None:
    reports = _Reports()
    races.watch(cast(EventWriter, reports))
    # Code in a file of ours would not count as the program's, and its race would be passed over.
    add_one = eval(compile("lambda values: values.add_(1)", "program.py", "eval"))
    side = torch.cuda.Stream()
    values = add_one(torch.zeros(3, device="cuda"))
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        add_one(values)
    _expect(not reports, "ordered streams were reported as a race")
    add_one(values)
    races.stop()
    _expect(reports, "a race between two streams was missed")


def _the_host_runs_ahead() -> None:
    values = torch.ones(4, 4, device="cuda")
    torch.cuda._sleep(_FOR_EVER)
    (values @ values).sum()
    _expect(not torch.cuda.current_stream().query(), "a busy stream was reported as idle")


_CHECKS = (
    _training_gives_the_cpus_values,
    _collectives_and_transfers_give_their_values,
    dist.destroy_process_group,
    _only_unordered_streams_race,
    _the_host_runs_ahead,  # It comes last, because it leaves the stream busy.
)


def _run_rank(rank: int, store: Path) -> None:
    step = "init_process_group"
    try:
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", store.as_uri(), rank=rank, world_size=_RANKS)
        for check in _CHECKS:
            step = check.__name__.strip("_")
            check()
    except Exception as error:
        traceback.print_exc()
        summary = str(error).strip().partition("\n")[0]
        sys.exit(f"{step} failed: {summary}")


def main() -> None:
    forking = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        running = {}
        for rank in range(_RANKS):
            # As a daemon it is ended when its peer fails, where it might otherwise wait for ever.
            arguments = rank, Path(folder, "store")
            process = forking.Process(target=_run_rank, args=arguments, daemon=True)
            process.start()
            running[process.sentinel] = process
        while running:
            process = running.pop(cast(int, wait(list(running))[0]))
            process.join()
            if process.exitcode == 1:  # It has said why.
                sys.exit(1)
            if process.exitcode:
                sys.exit(f"a rank ended with status {process.exitcode}")


if __name__ == "__main__":
    main()
