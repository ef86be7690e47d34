"""What came of a search: first as plain data, which is the JSON output, and from that as text."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import pairwise
from operator import attrgetter
from typing import Any

from .._model.text import shortened, table
from ..lora import LoraCase
from .axes import AXES, DEFAULTS, option_of, value_text
from .boundary import spans
from .probes import SEVERITY, worst
from .results import Results, signature

Data = dict[str, Any]

NOT_RUN = "not run"
_LEADING = ("world_size", "r", "targets")
_MOST_NOT_RUN = 20  # Rows in the terminal.


def rows(results: Results) -> list[Data]:
    found = []
    for case in dict.fromkeys([*results.probes, *results.planned]):
        probes = results.probes.get(case, [])
        probe = worst(probes) if probes else None
        found.append(
            {
                **asdict(case),
                "targets": list(case.targets),
                "case": repr(case),
                "outcome": probe.outcome if probe else NOT_RUN,
                "runs": [each.outcome for each in probes],
                "numel": probe.numel if probe else None,
                "message": probe.message if probe else "",
            }
        )
    return sorted(found, key=lambda row: [row[name] for name in ("world_size", "targets", "r")])


def failures(results: Results) -> list[Data]:
    return [
        {
            "outcome": probe.outcome,
            "kind": probe.kind,
            "case": repr(case),
            "shrunk": signature(probe) in results.shrunk,
            "injected": probe.injected,
            "message": probe.message,
        }
        for case, probe in results.failures()
    ]


def separating_axes(outcomes: Mapping[LoraCase, str]) -> list[Data]:
    """An axis separates where two cases differ in it alone, and one fails worse than the other.

    Among a few random cases nearly any axis lines up with the outcome by chance, so that is not
    taken for evidence. `alone` says that no case at all contradicts the axis.
    """
    found = []
    settings = {case: asdict(case) for case in outcomes}
    for failure in (each for each in reversed(SEVERITY[1:]) if each in outcomes.values()):
        compared = [
            case
            for case, outcome in outcomes.items()
            if outcome in SEVERITY[: SEVERITY.index(failure) + 1]
        ]
        for name in AXES:
            lines: dict[tuple[Any, ...], dict[Any, bool]] = {}
            for case in compared:
                others = tuple(value for key, value in settings[case].items() if key != name)
                lines.setdefault(others, {})[settings[case][name]] = outcomes[case] == failure
            if telling := [line for line in lines.values() if len(set(line.values())) > 1]:
                failing, milder = _sides(telling)
                all_failing, all_milder = _sides(list(lines.values()))
                found.append(
                    {
                        "outcome": failure,
                        "axis": name,
                        "with": failing,
                        "not_with": milder,
                        "alone": set(all_failing).isdisjoint(all_milder),
                    }
                )
    return found


def was_an_axis_changed(outcomes: Mapping[LoraCase, str]) -> bool:
    """Whether any case differs from a failing one in a single axis."""
    for name in AXES:
        others = attrgetter(*(other for other in AXES if other != name))
        alike = Counter(map(others, outcomes))
        if any(alike[others(case)] > 1 for case in outcomes if outcomes[case] != "pass"):
            return True
    return False


def _sides(lines: Sequence[Mapping[Any, bool]]) -> list[list[Any]]:
    sides = (
        {value for line in lines for value, failed in line.items() if failed == side}
        for side in (True, False)
    )
    return [sorted(side, key=lambda value: (value is not None, value)) for side in sides]


def boundary(results: Results, cases: Sequence[LoraCase], axis: str, *, complete: bool) -> Data:
    found = spans(results, cases)
    comes_back = len({span.outcome for span in found}) < len(found)

    def side(position: int) -> Data:
        case = cases[position]
        runs = [probe.outcome for probe in results.probes[case]]
        probe = results.of(case)
        value = getattr(case, axis)
        return {"value": value, "outcome": probe.outcome, "runs": runs, "numel": probe.numel}

    tried = [side(position) for position, case in enumerate(cases) if case in results.probes]
    return {
        "axis": axis,
        "tried": len(tried),
        "values": len(cases),
        "spans": [
            {
                "first": getattr(cases[span.first], axis),
                "last": getattr(cases[span.last], axis),
                "outcome": span.outcome,
                "tried": span.tried,
                "values": span.last - span.first + 1,
            }
            for span in found
        ],
        "edges": [
            {
                "below": side(low.last),
                "above": side(high.first),
                "exact": high.first == low.last + 1,
            }
            for low, high in pairwise(found)
        ],
        "monotone": not comes_back if complete or comes_back else None,
        "flaky": [each["value"] for each in tried if len(set(each["runs"])) > 1],
    }


def summary_text(summary: Data) -> str:
    counts = Counter(row["outcome"] for row in summary["rows"])
    if counts.keys() <= {NOT_RUN}:
        return "\n".join(["No case ran to a result.", *summary["notes"]])
    tally = ", ".join(f"{counts[each]} {each}" for each in (*SEVERITY, NOT_RUN) if counts[each])
    parts = [
        "\n".join(_table(summary["rows"])),
        f"{tally}, on {summary['backend']} with seed {summary['seed']}.",
        *map(_failure_text, summary["failures"]),
        "\n".join(_separation_text(summary)),
        "\n".join(_boundary_text(summary)) if summary["boundary"] else "",
        "\n".join(summary["notes"]),
    ]
    return "\n\n".join(filter(None, parts))


def _shown(row: Data, name: str) -> str:
    return value_text(name, tuple(row[name]) if isinstance(row[name], list) else row[name])


def _setting(row: Data, name: str) -> str:
    return option_of(name) if row[name] is True else f"{option_of(name)}={_shown(row, name)}"


def _runs_text(outcome: str, runs: Sequence[str]) -> str:
    return f"{outcome} ({runs.count(outcome)} of {len(runs)})" if len(runs) > 1 else outcome


def _table(all_rows: Sequence[Data]) -> Iterator[str]:
    others = [name for name in DEFAULTS if name not in _LEADING]
    varied = [name for name in others if len({_shown(row, name) for row in all_rows}) > 1]

    def settings(row: Data, names: Sequence[str]) -> str:
        return " ".join(_setting(row, name) for name in names if row[name] != DEFAULTS[name])

    if all_rows and (common := settings(all_rows[0], [n for n in others if n not in varied])):
        yield f"All with {common}"
    cells = [(*map(option_of, _LEADING), "outcome", "reduce-scatter", "other axes" * bool(varied))]
    not_run = 0
    for row in all_rows:
        not_run += row["outcome"] == NOT_RUN
        if row["outcome"] != NOT_RUN or not_run <= _MOST_NOT_RUN:
            result = _runs_text(row["outcome"], row["runs"]), str(row["numel"] or "-")
            cells.append((*(_shown(row, n) for n in _LEADING), *result, settings(row, varied)))
    yield from table(cells)
    if not_run > _MOST_NOT_RUN:
        yield f"... and {not_run - _MOST_NOT_RUN} more that were not run"
    if not all(row["numel"] for row in all_rows):
        yield "A size of - means that rank 0 started no block's reduce-scatter, or was not run."


def _failure_text(failure: Data) -> str:
    how = ("shrunk to" if failure["shrunk"] else "first at") + f" {failure['case']}"
    kind = failure["kind"] + ", injected" * failure["injected"]
    return f"{failure['outcome']} ({kind}), {how}\n\n{textwrap.indent(failure['message'], '  ')}"


def _separation_text(summary: Data) -> Iterator[str]:
    cells = []
    for each in summary["separating"]:
        name = each["axis"]
        failing, milder = (
            shortened([value_text(name, value) for value in each[side]], " / ")
            for side in ("with", "not_with")
        )
        extent = "in every case that ran" if each["alone"] else "where other axes allow"
        cells.append(
            (
                f"  {option_of(name)}",
                f"{each['outcome']} with {failing},",
                f"not with {milder}",
                f"({extent})",
            )
        )
    if cells:
        yield "Axes that change the outcome, all else being equal:"
        yield from table(cells)
    elif summary["axis_changed"] and summary["complete"]:
        yield "No axis that was changed alone turned a failure into anything milder."


def _boundary_text(summary: Data) -> Iterator[str]:
    found = summary["boundary"]
    name = found["axis"]
    option = option_of(name)

    def side(each: Data) -> str:
        runs = _runs_text(each["outcome"], each["runs"])
        return f"{option}={value_text(name, each['value'])} {runs}"

    yield f"Along {option}:"
    yield from table(
        [
            (
                "  "
                + "..".join(dict.fromkeys(value_text(name, span[e]) for e in ("first", "last"))),
                span["outcome"],
                f"{span['tried']} of {span['values']} values tried",
            )
            for span in found["spans"]
        ]
    )
    for edge in found["edges"]:
        rough = "" if edge["exact"] else "; the values between were not run"
        yield f"Edge: {side(edge['below'])}, {side(edge['above'])}{rough}."
    if not summary["complete"]:
        tried = f"{found['tried']} of {found['values']} values"
        yield f"Unfinished after {tried}, so edges may have been missed."
    elif not found["edges"]:
        yield "No edge: every value had the same outcome."
    if found["monotone"] is False:
        yield "Not monotone: an outcome comes back. Use --grid to try every value."
    if found["flaky"]:
        values = shortened([value_text(name, value) for value in found["flaky"]])
        yield f"Flaky: runs of {option}={values} disagreed, and count as their worst outcome."
