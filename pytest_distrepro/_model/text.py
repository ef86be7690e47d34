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
    """Join the first few items, and count the rest."""
    if len(items) <= _LONGEST_LIST:
        return separator.join(items)
    return f"{separator.join(items[:_LONGEST_LIST])} and {len(items) - _LONGEST_LIST} more"


def ranks_text(ranks: Iterable[int]) -> str:
    """Return text such as 'rank 3', 'ranks 0-2, 5' or 'ranks 0, 2, ..., 30'."""
    ordered = sorted(set(ranks))
    if len(ordered) == 1:
        return f"rank {ordered[0]}"
    steps = {after - before for before, after in pairwise(ordered)}
    if len(ordered) > 4 and len(steps) == 1 and steps != {1}:
        return f"ranks {ordered[0]}, {ordered[1]}, ..., {ordered[-1]}"
    spans = []
    # Within a span of consecutive ranks, each is the same distance from its place in the list.
    for _, span in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in span)
        if rest:
            spans.append(f"{first}-{rest[-1]}")
        else:
            spans.append(str(first))
    return f"ranks {shortened(spans)}"


def place_text(frame: Frame) -> str:
    """Return 'file:line', with a path that is short and still says which file it is."""
    path = Path(frame.file.rpartition("-packages/")[2])
    if path.is_absolute():
        if path.is_relative_to(Path.cwd()):
            path = path.relative_to(Path.cwd())
        else:
            path = Path(*path.parts[-2:])
    return f"{path}:{frame.line}"


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return lines with the columns aligned, without any column that is empty throughout."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width]
        lines.append("  ".join(cells).rstrip())
    return lines


def shown_value(name: str, value: str) -> str:
    """Return a variable's value for a report.

    A secret becomes a digest, which still shows whether it differs between two runs.
    """
    if _SECRET_NAME.search(name) or _SECRET_VALUE.search(value):
        return f"(hidden {hashlib.sha256(value.encode(errors='replace')).hexdigest()[:6]})"
    return value.encode(errors="replace").decode()


def wrapped(text: str, width: int) -> list[str]:
    """Break a paragraph into lines. Options and paths stay whole, so that they can be copied."""
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
