"""An asynchronous call's tensors are not safe to use until something has waited for the call.

That need not be `wait()` on its own handle. NCCL runs a group's calls in order, so a wait for a
later one does as well, and so does a sync of the device. gloo runs several calls at once, and only
its barrier waits for the earlier ones. A call that is ordered in such a way is only suspected,
because the records do not show whether its tensors were used before that.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..._model import backends
from ..._model.findings import Finding, Kind, Section
from ..._model.records import TRANSFERS, Collective, Stack
from ..._model.run import RankLog, Run
from ..analysis import Analysis
from ..blame import unless_all
from ..sites import call_sites

_CallPlace = tuple[int, int]  # A rank, and an index into its records.

_BARRIERS = ("barrier", "monitored_barrier")


@dataclass(frozen=True, kw_only=True)
class UnwaitedWork(Finding):
    kind: Kind = Kind.UNWAITED_WORK
    was_written: bool = False  # The wait did come, but the input had been changed by then.


def find(analysis: Analysis) -> Iterator[UnwaitedWork]:
    written: list[_CallPlace] = []
    unordered: list[_CallPlace] = []
    ordered_later: list[_CallPlace] = []
    for log in analysis.run.ranks:
        for index in log.written_early:
            written.append((log.rank, index))
        ordered = _ordered_later(analysis.run, log)
        for index in log.unwaited:
            if index in ordered:
                ordered_later.append((log.rank, index))
            else:
                unordered.append((log.rank, index))

    if written:
        yield _finding(analysis, written, certain=True, was_written=True)
    if unordered:
        yield _finding(analysis, unordered, certain=True)
    elif ordered_later:
        yield _finding(analysis, ordered_later, certain=False)


def _ordered_later(run: Run, log: RankLog) -> set[int]:
    """Return the unwaited calls that something later on the same rank may have waited for."""
    ordered = set()
    later_ops: dict[str, set[str]] = defaultdict(set)  # By group, those that were waited for.
    first = min(log.unwaited, default=len(log.records))
    for index in reversed(range(first, len(log.records))):
        record = log.records[index]
        if index not in log.unwaited:
            later_ops[record.group].add(record.op)
        elif _is_synced(log, index) or _is_ordered_by(later_ops[record.group], record, run):
            ordered.add(index)
    return ordered


def _is_synced(log: RankLog, index: int) -> bool:
    """Return whether a sync of the GPU came after this call, or may have come unseen."""
    if not backends.carrying(log.records[index]).on_gpu:
        return False
    return index < log.synced or log.streams_unseen is not None


def _is_ordered_by(later_ops: set[str], record: Collective, run: Run) -> bool:
    runs_in_order = backends.carrying(record).on_gpu or run.stands_in_for_nccl(record.group)
    if runs_in_order or record.op in TRANSFERS:  # Any later call may be the peer's answer.
        return bool(later_ops)
    return not later_ops.isdisjoint(_BARRIERS)


def _finding(
    analysis: Analysis, calls: Iterable[_CallPlace], *, certain: bool, was_written: bool = False
) -> UnwaitedWork:
    """Return a finding that shows each rank's first call on each line."""
    first_on_line: dict[tuple[int, Stack], _CallPlace] = {}
    for rank, index in sorted(calls):
        stack = analysis.ledger.record(rank, index).stack
        first_on_line.setdefault((rank, stack), (rank, index))
    ranks = {rank for rank, _ in first_on_line}
    return UnwaitedWork(
        culprits=unless_all(ranks, analysis.run.ranks),
        sections=(Section(call_sites(analysis.ledger, list(first_on_line.values()))),),
        certain=certain,
        was_written=was_written,
    )
