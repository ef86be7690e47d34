"""Logical time. Records have no timestamps, so each gets a step instead.

A rank's steps rise with its records, and calls that pair up share one:

    step    0     1     2     3
    rank 0  #1    send        #2
    rank 1  #1    recv  send  #2
    rank 2  #1          recv  #2

Calls that wait for each other in a cycle share a step too, though they never pair up.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator

from .._analysis.ledger import Ledger
from .._model.findings import Site
from .._model.frames import own_frames
from .._model.records import TRANSFERS, Stack
from .._model.run import RankLog, Run
from .._model.text import place_text
from .._model.verdicts import Row

Call = tuple[int, int]  # A rank, and an index into its records.


def calls_at(sites: Iterable[Site | Row]) -> list[Call]:
    return [(site.rank, site.record) for site in sites if site.record is not None]


def line_text(stack: Stack) -> str:
    """'train.py:21 > 13': the user's line after its caller, since a helper's line says little."""
    match own_frames(stack)[-2:]:
        case (caller, frame) if caller.file == frame.file:
            return f"{place_text(caller)} > {frame.line}"
        case frames:
            return " > ".join(map(place_text, frames))


class Timeline:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.ledger = Ledger(run)
        self.steps = [array("l") for _ in run.ranks]  # By rank, the step of each record.
        self._place_records()
        self.length = max((steps[-1] + 1 for steps in self.steps if steps), default=0)

    def step(self, call: Call) -> int:
        return self.steps[call[0]][call[1]]

    def indices(self, rank: int, span: range) -> range:
        """A rank's records within a span of steps."""
        steps = self.steps[rank]
        return range(bisect_left(steps, span.start), bisect_left(steps, span.stop))

    def around(self, step: int, before: int, after: int) -> range:
        """A span about a step. What it cannot use on one side goes to the other."""
        start = max(0, min(step - before, self.length - before - after - 1))
        return range(start, min(self.length, start + before + after + 1))

    def number(self, call: Call) -> int | None:
        """A collective's number in its group."""
        record = self.ledger.record(*call)
        if record.op in TRANSFERS or not self.run.groups[record.group].paired:
            return None
        return self.ledger.number(*call)

    def _meetings(self, log: RankLog) -> Iterator[Hashable]:
        """For each record, a key that its counterparts share; None if it waits for none."""
        issued = Counter(log.forgotten)
        for index, record in enumerate(log.records):
            if not self.run.groups[record.group].paired:
                yield None
            elif record.op not in TRANSFERS:
                issued[record.group] += 1
                yield record.group, issued[record.group]
            elif (half := self.ledger.counterpart(log.rank, index)) and half[0] != log.rank:
                other = self.ledger.record(*half)
                blocking = not any(each.asynchronous or each.batched for each in (record, other))
                yield frozenset({(log.rank, index), half}) if blocking else None
            else:
                yield None

    def _place_records(self) -> None:
        schedules = [self._meetings(log) for log in self.run.ranks]
        arrived: dict[Hashable, list[int]] = {}
        awaited: dict[Hashable, int] = {}
        ready = list(range(len(schedules)))

        def place(ranks: list[int]) -> None:
            step = max((self.steps[rank][-1] + 1 for rank in ranks if self.steps[rank]), default=0)
            for rank in ranks:
                self.steps[rank].append(step)

        while ready:
            rank = ready.pop()
            for key in schedules[rank]:
                if key is None:
                    place([rank])
                    continue
                if key not in awaited:
                    awaited[key] = len(self.ledger.slot(*key)) if isinstance(key, tuple) else 2
                arrived.setdefault(key, []).append(rank)
                awaited[key] -= 1
                if not awaited[key]:
                    del awaited[key]
                    place(arrived[key])
                    ready += arrived.pop(key)
                break
            if not ready and arrived:  # A cycle.
                ready = [rank for ranks in arrived.values() for rank in ranks]
                place(ready)
                arrived.clear()
