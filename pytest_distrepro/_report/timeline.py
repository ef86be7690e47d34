"""Puts a run in logical time. Records have no timestamps, so each gets a step instead.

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
from itertools import chain

from .._analysis.ledger import Ledger
from .._model.findings import Site
from .._model.frames import own_frames
from .._model.records import TRANSFERS, Stack
from .._model.run import RankLog, Run
from .._model.text import place_text
from .._model.verdicts import Row

RecordId = tuple[int, int]  # A rank, and an index into its records.


def calls_at(sites: Iterable[Site | Row]) -> list[RecordId]:
    return [(site.rank, site.record) for site in sites if site.record is not None]


def line_text(stack: Stack) -> str:
    """Return the user's line after its caller, as in 'train.py:21 > 13'.

    The line alone says little if it is in a helper.
    """
    match own_frames(stack)[-2:]:
        case (caller, frame) if caller.file == frame.file:
            return f"{place_text(caller)} > {frame.line}"
        case frames:
            return " > ".join(map(place_text, frames))


class Timeline:
    """The step of each of a run's records."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.ledger = Ledger(run)
        self.steps = [array("l") for _ in run.ranks]  # By rank, the step of each record.
        self._place_records()
        self.length = max((steps[-1] + 1 for steps in self.steps if steps), default=0)

    def step(self, call: RecordId) -> int:
        rank, index = call
        return self.steps[rank][index]

    def indices(self, rank: int, span: range) -> range:
        """Return the indices of a rank's records within a span of steps."""
        steps = self.steps[rank]
        return range(bisect_left(steps, span.start), bisect_left(steps, span.stop))

    def around(self, step: int, before: int, after: int) -> range:
        """Return a span around a step. What it cannot use on one side goes to the other."""
        start = max(0, min(step - before, self.length - before - after - 1))
        return range(start, min(self.length, start + before + after + 1))

    def number(self, call: RecordId) -> int | None:
        """Return a collective's number in its group, or None for any other call."""
        record = self.ledger.record(*call)
        if record.op in TRANSFERS or not self.run.groups[record.group].paired:
            return None
        return self.ledger.number(*call)

    def _keys(self, log: RankLog) -> Iterator[Hashable]:
        """Yield a key for each record that its counterparts share, or None if it has none."""
        issued = Counter(log.forgotten)
        for index, record in enumerate(log.records):
            if not self.run.groups[record.group].paired:
                yield None
            elif record.op in TRANSFERS:
                yield self._key_of_transfer((log.rank, index))
            else:
                issued[record.group] += 1
                yield record.group, issued[record.group]

    def _key_of_transfer(self, call: RecordId) -> frozenset[RecordId] | None:
        """Return a key that a send shares with its receive, or None if each has its own step.

        Sharing a step makes each side wait for the other. So a transfer to the rank itself shares
        none, and nor does one of which either side is asynchronous or batched.
        """
        other = self.ledger.counterpart(*call)
        if other is None or other[0] == call[0]:
            return None
        records = self.ledger.record(*call), self.ledger.record(*other)
        if any(record.asynchronous or record.batched for record in records):
            return None
        return frozenset({call, other})

    def _calls_sharing(self, key: Hashable) -> int:
        if isinstance(key, tuple):  # It is a collective's group and number.
            return len(self.ledger.slot(*key))
        return 2  # A send and its receive.

    def _place_records(self) -> None:
        """Play the ranks forward. Each runs until it has to wait for its counterparts."""
        schedules = [self._keys(log) for log in self.run.ranks]
        arrived: dict[Hashable, list[int]] = {}  # The ranks that wait at each key.
        missing: dict[Hashable, int] = {}  # How many more have to come.
        ready = list(range(len(schedules)))
        while ready:
            rank = ready.pop()
            for key in schedules[rank]:
                if key is None:
                    self._add_step([rank])
                    continue
                if key not in missing:
                    missing[key] = self._calls_sharing(key)
                arrived.setdefault(key, []).append(rank)
                missing[key] -= 1
                if not missing[key]:
                    del missing[key]
                    self._add_step(arrived[key])
                    ready += arrived.pop(key)
                break

            if not ready and arrived:  # The ranks wait in a cycle, so let them all go on.
                ready = list(chain.from_iterable(arrived.values()))
                self._add_step(ready)
                arrived.clear()

    def _add_step(self, ranks: list[int]) -> None:
        """Give these ranks' next records one step, which follows all of their earlier ones."""
        step = max((self.steps[rank][-1] + 1 for rank in ranks if self.steps[rank]), default=0)
        for rank in ranks:
            self.steps[rank].append(step)
