"""What came of a search: first as plain data, which is the JSON output, and from that as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from .._report.prose import text_of
from .answers import Answers
from .axes import option_of, value_text
from .boundary import spans
from .journal import NOT_RUN, SEVERITY, Result
from .workload import Case, Workload, settings_of

Data = dict[str, Any]

_MOST_NOT_RUN = 20  # Rows in the terminal.


def rows(answers: Answers) -> list[Data]:
    found = []
    for case in dict.fromkeys([*answers.probes, *answers.planned]):
        row = settings_of(case) | {"case": repr(case)}
        if "targets" in row:
            row["targets"] = list(row["targets"])
        row |= {"outcome": NOT_RUN, "runs": [], "numel": None, "message": ""}
        if case in answers.probes:
            row |= _runs(answers, case) | {"message": answers.of(case).message}
        found.append(row)
    return sorted(found, key=lambda row: (row["world_size"], row.get("targets"), row.get("r")))


def _runs(answers: Answers, case: Case) -> Data:
    probe, runs = answers.of(case), [each.outcome for each in answers.probes[case]]
    return {"outcome": probe.outcome, "runs": runs, "numel": probe.numel}


def failures(answers: Answers) -> list[Data]:
    return [
        {
            "outcome": probe.outcome,
            "kind": probe.kind,
            "case": repr(case),
            "shrunk": probe.symptom.bug in answers.shrunk,
            "injected": probe.injected,
            "message": probe.message,
        }
        for case, probe in answers.failures()
    ]


def separating_axes(outcomes: Mapping[Case, Result], axes: Sequence[str]) -> list[Data]:
    """An axis separates where two cases differ in it alone, and one fails worse than the other.

    Among a few random cases nearly any axis lines up with the outcome by chance, so that is not
    taken for evidence. `alone` says that no case at all contradicts the axis.
    """
    found = []
    for severity, failure in reversed(list(enumerate(SEVERITY))):
        if failure == "pass" or failure not in outcomes.values():
            continue
        compared = [case for case in outcomes if SEVERITY.index(outcomes[case]) <= severity]
        for name in axes:
            # For each setting of the other axes: by this one's value, whether the case failed.
            lines: dict[tuple[Any, ...], dict[Any, bool]] = {}
            for case in compared:
                line = lines.setdefault(_besides(name, axes, case), {})
                line[getattr(case, name)] = outcomes[case] == failure
            if telling := [line for line in lines.values() if len(set(line.values())) > 1]:
                failing, milder = _sides(telling)
                all_failing, all_milder = _sides(list(lines.values()))
                alone = set(all_failing).isdisjoint(all_milder)
                sides = {"with": failing, "not_with": milder}
                found.append({"outcome": failure, "axis": name, **sides, "alone": alone})
    return found


def _besides(name: str, axes: Sequence[str], case: Case) -> tuple[Any, ...]:
    return tuple(getattr(case, other) for other in axes if other != name)


def was_an_axis_changed(outcomes: Mapping[Case, Result], axes: Sequence[str]) -> bool:
    """Whether any case differs from a failing one in a single axis."""
    for name in axes:
        others = partial(_besides, name, axes)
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


def boundary(answers: Answers, cases: Sequence[Case], axis: str, *, complete: bool) -> Data:
    found = spans(answers, cases)
    comes_back = len({span.outcome for span in found}) < len(found)

    def side(position: int) -> Data:
        return {"value": getattr(cases[position], axis), **_runs(answers, cases[position])}

    tried = [side(position) for position, case in enumerate(cases) if case in answers.probes]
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


def summary_text(summary: Data, workload: Workload) -> str:
    """For the terminal. An axis is shown only where it is not at its default."""
    defaults = workload.defaults

    def settings(row: Data, names: Sequence[str]) -> str:
        return " ".join(_setting(name, row[name]) for name in names if row[name] != defaults[name])

    every = summary["rows"]
    others = [name for name in defaults if name not in workload.leading]
    varied = [name for name in others if len({row[name] for row in every}) > 1]
    fixed = [name for name in others if name not in varied]
    not_run = [row["case"] for row in every if row["outcome"] == NOT_RUN]
    hidden = set(not_run[_MOST_NOT_RUN:])
    counts = Counter(row["outcome"] for row in every)
    return text_of(
        "search.txt.jinja",
        **summary,
        counts={
            outcome: counts[outcome] for outcome in (*SEVERITY[1:], NOT_RUN) if counts[outcome]
        },
        shown=[row for row in every if row["case"] not in hidden],
        common=every and settings(every[0], fixed),
        varied=varied,
        leading=workload.leading,
        sized=any(row["numel"] for row in every) or bool(others),
        settings=settings,
        option_of=option_of,
        values_text=lambda axis, values: [value_text(axis, value) for value in values],
    )


def _setting(name: str, value: Any) -> str:
    return option_of(name) if value is True else f"{option_of(name)}={value_text(name, value)}"
