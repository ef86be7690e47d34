"""The words and tables that every report uses for ranks, records and lines."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise
from pathlib import Path

from .records import Collective, Frame, Group

_LONGEST_LIST = 8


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


def ranks_do(ranks: Iterable[int], singular: str, plural: str | None = None) -> str:
    """'rank 0 waits' or 'ranks 1-7 wait'. The plural defaults to the singular less its s."""
    distinct = set(ranks)
    verb = singular if len(distinct) == 1 else plural or singular.removesuffix("s")
    return f"{ranks_text(distinct)} {verb}"


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def unit_text(unit: str) -> str:
    return unit or "(root)"


def group_text(group: Group) -> str:
    if group.is_default:
        return "group default"
    return f"group {group.label or group.name[:8]} ({ranks_text(group.ranks)})"


def record_text(record: Collective, *, with_peer: bool = True) -> str:
    """'all_reduce float32[1] sum' or 'all_gather float32[8 -> 64] unit layers.0'."""
    words = [record.op]
    sizes = dict.fromkeys(str(n) for n in (record.numel_in, record.numel_out) if n is not None)
    if sizes:
        words.append(f"{record.dtype or ''}[{' -> '.join(sizes)}]")
    if record.reduce_op:
        words.append(record.reduce_op)
    if record.root is not None:
        words.append(f"root {record.root}")
    if with_peer and record.op == "send" and record.peer is not None:
        words.append(f"to rank {record.peer}")
    if with_peer and record.op == "recv":
        words.append("from any rank" if record.peer is None else f"from rank {record.peer}")
    if record.tag:
        words.append(f"tag {record.tag}")
    if record.unit is not None:
        words.append(f"unit {unit_text(record.unit)}")
    if record.thread:
        words.append(f"on thread {record.thread}")
    return " ".join(words)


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
