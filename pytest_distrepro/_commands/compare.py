"""`distrepro compare`: the outcomes that differ between reports, and what else does."""

from __future__ import annotations

import argparse
import json
from collections.abc import Mapping

from .._model.text import table
from .._trials.comparison import Comparison

_WIDEST_CELL = 44  # A row with more, such as a search path, gets a line for each report.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="A.json", help="a report from --dist-report")
    parser.add_argument("others", nargs="+", metavar="B.json", help="one or more to set beside it")


def run(arguments: argparse.Namespace) -> int:
    found = Comparison([arguments.first, *arguments.others])
    print(json.dumps(found.data(), indent=1) if arguments.json else _text(found))
    return 1 if found.changed else 0


def _text(found: Comparison) -> str:
    cells = {name: [t.cell if t else "absent" for t in row] for name, row in found.changed.items()}
    tests = "1 test" if len(found.tests) == 1 else f"{len(found.tests)} tests"
    lines = [
        f"The outcome differs in {len(cells) or 'none'} of {tests}.",
        *_side_by_side(found.names, cells),
        "",
        "The environment differs:" if found.environment else "The environment is the same.",
        *_side_by_side(found.names, found.environment),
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
