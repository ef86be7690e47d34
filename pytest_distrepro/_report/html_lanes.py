"""The page's lanes: what each rank issued, in a window about the first divergence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from .._model.findings import DEADLOCKS, MISMATCHES, Kind
from .._model.records import LETTERS, TRANSFERS, Collective
from .._model.run import RankLog, Status
from .._model.text import ranks_text
from .._model.verdicts import Verdict
from .phrases import group_text, record_text
from .timeline import Timeline, calls_at, line_text

# With two spelled-out steps, this many fit a laptop's screen.
_BEFORE, _AFTER = 14, 4
_UNTITLED = 35
_SPELLED_OUT = 3
_FOLD_ABOVE = 8
_MOST_LANES = 128
_STATES = {Status.UNHEARD: "not heard from", Status.DEAD: "died", Status.FINISHED: "finished"}


class Cell(NamedTuple):
    op: str = ""  # Empty where the rank has no call at this step.
    call: str = ""
    where: str = ""
    line: str = ""
    mark: str = ""  # "named" by the verdict, or "absent" from a call that it names.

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
    lanes: list[DrawnLane]  # In a large world, like ranks share one.
    unfolded: list[DrawnLane]  # Then these are a lane per rank.
    legend: dict[str, str]
    focus: int
    remarks: list[str]


def lanes_of(timeline: Timeline, verdict: Verdict | None) -> Lanes:
    run = timeline.run
    rows = verdict.sites if verdict else []
    named = set(calls_at(rows))
    marked = sorted(set(map(timeline.step, named)))
    titles: dict[int, str] = {}
    if verdict and marked:
        titles, focus = _titles(timeline, verdict, marked), marked[0]
        window, part = timeline.around(focus, _BEFORE, _AFTER), f"around the {titles[focus]}"
    elif verdict:
        focus = timeline.length - 1
        window, part = timeline.around(focus, _UNTITLED, 0), "at the end"
    else:
        focus = 0
        window, part = timeline.around(focus, _UNTITLED, 0), "first"
    steps = sorted({*window, *titles})
    absent = _absences(timeline, verdict) if verdict else set()
    culprits = set(verdict.culprits) if verdict else set()
    sites = {site.rank: site for site in reversed(rows)}

    @cache
    def cell(record: Collective, number: int | None, is_named: bool, with_peer: bool) -> Cell:
        group = group_text(run, record.group)
        where = f"#{number} in {group}" if number else f"in {group}"
        text = record_text(record, with_peer=with_peer)
        return Cell(record.op, text, where, line_text(record.stack), "named" if is_named else "")

    def lane(log: RankLog, with_peer: bool) -> DrawnLane:
        cells = []
        for step in steps:
            if indices := timeline.indices(log.rank, range(step, step + 1)):
                call = log.rank, indices[0]
                record = log.records[indices[0]]
                cells.append(cell(record, timeline.number(call), call in named, with_peer))
            elif (log.rank, step) in absent:
                cells.append(Cell(mark="absent"))
            else:
                cells.append(Cell())
        site = sites.get(log.rank)
        state = site.action if site and site.record is None else _state(log)
        return DrawnLane(f"rank {log.rank}", log.rank in culprits, tuple(cells), state)

    lanes = [lane(log, True) for log in run.ranks[:_MOST_LANES]]
    unfolded: list[DrawnLane] = []
    remarks = []
    if verdict and verdict.cycle:
        remarks.append(
            "The calls of the wait cycle do not pair up, even where they share a column."
        )
    if len(steps) < timeline.length:
        remarks.append(f"Only {len(steps)} of {timeline.length:,} steps are shown, those {part}.")
    if len(run.ranks) > _FOLD_ABOVE:
        alike: dict[DrawnLane, list[int]] = {}
        for log in run.ranks:
            alike.setdefault(lane(log, False)._replace(label=""), []).append(log.rank)
        rarest = sorted(alike, key=lambda each: (not each.culprit, len(alike[each])))
        unfolded = lanes
        lanes = [each._replace(label=ranks_text(alike[each])) for each in rarest[:_MOST_LANES]]
        remarks.append("Ranks that did the same share a lane.")
        if len(rarest) > _MOST_LANES:
            remarks.append(f"The {len(rarest) - _MOST_LANES} commonest lanes are left out.")
    legend = {shown.op: shown.letter for each in lanes for shown in each.cells if shown.op}
    columns = [
        Column(titles.get(step, ""), step != previous + 1)
        for previous, step in zip([-1, *steps], steps, strict=False)
    ]
    return Lanes(columns, lanes, unfolded, legend, focus, remarks)


def _titles(timeline: Timeline, verdict: Verdict, marked: Sequence[int]) -> dict[int, str]:
    diverges = verdict.kind in MISMATCHES | DEADLOCKS
    first = "hazard" if verdict.severity == "warning" else "first wait"
    shown = sorted(map(timeline.step, calls_at(verdict.sections[0].sites)))[:1]
    titles = dict.fromkeys(marked[:_SPELLED_OUT], "then") | dict.fromkeys(shown, "where it shows")
    return titles | {marked[0]: "first divergence" if diverges else first}


def _absences(timeline: Timeline, verdict: Verdict) -> set[tuple[int, int]]:
    """The rank and step of each call that others made, and this rank did not."""
    if verdict.severity == "warning" or verdict.kind is Kind.TRANSPORT_STALL:
        return set()
    ledger = timeline.ledger
    distinct = {
        call if record.op in TRANSFERS else (record.group, timeline.step(call)): call
        for call in calls_at(verdict.sites)
        if timeline.run.groups[(record := ledger.record(*call)).group].paired
    }
    return {
        (rank, timeline.step(call))
        for call in distinct.values()
        for rank in ledger.absent(*call)
        if timeline.run.ranks[rank].status is not Status.UNHEARD
    }


def _state(log: RankLog) -> str:
    if log.failure:
        return f"raised {log.failure.type_name}"
    waiting = any(thread.records or thread.meeting is not None for thread in log.threads)
    return _STATES.get(log.status, "waiting" if waiting else "")
