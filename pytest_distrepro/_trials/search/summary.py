"""What came of a search: the parts of its JSON report, and the text that is made from that."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from ..._report.prose import text_of
from ..._storage.journal import NOT_RUN, SEVERITY, Result
from ..._storage.search_report import (
    Boundary,
    DistinctFailure,
    Edge,
    JsonRow,
    SearchReport,
    SeparatingAxis,
    TriedValue,
    ValueSpan,
)
from .answers import SearchAnswers
from .boundary import spans
from .spelling import value_text
from .workload import Configuration, Workload, option_of, values_of

_MOST_NOT_RUN = 20  # The terminal shows this many rows of configurations that were not run.

Results = Mapping[Configuration, Result]
# Configurations that differ in one axis alone. For each value of it, this says whether it failed.
_Contrast = dict[Any, bool]


def rows(answers: SearchAnswers) -> list[JsonRow]:
    """Return a row for each configuration that was run or planned."""
    found = []
    for configuration in dict.fromkeys([*answers.records, *answers.runner.planned]):
        row = values_of(configuration) | {"case": repr(configuration)}
        if "targets" in row:
            row["targets"] = list(row["targets"])
        if configuration in answers.records:
            record = answers.of(configuration)
            runs = _runs(answers, configuration)
            row.update(outcome=record.result, runs=runs, numel=record.numel, message=record.message)
        else:
            row.update(outcome=NOT_RUN, runs=[], numel=None, message="")
        found.append(row)
    return sorted(found, key=lambda row: (row["world_size"], row.get("targets"), row.get("r")))


def _runs(answers: SearchAnswers, configuration: Configuration) -> list[Result]:
    return [record.result for record in answers.records[configuration]]


def failures(answers: SearchAnswers) -> list[DistinctFailure]:
    found = []
    for bug, (trial, record, _) in answers.runner.failures.items():
        failure = DistinctFailure(
            outcome=record.result,
            kind=record.kind,
            case=repr(trial.subject),
            shrunk=bug in answers.shrunk,
            injected=record.injected,
            message=record.message,
        )
        found.append(failure)
    return found


def separating_axes(results: Results, axes: Sequence[str]) -> list[SeparatingAxis]:
    """Return the axes that decide whether a configuration fails, for the worst failure first.

    An axis counts only where two configurations differ in it alone, and one fails worse than the
    other. Among a few random configurations nearly any axis lines up with the result by chance,
    so that is not taken for evidence.
    """
    found: list[SeparatingAxis] = []
    for failure in reversed(SEVERITY):
        if failure == "pass" or failure not in results.values():
            continue
        for axis in axes:
            contrasts = _contrasts(results, failure, axis, axes)
            telling = [each for each in contrasts if len(set(each.values())) > 1]
            if not telling:
                continue
            all_failing = _values_in(contrasts, failed=True)
            all_milder = _values_in(contrasts, failed=False)
            found.append(
                {
                    "outcome": failure,
                    "axis": axis,
                    "with": _values_in(telling, failed=True),
                    "not_with": _values_in(telling, failed=False),
                    "alone": set(all_failing).isdisjoint(all_milder),
                }
            )
    return found


def _contrasts(
    results: Results, failure: Result, axis: str, axes: Sequence[str]
) -> list[_Contrast]:
    """Group the configurations that differ in `axis` alone.

    One with a worse result than `failure` is left out. The worse failure might hide this one, so
    it is evidence neither way.
    """
    contrasts: dict[tuple[Any, ...], _Contrast] = {}
    for configuration, result in results.items():
        if SEVERITY.index(result) <= SEVERITY.index(failure):
            contrast = contrasts.setdefault(_other_values(axis, axes, configuration), {})
            contrast[getattr(configuration, axis)] = result == failure
    return list(contrasts.values())


def _other_values(axis: str, axes: Sequence[str], configuration: Configuration) -> tuple[Any, ...]:
    return tuple(getattr(configuration, other) for other in axes if other != axis)


def _values_in(contrasts: Iterable[_Contrast], *, failed: bool) -> list[Any]:
    values: set[Any] = set()
    for contrast in contrasts:
        for value, has_failed in contrast.items():
            if has_failed == failed:
                values.add(value)
    return sorted(values, key=lambda value: (value is not None, value))


def was_an_axis_changed(results: Results, axes: Sequence[str]) -> bool:
    """Return whether any configuration differs from a failing one in a single axis."""
    failing = [configuration for configuration, result in results.items() if result != "pass"]
    for axis in axes:
        other_values = partial(_other_values, axis, axes)
        alike = Counter(map(other_values, results))
        if any(alike[other_values(configuration)] > 1 for configuration in failing):
            return True
    return False


def boundary(
    answers: SearchAnswers, line: Sequence[Configuration], axis: str, *, complete: bool
) -> Boundary:
    """Describe what a boundary search found along its axis.

    A result that comes back after another proves that the axis is not monotone. The opposite is
    claimed only by a `complete` search, and is otherwise left as None.
    """

    def tried_value(configuration: Configuration) -> TriedValue:
        record = answers.of(configuration)
        value = getattr(configuration, axis)
        runs = _runs(answers, configuration)
        return TriedValue(value=value, outcome=record.result, runs=runs, numel=record.numel)

    found = spans(answers, line)
    value_spans = []
    for span in found:
        value_span = ValueSpan(
            first=getattr(line[span.first], axis),
            last=getattr(line[span.last], axis),
            outcome=span.result,
            tried=span.tried,
            values=span.last - span.first + 1,
        )
        value_spans.append(value_span)

    edges = []
    for low, high in pairwise(found):
        below, above = tried_value(line[low.last]), tried_value(line[high.first])
        edges.append(Edge(below=below, above=above, exact=high.first == low.last + 1))

    monotone = None
    if len({span.result for span in found}) < len(found):  # A result comes back.
        monotone = False
    elif complete:
        monotone = True

    tried = [tried_value(each) for each in line if each in answers.records]
    return Boundary(
        axis=axis,
        tried=len(tried),
        values=len(line),
        spans=value_spans,
        edges=edges,
        monotone=monotone,
        flaky=[each["value"] for each in tried if len(set(each["runs"])) > 1],
    )


def summary_text(report: SearchReport, workload: Workload) -> str:
    """Return the report for the terminal. An axis is shown only where it is not at its default."""

    def values_text(axis: str, values: Iterable[Any]) -> list[str]:
        unset = workload.unset_words.get(axis, "default")
        return [value_text(value, unset) for value in values]

    def settings(row: JsonRow, axes: Sequence[str]) -> str:
        words = []
        for axis in axes:
            if row[axis] == workload.defaults[axis]:
                continue
            word = option_of(workload, axis)
            if row[axis] is not True:
                word += f"={values_text(axis, [row[axis]])[0]}"
            words.append(word)
        return " ".join(words)

    every_row = report["rows"]
    other_axes = [axis for axis in workload.defaults if axis not in workload.leading]
    varied, fixed = [], []
    for axis in other_axes:
        if len({row[axis] for row in every_row}) > 1:
            varied.append(axis)
        else:
            fixed.append(axis)
    not_run = [row["case"] for row in every_row if row["outcome"] == NOT_RUN]
    hidden = set(not_run[_MOST_NOT_RUN:])
    counts = Counter(row["outcome"] for row in every_row)
    return text_of(
        "search.txt.jinja",
        **report,
        counts={result: counts[result] for result in (*SEVERITY[1:], NOT_RUN) if counts[result]},
        shown=[row for row in every_row if row["case"] not in hidden],
        common=every_row and settings(every_row[0], fixed),
        varied=varied,
        leading=workload.leading,
        sized=any(row["numel"] for row in every_row) or bool(other_axes),
        settings=settings,
        option_of=partial(option_of, workload),
        values_text=values_text,
    )
