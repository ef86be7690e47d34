"""`distrepro compare`: the outcomes that differ between reports, and what else does."""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from .._model.errors import InputError
from .._model.text import table
from .._readers.files import display, opened
from .._report.environment import UNSET, holders, values_text
from .._report.json_report import VERSION

_ABSENT = "absent"
_WIDEST_CELL = 44  # A row with more, such as a search path, gets a line for each report.


class _Finding(msgspec.Struct):
    kind: str
    severity: str = "error"


class _Tally(msgspec.Struct):
    runs: int
    failures: int


class _Test(msgspec.Struct):
    nodeid: str
    outcome: str
    ranks: int | None = None
    backend: str | None = None
    findings: list[_Finding] = []
    repeats: list[_Tally] = []  # The baseline first.
    injected: list[str] = []
    environments: list[dict[str, Any]] = []

    @property
    def verdict(self) -> str:
        kind = next((each.kind for each in self.findings if each.severity == "error"), None)
        return f"{self.outcome} ({kind})" if kind else self.outcome

    @property
    def cell(self) -> str:
        rates = (f"{tally.failures} of {tally.runs} runs failed" for tally in self.repeats[:1])
        return ", ".join([self.verdict, *rates])


class _Report(msgspec.Struct):
    version: int
    tests: list[_Test]
    environment: dict[str, Any] = {}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="A.json", help="a report from --dist-report")
    parser.add_argument("others", nargs="+", metavar="B.json", help="one or more to set beside it")


def run(arguments: argparse.Namespace) -> int:
    paths = [arguments.first, *arguments.others]
    reports = [_read(path) for path in paths]
    tests = [{test.nodeid: test for test in report.tests} for report in reports]
    by_test = {nodeid: [each.get(nodeid) for each in tests] for some in tests for nodeid in some}
    changed = {
        nodeid: row
        for nodeid, row in by_test.items()
        if len({test.verdict if test else _ABSENT for test in row}) > 1
    }
    # A test that only some have run would bring in its own variables as if they were a change.
    common = {nodeid for nodeid, row in by_test.items() if all(t and t.backend for t in row)}
    facts = [_facts(report, common or by_test) for report in reports]
    rows = {key: [each.get(key, UNSET) for each in facts] for some in facts for key in some}
    differences = {key: row for key, row in rows.items() if len(set(row)) > 1}
    names = [display(path) for path in paths]
    if arguments.json:
        print(json.dumps(_data(names, len(by_test), changed, differences), indent=1))
    else:
        print(_text(names, len(by_test), changed, differences))
    return 1 if changed else 0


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


def _data(
    names: list[str],
    count: int,
    changed: Mapping[str, list[_Test | None]],
    differences: Mapping[str, list[str]],
) -> dict[str, Any]:
    return {
        "version": VERSION,
        "reports": names,
        "tests": count,
        "changed": [
            {
                "nodeid": nodeid,
                "outcomes": [test and test.outcome for test in row],
                "kinds": [[each.kind for each in test.findings] if test else [] for test in row],
            }
            for nodeid, row in changed.items()
        ],
        "environment": differences,
    }


def _text(
    names: list[str],
    count: int,
    changed: Mapping[str, list[_Test | None]],
    differences: Mapping[str, list[str]],
) -> str:
    cells = {
        name: [test.cell if test else _ABSENT for test in row] for name, row in changed.items()
    }
    lines = [
        f"The outcome differs in {len(changed) or 'none'} of {count} test{'s' * (count != 1)}.",
        *_side_by_side(names, cells),
        "",
        "The environment differs:" if differences else "The environment is the same.",
        *_side_by_side(names, differences),
    ]
    # Every name and value comes from the input, and must not drive the terminal.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def _side_by_side(names: list[str], rows: Mapping[str, list[str]]) -> list[str]:
    wide = {key: row for key, row in rows.items() if max(map(len, row)) > _WIDEST_CELL}
    narrow = [[key, *row] for key, row in rows.items() if key not in wide]
    lines = ["", *table([["", *names], *narrow])] if narrow else []
    for key, row in wide.items():
        lines += ["", key, *(f"  {line}" for line in table(list(zip(names, row, strict=True))))]
    return [line and f"  {line}" for line in lines]
