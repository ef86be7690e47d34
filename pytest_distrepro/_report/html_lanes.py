"""Lays out the page's lanes, which show what each rank issued around the first divergence.

A lane is a row for one rank, and a column is a step of the `Timeline`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from .._model.findings import DEADLOCKS, MISMATCHES, Kind
from .._model.records import LETTERS, TRANSFERS, Collective
from .._model.run import RankLog, Status
from .._model.text import ranks_text
from .._model.verdicts import Verdict
from .phrases import group_text, record_text
from .timeline import RecordId, Timeline, calls_at, line_text

# This many steps around the verdict's, with two that are spelled out, fit a laptop's screen.
_BEFORE = 14
_AFTER = 4
_UNTITLED = 35
_SPELLED_OUT = 3
_FOLD_ABOVE = 8
_MOST_LANES = 128
_STATES = {Status.UNHEARD: "not heard from", Status.DEAD: "died", Status.FINISHED: "finished"}


class Cell(NamedTuple):
    """One rank's call at one step."""

    op: str = ""  # Empty where the rank has no call at this step.
    call: str = ""
    where: str = ""
    line: str = ""
    mark: str = ""  # It is "named" by the verdict, or "absent" from a call that is.

    @property
    def letter(self) -> str:
        return LETTERS.get(self.op, "?")


class DrawnLane(NamedTuple):
    label: str
    culprit: bool
    cells: tuple[Cell, ...]
    state: str


class Column(NamedTuple):
    title: str  # Only a step whose calls are spelled out has one.
    after_gap: bool


@dataclass(frozen=True)
class Lanes:
    columns: list[Column]
    lanes: list[DrawnLane]  # In a large world, ranks that did the same share one.
    unfolded: list[DrawnLane]  # In a large world, these are the lanes rank by rank.
    legend: dict[str, str]
    focus: int
    remarks: list[str]


def lanes_of(timeline: Timeline, verdict: Verdict | None) -> Lanes:
    run = timeline.run
    drawing = _Drawing(timeline, verdict)
    steps = drawing.steps
    remarks = []
    if verdict and verdict.cycle:
        remarks.append(
            "The calls of the wait cycle do not pair up, even where they share a column."
        )
    if len(steps) < timeline.length:
        shown = f"{len(steps)} of {timeline.length:,}"
        remarks.append(f"Only {shown} steps are shown, those {drawing.which_steps}.")

    lanes = [drawing.lane(log, with_peer=True) for log in run.ranks[:_MOST_LANES]]
    unfolded: list[DrawnLane] = []
    if len(run.ranks) > _FOLD_ABOVE:
        folded = drawing.folded_lanes()
        unfolded = lanes
        lanes = folded[:_MOST_LANES]
        remarks.append("Ranks that did the same share a lane.")
        if len(folded) > _MOST_LANES:
            remarks.append(f"The {len(folded) - _MOST_LANES} commonest lanes are left out.")

    legend = {}
    for lane in lanes:
        for cell in lane.cells:
            if cell.op:
                legend[cell.op] = cell.letter

    columns = []
    for previous, step in pairwise([-1, *steps]):
        columns.append(Column(drawing.titles.get(step, ""), after_gap=step != previous + 1))
    return Lanes(columns, lanes, unfolded, legend, drawing.focus, remarks)


class _Drawing:
    """Chooses the steps to show for a verdict, and draws any rank's lane over them.

    The steps are those around the first call that the verdict names, and any others that have a
    title. If the verdict names no call they are the run's last, and without a verdict its first.
    """

    def __init__(self, timeline: Timeline, verdict: Verdict | None) -> None:
        self._timeline = timeline
        rows = verdict.sites if verdict else []
        self._named = set(calls_at(rows))
        self._first_rows = {row.rank: row for row in reversed(rows)}
        self._absent = _absences(timeline, verdict) if verdict else set()
        self._culprits = set(verdict.culprits if verdict else ())
        self._cell = cache(self._draw_cell)  # A loop's calls share their cells.

        self.titles: dict[int, str] = {}
        self.focus = 0
        self.which_steps = "first"
        before, after = _UNTITLED, 0
        marked = sorted(set(map(timeline.step, self._named)))
        if verdict and marked:
            self.titles = _titles(timeline, verdict, marked)
            self.focus = marked[0]
            self.which_steps = f"around the {self.titles[self.focus]}"
            before, after = _BEFORE, _AFTER
        elif verdict:
            self.focus = timeline.length - 1
            self.which_steps = "at the end"
        self.steps = sorted({*timeline.around(self.focus, before, after), *self.titles})

    def lane(self, log: RankLog, *, with_peer: bool) -> DrawnLane:
        timeline = self._timeline
        cells = []
        for step in self.steps:
            if indices := timeline.indices(log.rank, range(step, step + 1)):
                call = (log.rank, indices[0])
                record = log.records[indices[0]]
                is_named = call in self._named
                cells.append(self._cell(record, timeline.number(call), is_named, with_peer))
            elif (log.rank, step) in self._absent:
                cells.append(Cell(mark="absent"))
            else:
                cells.append(Cell())
        state = _state(log)
        row = self._first_rows.get(log.rank)
        if row and row.record is None:
            state = row.action  # The verdict has the rank in no call, and says what it did.
        return DrawnLane(f"rank {log.rank}", log.rank in self._culprits, tuple(cells), state)

    def folded_lanes(self) -> list[DrawnLane]:
        """Return one lane for all ranks that did the same. Culprits come first, then the rarest."""
        alike: dict[DrawnLane, list[int]] = {}
        for log in self._timeline.run.ranks:
            lane = self.lane(log, with_peer=False)._replace(label="")
            alike.setdefault(lane, []).append(log.rank)
        ordered = sorted(alike, key=lambda lane: (not lane.culprit, len(alike[lane])))
        return [lane._replace(label=ranks_text(alike[lane])) for lane in ordered]

    def _draw_cell(
        self, record: Collective, number: int | None, is_named: bool, with_peer: bool
    ) -> Cell:
        group = group_text(self._timeline.run, record.group)
        where = f"#{number} in {group}" if number else f"in {group}"
        text = record_text(record, with_peer=with_peer)
        return Cell(record.op, text, where, line_text(record.stack), "named" if is_named else "")


def _titles(timeline: Timeline, verdict: Verdict, marked: Sequence[int]) -> dict[int, str]:
    """Return a title for each step whose calls are spelled out."""
    titles = dict.fromkeys(marked[:_SPELLED_OUT], "then")
    if main_calls := calls_at(verdict.sections[0].sites):
        titles[min(map(timeline.step, main_calls))] = "where it shows"
    if verdict.kind in MISMATCHES | DEADLOCKS:
        titles[marked[0]] = "first divergence"
    elif verdict.severity == "warning":
        titles[marked[0]] = "hazard"
    else:
        titles[marked[0]] = "first wait"
    return titles


def _absences(timeline: Timeline, verdict: Verdict) -> set[tuple[int, int]]:
    """Return the rank and step of each call that others made, and this rank did not."""
    if verdict.severity == "warning" or verdict.kind is Kind.TRANSPORT_STALL:
        return set()
    run, ledger = timeline.run, timeline.ledger

    # All records of one collective lack the same ranks, so one of them is enough.
    distinct: dict[object, RecordId] = {}
    for call in calls_at(verdict.sites):
        record = ledger.record(*call)
        if run.groups[record.group].paired:
            key = call if record.op in TRANSFERS else (record.group, timeline.step(call))
            distinct[key] = call

    absences = set()
    for call in distinct.values():
        for rank in ledger.absent(*call):
            if run.ranks[rank].status is not Status.UNHEARD:
                absences.add((rank, timeline.step(call)))
    return absences


def _state(log: RankLog) -> str:
    if log.failure:
        return f"raised {log.failure.type_name}"
    if log.status in _STATES:
        return _STATES[log.status]
    if any(thread.records or thread.meeting is not None for thread in log.threads):
        return "waiting"
    return ""
