"""Writes the HTML report, which is one offline page with no script in it."""

from __future__ import annotations

import base64
import gzip
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple

from .._analysis.assertions import ModelUnit, balances
from .._model.parity import QUANTITIES, Comparison, Difference
from .._model.run import Run
from .._model.verdicts import Verdict
from .chrome import TraceProcess, chrome_trace
from .documents import render
from .environment import holders
from .html_lanes import lanes_of
from .phrases import unit_text
from .timeline import Timeline, line_text
from .wording.cards import cards_text
from .wording.parity import parity_summary, share_text

OPENING = b"<!doctype html><!-- pytest-distrepro page, version"
_MOST_DRAWN = 100  # Entries whose runs are drawn, the worst first.
_TRACE_EVENTS = 5000  # In the trace that a page carries for a run.
_MOST_UNITS = 200
_MOST_PARAMETERS = 300
_MOST_OUTPUTS = 8
_LONGEST_CYCLE = 8
_OUTCOMES = {"failed": 0, "warned": 1, "passed": 3, "skipped": 4}  # Any other comes in between.
_SEARCH_OUTCOMES = {
    "hang": "H",
    "mismatch": "M",
    "crash": "C",
    "imbalanced": "i",
    "not run": "-",
    "pass": "✓",
}
_LACKS = {"frozen": "frozen", "no gradient": "no reduce-scatter", None: ""}
_MAP_WIDTH = 32
_LORA_AXES = {"r": "r", "targets": "targets", "world_size": "ranks"}
_MOST_CASES = 12  # Of each outcome, with their messages.

Diagnosed = tuple[Run, Sequence[Verdict]]


@dataclass(frozen=True)
class PageEntry:
    """A test, or a job that is being explained."""

    name: str
    outcome: str
    runs: Iterable[Diagnosed] = ()  # Read once, and only if the entry is drawn.
    notes: Sequence[str] = ()
    failure: str = ""  # In pytest's words.
    environment: Mapping[str, str] = field(default_factory=dict)


class _CycleStep(NamedTuple):
    rank: int
    action: str
    line: str


class _ParityCell(NamedTuple):
    text: str
    title: str
    level: int  # 0 is not compared, 1 agrees, and 2 to 4 are ever larger mismatches.


def report_page(entries: Sequence[PageEntry], environment: Mapping[str, Any], noun: str) -> str:
    """Return the page, with the worst entries first. `noun` is "test" or "run"."""
    ordered = sorted(entries, key=lambda entry: _OUTCOMES.get(entry.outcome, 2))
    views = []
    for entry in ordered[:_MOST_DRAWN]:
        runs = [_run_view(entry.name, run, verdicts) for run, verdicts in entry.runs]
        views.append((entry, runs))
    return render(
        "report.html",
        noun=noun,
        counts=Counter(entry.outcome for entry in ordered),
        entries=views,
        undrawn=ordered[_MOST_DRAWN:],
        environment=environment,
    )


def search_page(
    rows: Sequence[Mapping[str, Any]],
    environment: Mapping[str, Any],
    axes: Mapping[str, str] = _LORA_AXES,
) -> str:
    """Return a page with a map of outcomes.

    Where cases differ only on other axes, a cell shows the worst. `axes` gives a label for each:
    first the one that runs across, then those that run down.
    """

    def value(row: Mapping[str, Any], axis: str) -> Any:
        if axis == "targets":
            return ", ".join(row[axis]) or "no LoRA"
        return row[axis]

    across, *down = axes
    order = list(_SEARCH_OUTCOMES)
    ordered = sorted(rows, key=lambda row: (order.index(row["outcome"]), value(row, across)))
    cells: dict[tuple[Any, ...], dict[Any, list[Mapping[str, Any]]]] = {}
    for row in ordered:
        line = tuple(value(row, axis) for axis in down)
        cells.setdefault(line, {}).setdefault(value(row, across), []).append(row)
    columns = sorted({value(row, across) for row in rows})
    faults = [row for row in ordered if row["outcome"] not in ("pass", "not run")]
    shown_faults: list[Mapping[str, Any]] = []
    for _, alike in groupby(faults, itemgetter("outcome")):
        shown_faults += islice(alike, _MOST_CASES)
    return render(
        "search.html",
        symbols=_SEARCH_OUTCOMES,
        across=axes[across],
        down=[axes[axis] for axis in down],
        counts=Counter(row["outcome"] for row in ordered),
        lines=sorted(cells.items()),
        bands=[columns[at : at + _MAP_WIDTH] for at in range(0, len(columns), _MAP_WIDTH)],
        faults=shown_faults,
        fault_count=len(faults),
        environment=environment,
    )


def _run_view(name: str, run: Run, verdicts: Sequence[Verdict]) -> dict[str, Any]:
    """Return all that the template shows of one run.

    The page carries the run's trace, so that is cut to a span around the lanes' focus. The more
    ranks there are, the shorter the span is.
    """
    timeline = Timeline(run)
    first = verdicts[0] if verdicts else None
    lanes = lanes_of(timeline, first)
    reach = max(2, _TRACE_EVENTS // len(run.ranks))
    span = timeline.around(lanes.focus, reach * 3 // 4, reach // 4)
    trace = gzip.compress(chrome_trace([TraceProcess(name, timeline, verdicts, span)]), mtime=0)
    units = _unit_rows(run)

    outputs = []
    cycle = []
    if first:
        outputs = _outputs(run, first)
        cycle = _cycle(first)

    parity_rows = []
    summary = ""
    if run.parity:
        parity_rows = _parity_rows(run.parity)
        summary = parity_summary(run)

    return {
        "size": run.size,
        "backend": _backend(run),
        "verdicts": list(verdicts),
        "parity": parity_rows,
        "parity_summary": summary,
        "cycle": cycle,
        "lanes": lanes,
        "trace": base64.b64encode(trace).decode(),
        "trace_steps": len(span) if len(span) < timeline.length else None,
        "units": units[:_MOST_UNITS],
        "more_units": len(units[_MOST_UNITS:]),
        "outputs": outputs[:_MOST_OUTPUTS],
        "more_outputs": len(outputs[_MOST_OUTPUTS:]),
        "settings": list(_settings(run)),
    }


def _outputs(run: Run, verdict: Verdict) -> list[tuple[str, list[int]]]:
    """Return each distinct output with the ranks that printed it, the culprits' first."""
    outputs = _folded((f"{log.stdout}{log.stderr}".rstrip(), log.rank) for log in run.ranks)
    outputs.pop("", None)
    culprits = set(verdict.culprits)
    return sorted(outputs.items(), key=lambda pair: culprits.isdisjoint(pair[1]))


def _parity_rows(comparison: Comparison) -> list[tuple[str, list[list[_ParityCell]]]]:
    """Return each parameter's name, with a cell for each step of its gradient and of its update.

    If there are too many, those that are furthest past their tolerance are kept.
    """
    rows = []
    for parameter in comparison.parameters if comparison.steps else ():
        by_quantity = [parameter.differences(each)[: comparison.steps] for each in QUANTITIES]
        rows.append((parameter.name, [list(map(_parity_cell, each)) for each in by_quantity]))
    worst = sorted(rows, key=lambda row: -max(cell.level for cells in row[1] for cell in cells))
    kept = {name for name, _ in worst[:_MOST_PARAMETERS]}
    return [row for row in rows if row[0] in kept]


def _parity_cell(difference: Difference | None) -> _ParityCell:
    if difference is None:
        return _ParityCell("", "not compared", 0)
    error, tolerance = share_text(difference.error), share_text(difference.tolerance)
    if difference.is_not_finite:
        error = "not finite"
    title = f"differs by {error}, and {tolerance} is allowed"
    if not difference.is_mismatch:
        return _ParityCell("", title, 1)
    return _ParityCell(error, title, 2 + sum(difference.error > step for step in (0.03, 0.3)))


def _backend(run: Run) -> str:
    if run.virtual:
        return f"{run.backend} on {cards_text(run)}"
    if run.simulated:
        return "simulated"
    return run.backend


def _folded(pairs: Iterable[tuple[Any, int]]) -> dict[Any, list[int]]:
    """Return the ranks that have each value."""
    alike: dict[Any, list[int]] = {}
    for value, rank in pairs:
        alike.setdefault(value, []).append(rank)
    return alike


def _cycle(verdict: Verdict) -> list[_CycleStep | int]:
    """Return the steps of the verdict's cycle. A number stands for that many left out."""
    sites = {site.rank: site for site in reversed(verdict.sites)}
    links: list[_CycleStep | int] = []
    for rank in verdict.cycle:
        site = sites[rank]
        links.append(_CycleStep(rank, site.action, line_text(site.stack)))
    if len(links) > _LONGEST_CYCLE:
        links[3:-1] = [len(links) - 4]
    return links


class _UnitRow(NamedTuple):
    unit: str
    forward_gathers: int
    backward_gathers: int
    scatters: int
    gathered: str
    scattered: str
    remark: str


def _unit_rows(run: Run) -> list[tuple[_UnitRow, list[int], bool]]:
    """Return each row with its ranks, and whether other ranks have another row for that unit."""
    by_unit: dict[ModelUnit, list[tuple[_UnitRow, int]]] = {}
    for log in run.ranks:
        for unit, balance in balances(log.records).items():
            row = _UnitRow(
                unit_text(unit[1]),
                balance.forward["all_gather"],
                balance.backward["all_gather"],
                balance.forward["reduce_scatter"] + balance.backward["reduce_scatter"],
                ", ".join(sorted(map(str, balance.gathered))),
                ", ".join(sorted(map(str, balance.scattered))),
                _LACKS[balance.lack],
            )
            by_unit.setdefault(unit, []).append((row, log.rank))

    folded = []
    for rows in by_unit.values():
        for row, ranks in _folded(rows).items():
            folded.append((row, ranks, len(ranks) < len(run.ranks)))
    return folded


def _settings(run: Run) -> Iterator[tuple[str, dict[str, list[int]]]]:
    """Yield each name in the ranks' environments, with the ranks that have each value."""
    environments = {log.rank: log.environment for log in run.ranks if log.environment}
    for name in dict.fromkeys(chain.from_iterable(environments.values())):
        yield name, holders(environments, name)
