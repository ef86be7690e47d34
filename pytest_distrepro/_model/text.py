"""How any message shows lists, ranks, lines, tables and variables."""

from __future__ import annotations

import hashlib
import re
import textwrap
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise
from pathlib import Path

from .records import Frame

COLLECT_DUMPS = (
    "rerun with TORCH_FR_BUFFER_SIZE=2000 TORCH_NCCL_DUMP_ON_TIMEOUT=1"
    " TORCH_FR_DUMP_TEMP_FILE=FOLDER/rank_ and explain FOLDER"
)
_LONGEST_LIST = 8
_SECRET_NAME = re.compile(
    r"TOKEN(?!IZER)|SECRET|PASSW|(?<![A-Z])(PASS|PWD|PAT)(?![A-Z])|(?<!_P)KEY|CREDENTIAL|AUTH"
    r"|COOKIE|PRIVATE|WEBHOOK",
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(r"://[^/\s]+@|^(hf_|gh[a-z]_|github_pat_|sk-|xox[a-z]-)\S{16}|-----BEG")


def shortened(items: Sequence[str], separator: str = ", ") -> str:
    if len(items) <= _LONGEST_LIST:
        return separator.join(items)
    return f"{separator.join(items[:_LONGEST_LIST])} and {len(items) - _LONGEST_LIST} more"


def ranks_text(ranks: Iterable[int]) -> str:
    """'rank 3', 'ranks 0-2, 5' or 'ranks 0, 2, ..., 30'."""
    ordered = sorted(set(ranks))
    if len(ordered) == 1:
        return f"rank {ordered[0]}"
    steps = {after - before for before, after in pairwise(ordered)}
    if len(ordered) > 4 and len(steps) == 1 and steps != {1}:
        return f"ranks {ordered[0]}, {ordered[1]}, ..., {ordered[-1]}"
    spans = []
    for _, run in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"ranks {shortened(spans)}"


def place_text(frame: Frame) -> str:
    path = Path(frame.file.rpartition("-packages/")[2])
    if path.is_absolute():
        here = Path.cwd()
        path = path.relative_to(here) if path.is_relative_to(here) else Path(*path.parts[-2:])
    return f"{path}:{frame.line}"


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lines with the columns aligned, less any column that is empty throughout."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(cell.ljust(n) for cell, n in zip(row, widths, strict=True) if n).rstrip()
        for row in rows
    ]


def shown_value(name: str, value: str) -> str:
    """A variable's value for a report. A secret becomes a digest, which still shows a change."""
    if _SECRET_NAME.search(name) or _SECRET_VALUE.search(value):
        return f"(hidden {hashlib.sha256(value.encode(errors='replace')).hexdigest()[:6]})"
    return value.encode(errors="replace").decode()


def wrapped(text: str, width: int) -> list[str]:
    """Break a paragraph into lines. Options and paths stay whole, so that they can be copied."""
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
