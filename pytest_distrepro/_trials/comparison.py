"""The outcomes that differ between JSON reports, and what else does."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from .._model.errors import InputError
from .._postmortem.files import display, opened
from .._report.environment import UNSET, holders, values_text
from .._report.json_report import VERSION


class _Found(msgspec.Struct):
    kind: str
    severity: str = "error"


class _Repeats(msgspec.Struct):
    runs: int
    failures: int


class _Test(msgspec.Struct):
    nodeid: str
    outcome: str
    ranks: int | None = None
    backend: str | None = None
    findings: list[_Found] = []
    repeats: list[_Repeats] = []  # The baseline first.
    injected: list[str] = []
    environments: list[dict[str, Any]] = []

    @property
    def verdict(self) -> str:
        kind = next((each.kind for each in self.findings if each.severity == "error"), None)
        return f"{self.outcome} ({kind})" if kind else self.outcome

    @property
    def cell(self) -> str:
        if not self.repeats:
            return self.verdict
        return f"{self.verdict}, {self.repeats[0].failures} of {self.repeats[0].runs} runs failed"


class _Report(msgspec.Struct):
    version: int
    tests: list[_Test]
    environment: dict[str, Any] = {}


class Comparison:
    """Each row has a cell for each report."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.names = [display(path) for path in paths]
        reports = [_read(path) for path in paths]
        tests = [{test.nodeid: test for test in report.tests} for report in reports]
        self.tests = {name: [each.get(name) for each in tests] for some in tests for name in some}
        self.changed = {
            name: row
            for name, row in self.tests.items()
            if len({test and test.verdict for test in row}) > 1
        }
        # A test that only some have run would bring in its own variables, as if they were a change.
        common = {name for name, row in self.tests.items() if all(t and t.backend for t in row)}
        facts = [_facts(report, common or self.tests) for report in reports]
        rows = {key: [each.get(key, UNSET) for each in facts] for some in facts for key in some}
        self.environment = {key: row for key, row in rows.items() if len(set(row)) > 1}

    def data(self) -> dict[str, Any]:
        changed = [
            {
                "nodeid": name,
                "outcomes": [test and test.outcome for test in row],
                "kinds": [[each.kind for each in test.findings] if test else [] for test in row],
            }
            for name, row in self.changed.items()
        ]
        head = {"version": VERSION, "reports": self.names, "tests": len(self.tests)}
        return head | {"changed": changed, "environment": self.environment}


def _read(path: str) -> _Report:
    with opened(path) as source:
        text = source.document()
    try:
        data = json.loads(text)
        if isinstance(data, dict) and data.get("version", VERSION) != VERSION:
            raise InputError(
                f"{source.name} has format version {data['version']!r:.20},"
                f" and this distrepro reads version {VERSION}"
            )
        return msgspec.convert(data, _Report)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        why = str(error)
        if isinstance(error, json.JSONDecodeError) and not error.doc[: error.pos].strip():
            why = f"it begins with {error.doc.strip()[:15]!r}" if text.strip() else "it is empty"
        raise InputError(f"{source.name} is not a JSON report from --dist-report: {why}") from None


def _facts(report: _Report, nodeids: Collection[str]) -> dict[str, str]:
    """Each key with all the values that it had, in pytest's process or in any test's ranks."""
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
        ranks = {
            rank: {key: str(value) for key, value in facts.items() if key != "rank"}
            for rank, facts in enumerate(test.environments)
            if facts.keys() - {"rank", "host"}  # It may have died before it could tell.
        }
        for key in dict.fromkeys(key for facts in ranks.values() for key in facts):
            values[key].add(values_text(holders(ranks, key)))
    return {key: " | ".join(sorted(some)) for key, some in values.items() if some}
