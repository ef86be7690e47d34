"""Defines `Trace`, which is what a test sees of a rank's records.

A trace is a live view. It holds the rank's whole list of records and a function that narrows it, so
that `assert_same_on_all_ranks` can narrow every rank's list in the same way.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import overload

from .._analysis.assertions import imbalance, sequence_difference
from .._model.findings import Finding
from .._model.frames import own_frames
from .._model.records import CPU_LANE, LETTERS, Collective, Phase
from .._model.text import place_text, shortened, table
from .._model.verdicts import error_for
from .phrases import record_text
from .wording import verdict_on_trace

Records = Sequence[Collective]
View = Callable[[Records], Records]
Compare = Callable[[View], Finding | None]  # Takes that view on every rank, and compares them.

_MOST_LINES = 60


def _whole(records: Records) -> Records:
    return records


class UnitTraces(dict[str, "Trace"]):
    """The traces of FSDP units by name. A wrong name gets an error that lists the right ones."""

    def __missing__(self, name: str) -> Trace:
        known = shortened([repr(unit) for unit in self]) or "none"
        raise KeyError(
            f"no collective belongs to an FSDP2 unit {name!r}, nor to one of FSDP1."
            f" The units are: {known}"
        )


class Trace(Sequence[Collective]):
    """A rank's collectives and transfers, in the order issued."""

    def __init__(self, source: Records, compare: Compare, view: View = _whole) -> None:
        self._source = source
        self._compare = compare
        self._view = view
        self._cached: tuple[int, Records] = (-1, ())

    @property
    def _records(self) -> Records:
        """The records in this view, which is taken again when the source's length changes."""
        if self._cached[0] != len(self._source):
            self._cached = len(self._source), self._view(self._source)
        return self._cached[1]

    def _narrowed(self, view: View) -> Trace:
        return Trace(self._source, self._compare, lambda records: view(self._view(records)))

    def _in_phase(self, phase: Phase) -> Trace:
        return self._narrowed(lambda records: [r for r in records if r.phase == phase])

    def _in_unit(self, unit: str) -> Trace:
        return self._narrowed(lambda records: [r for r in records if r.unit == unit])

    def __len__(self) -> int:
        return len(self._records)

    def __iter__(self) -> Iterator[Collective]:
        return iter(self._records)

    @overload
    def __getitem__(self, index: int) -> Collective: ...
    @overload
    def __getitem__(self, index: slice) -> Trace: ...
    def __getitem__(self, index: int | slice) -> Collective | Trace:
        if isinstance(index, slice):
            return self._narrowed(lambda records: records[index])
        return self._records[index]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Trace | list):
            return NotImplemented
        return list(self) == list(other)

    @property
    def forward(self) -> Trace:
        """The calls that were issued while a module ran forward."""
        return self._in_phase("forward")

    @property
    def backward(self) -> Trace:
        """The calls that were issued during a backward pass, including any recomputation."""
        return self._in_phase("backward")

    @property
    def units(self) -> dict[str, Trace]:
        """The trace of each FSDP unit by its name, in the order in which they were first seen."""
        names = dict.fromkeys(record.unit for record in self)
        return UnitTraces({name: self._in_unit(name) for name in names if name is not None})

    @property
    def counts(self) -> dict[str, int]:
        """The number of calls of each op."""
        return dict(Counter(record.op for record in self))

    @property
    def pattern(self) -> str:
        """A letter for each call, such as "A" for an all-gather."""
        return "".join(LETTERS.get(record.op, "?") for record in self)

    @contextmanager
    def capture(self) -> Iterator[Trace]:
        """Yield the part of this trace that is issued within the `with` block."""
        start = len(self)
        stop: int | None = None  # The view reads this each time, so it grows until the block ends.
        try:
            yield self._narrowed(lambda records: records[start:stop])
        finally:
            stop = len(self)

    def assert_same_on_all_ranks(self) -> None:
        """Raise `MismatchError` on every rank unless all issued this sequence. Call it on all."""
        __tracebackhide__ = True
        if finding := self._compare(self._view):
            raise error_for(verdict_on_trace(finding))

    def assert_units_balanced(self, allow_frozen: bool = False) -> None:
        """Raise `ImbalanceError` if a backward pass gathered a unit and did not scatter it."""
        __tracebackhide__ = True
        if finding := imbalance(self._records, allow_frozen):
            raise error_for(verdict_on_trace(finding))

    def __repr__(self) -> str:
        pattern = self.pattern
        if len(pattern) > 60:
            pattern = pattern[:60] + "..."
        return f"<Trace of {len(self)}: {pattern}>"

    def __str__(self) -> str:
        """Return the counts, and then a line for each run of equal records."""
        rows: list[tuple[str, ...]] = []
        number = 1
        for record, run in groupby(self):
            if len(rows) == _MOST_LINES:
                break
            last = number + sum(1 for _ in run) - 1
            span = f"#{number}" if last == number else f"#{number}-{last}"
            phase = "" if record.phase == "other" else record.phase
            place = place_text(own_frames(record.stack)[-1]) if record.stack else ""
            rows.append((span, phase, record_text(record), f"group {record.group[:8]}", place))
            number = last + 1
        counts = ", ".join(f"{count} {op}" for op, count in self.counts.items())
        lines = [counts or "no collectives", *table(rows)]
        if number <= len(self):
            lines.append(f"... and {len(self) - number + 1} more")
        return "\n".join(lines)


def _as_issued(records: Records) -> Records:
    """Return the records under their groups' own names, whichever backend carried them."""
    distinct = dict(zip(map(id, records), records, strict=True))
    renamed = {}
    for identity, record in distinct.items():
        if record.group.endswith(CPU_LANE):
            renamed[identity] = replace(record, group=record.group.removesuffix(CPU_LANE))
    if not renamed:
        return records
    return [renamed.get(id(record), record) for record in records]


def finished_traces(sequences: Sequence[Records]) -> list[Trace]:
    """Return a trace for each rank of a world that has ended."""
    sequences = list(map(_as_issued, sequences))

    def compare(view: View) -> Finding | None:
        return sequence_difference([view(records) for records in sequences])

    return [Trace(records, compare) for records in sequences]
