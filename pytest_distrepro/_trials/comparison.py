"""Sets JSON reports side by side, to show which outcomes differ and what else does."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import Any

import msgspec

from .._model.errors import InputError
from .._postmortem.files import display, opened
from .._report.environment import UNSET, holders, values_text
from .._report.json_report import VERSION


class _ReportedFinding(msgspec.Struct):
    kind: str
    severity: str = "error"


class _ReportedRate(msgspec.Struct):
    runs: int
    failures: int


class ReportedTest(msgspec.Struct):
    """The part of a test's entry in a report that a comparison reads."""

    nodeid: str
    outcome: str
    ranks: int | None = None
    backend: str | None = None
    findings: list[_ReportedFinding] = []
    repeats: list[_ReportedRate] = []  # The baseline comes first.
    injected: list[str] = []
    environments: list[dict[str, Any]] = []

    @property
    def result(self) -> str:
        """Return the outcome with the kind of its root cause. This is what is compared."""
        for finding in self.findings:
            if finding.severity == "error":
                return f"{self.outcome} ({finding.kind})"
        return self.outcome

    @property
    def cell(self) -> str:
        if not self.repeats:
            return self.result
        baseline = self.repeats[0]
        return f"{self.result}, {baseline.failures} of {baseline.runs} runs failed"


class _SessionReport(msgspec.Struct):
    version: int
    tests: list[ReportedTest]
    environment: dict[str, Any] = {}


class ReportComparison:
    """Several reports as tables, in which each row has a cell for each report.

    `tests` has a row for every test, with None where a report lacks it. `changed` has those rows
    whose results differ, and `environment` has the versions and variables that differ.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        self.names = [display(path) for path in paths]
        reports = [_read(path) for path in paths]
        self.tests = _rows([_tests_by_id(report) for report in reports], missing=None)
        self.changed = {}
        ran_everywhere = set()
        for nodeid, row in self.tests.items():
            if len({test and test.result for test in row}) > 1:
                self.changed[nodeid] = row
            if all(test and test.backend for test in row):
                ran_everywhere.add(nodeid)

        # A test that only some have run would bring in its own variables, as if they were a change.
        facts = [_facts(report, ran_everywhere or self.tests) for report in reports]
        rows = _rows(facts, missing=UNSET)
        self.environment = {key: row for key, row in rows.items() if len(set(row)) > 1}

    def data(self) -> dict[str, Any]:
        """Return what `distrepro compare --json` prints."""
        changed = []
        for nodeid, row in self.changed.items():
            outcomes = [test and test.outcome for test in row]
            changed.append(
                {"nodeid": nodeid, "outcomes": outcomes, "kinds": list(map(_kinds, row))}
            )
        return {
            "version": VERSION,
            "reports": self.names,
            "tests": len(self.tests),
            "changed": changed,
            "environment": self.environment,
        }


def _tests_by_id(report: _SessionReport) -> dict[str, ReportedTest]:
    return {test.nodeid: test for test in report.tests}


def _kinds(test: ReportedTest | None) -> list[str]:
    if test is None:
        return []
    return [finding.kind for finding in test.findings]


def _rows(columns: Sequence[Mapping[str, Any]], missing: object) -> dict[str, list[Any]]:
    """Turn a mapping for each report into a row for each key."""
    rows = {}
    for key in chain(*columns):
        rows[key] = [column.get(key, missing) for column in columns]
    return rows


def _read(path: str) -> _SessionReport:
    with opened(path) as source:
        text = source.document()
    try:
        data = json.loads(text)
        if isinstance(data, dict) and data.get("version", VERSION) != VERSION:
            raise InputError(
                f"{source.name} has format version {data['version']!r:.20},"
                f" and this distrepro reads version {VERSION}"
            )
        return msgspec.convert(data, _SessionReport)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        why = str(error)
        if not text.strip():
            why = "it is empty"
        elif isinstance(error, json.JSONDecodeError) and not error.doc[: error.pos].strip():
            why = f"it begins with {error.doc.strip()[:15]!r}"
        raise InputError(f"{source.name} is not a JSON report from --dist-report: {why}") from None


def _facts(report: _SessionReport, nodeids: Collection[str]) -> dict[str, str]:
    """Return each version or variable with all its values, in pytest and in these tests' ranks."""
    values: dict[str, set[str]] = defaultdict(set)
    for key, value in report.environment.items():
        if value is not None:
            values[key].add(str(value))
    for test in report.tests:
        if test.nodeid not in nodeids or not test.backend:
            continue
        values["backend"].add(test.backend)
        values["ranks"].add(str(test.ranks))
        values["injected"].update(test.injected)
        ranks = {}
        for rank, facts in enumerate(test.environments):
            if facts.keys() - {"rank", "host"}:  # A rank may die before it reports anything.
                ranks[rank] = {key: str(value) for key, value in facts.items() if key != "rank"}
        for key in dict.fromkeys(chain(*ranks.values())):
            values[key].add(values_text(holders(ranks, key)))
    return {key: " | ".join(sorted(some)) for key, some in values.items() if some}
