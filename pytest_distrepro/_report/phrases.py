"""The words that every report uses for ranks, groups and calls."""

from __future__ import annotations

from collections.abc import Iterable

from .._model.records import UNKNOWN_OP, Collective
from .._model.run import Run
from .._model.text import ranks_text


def ranks_do(ranks: Iterable[int], singular: str, plural: str | None = None) -> str:
    """Return 'rank 0 waits' or 'ranks 1-7 wait'. By default the plural just drops the s."""
    distinct = set(ranks)
    if len(distinct) == 1:
        return f"{ranks_text(distinct)} {singular}"
    return f"{ranks_text(distinct)} {plural or singular.removesuffix('s')}"


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def unit_text(unit: str) -> str:
    return unit or "(root)"


def group_text(run: Run, name: str) -> str:
    """Return a group with its members, and count those that the evidence does not name."""
    group = run.groups[name]
    if group.is_default:
        return "group default"
    members = ranks_text(group.ranks)
    if unlisted := run.unlisted(name):
        least = "" if run.size_of(name) else "at least "
        members += f" and {least}{unlisted} more"
    return f"group {group.label or name[:8]} ({members})"


def record_text(record: Collective, *, with_peer: bool = True) -> str:
    """Return a call as 'all_reduce float32[1] sum' or 'all_gather float32[8 -> 64] unit fc'."""
    words = [record.op]
    sizes = []
    if record.numel_in is not None:
        sizes.append(str(record.numel_in))
    if record.numel_out not in (None, record.numel_in):
        sizes.append(str(record.numel_out))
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


def call_text(run: Run, record: Collective, *, with_peer: bool = True) -> str:
    """Return a call as `record_text` does, but claim no more than the run's evidence shows."""
    if record.op == UNKNOWN_OP:
        return "a collective of unknown kind"
    if run.lacks_peer(record) and record.batched:
        return "a batch of coalesced calls"
    return record_text(record, with_peer=with_peer and not run.lacks_peer(record))
