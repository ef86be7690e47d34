"""Lists the calls that a run's ranks were stuck in, whatever the reason."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from .._model.records import UNKNOWN_OP, Collective
from .._model.run import Run


class Stuck(NamedTuple):
    record: Collective
    group_size: int | None
    ranks: tuple[int, ...]


def stuck_ops(run: Run) -> list[Stuck]:
    """Return the distinct calls, with the one that holds the most ranks first."""
    waiting: dict[Collective, list[int]] = defaultdict(list)
    for log in run.ranks:
        for index in log.waits_in:
            if log.records[index].op != UNKNOWN_OP:
                waiting[log.records[index]].append(log.rank)
    stuck = [Stuck(op, run.size_of(op.group), tuple(ranks)) for op, ranks in waiting.items()]
    return sorted(stuck, key=lambda each: -len(each.ranks))


def waited_calls(run: Run) -> list[Collective]:
    """Return the record of every call that a rank was last waiting in."""
    records = []
    for log in run.ranks:
        for index in log.waits_in:
            records.append(log.records[index])
    return records
