"""`distrepro compare` shows which outcomes differ between reports, and what else does."""

from __future__ import annotations

import argparse
import json
from collections.abc import Mapping

from .._model.text import table
from .._trials.comparison import ReportComparison

_WIDEST_CELL = 44  # A row with more, such as a search path, gets a line for each report.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="A.json", help="a report from --dist-report")
    parser.add_argument("others", nargs="+", metavar="B.json", help="one or more to set beside it")


def run(arguments: argparse.Namespace) -> int:
    found = ReportComparison([arguments.first, *arguments.others])
    if arguments.json:
        print(json.dumps(found.data(), indent=1))
    else:
        print(_text(found))
    return 1 if found.changed else 0


def _text(found: ReportComparison) -> str:
    cells = {}
    for nodeid, row in found.changed.items():
        cells[nodeid] = [test.cell if test else "absent" for test in row]
    tests = "1 test" if len(found.tests) == 1 else f"{len(found.tests)} tests"
    lines = [
        f"The outcome differs in {len(cells) or 'none'} of {tests}.",
        *_side_by_side(found.names, cells),
        "",
        "The environment differs:" if found.environment else "The environment is the same.",
        *_side_by_side(found.names, found.environment),
    ]
    return "\n".join(map(_printable, lines))


def _printable(line: str) -> str:
    """Replace control characters, since the names and values could drive the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in line)


def _side_by_side(names: list[str], rows: Mapping[str, list[str]]) -> list[str]:
    """Return a table with a column for each report, and below it the rows that are too wide."""
    narrow, wide = [], []
    for key, row in rows.items():
        if max(map(len, row)) <= _WIDEST_CELL:
            narrow.append([key, *row])
        else:
            wide += ["", key]
            for line in table(list(zip(names, row, strict=True))):
                wide.append(f"  {line}")
    lines = wide
    if narrow:
        lines = ["", *table([["", *names], *narrow]), *wide]
    return [line and f"  {line}" for line in lines]
