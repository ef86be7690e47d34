"""Makes one run of a job's dumps and its log: the dumps have the calls, and the log the deaths."""

from __future__ import annotations

from collections.abc import Sequence

from .._model.findings import Caveat
from .._model.records import TRANSFERS, UNKNOWN_OP
from .._model.run import RankLog, Run, Status

Named = tuple[str, Run]


def together(dumped: Sequence[Named], logged: Sequence[Named]) -> list[Named]:
    """A restart overwrites the dumps, so they go with the latest run in the logs that fits them."""
    runs, left = [], list(logged)
    for name, run in dumped:
        fitting = [each for each in left if _fits(run, each[1], alone=len(dumped) == 1)]
        if fitting:
            log_name, log = max(reversed(fitting), key=lambda each: bool(_stuck(each[1])))
            left = [each for each in left if each[1] is not log]
            _add(run, log)
            name = f"{name} and {log_name}"
        runs.append((name, run))
    return [*runs, *left]


def _stuck(log: Run) -> dict[int, tuple[str, int]]:
    """By rank, the op and the number of a collective that the log has it in."""
    return {
        each.rank: (record.op, each.forgotten[record.group] + 1)
        for each in log.ranks
        for record in (each.records[index] for index in each.waits_in)
        if record.op not in (*TRANSFERS, UNKNOWN_OP) and record.group in each.forgotten
    }


def _fits(dumps: Run, log: Run, *, alone: bool) -> bool:
    if dumps.evidence.anonymous:
        return False
    unfinished = dumps.evidence.unfinished
    stuck = _stuck(log)
    if not stuck or not log.evidence.numbered:
        return alone and log.size <= dumps.size
    numbers = {number for _, number in stuck.values()}
    return any(not numbers.isdisjoint(_numbers(dumps.ranks[r], unfinished[r])) for r in unfinished)


def _numbers(log: RankLog, indices: Sequence[int]) -> set[int]:
    counts, wanted, numbers = dict(log.forgotten), set(indices), set()
    for index, record in enumerate(log.records):
        if record.op not in TRANSFERS:
            counts[record.group] = counts.get(record.group, 0) + 1
            if index in wanted:
                numbers.add(counts[record.group])
    return numbers


def _add(dumps: Run, log: Run) -> None:
    evidence = dumps.evidence
    evidence.timeout = log.evidence.timeout
    dumps.ranks += [RankLog(rank, Status.UNHEARD) for rank in range(dumps.size, log.size)]
    dumps.size = len(dumps.ranks)
    evidence.events, evidence.began = log.evidence.events, log.evidence.began
    evidence.environment |= log.evidence.environment
    evidence.remarks += [each for each in log.evidence.remarks if each.caveat is Caveat.NCCL_WARNED]
    if log.evidence.doubts or log.evidence.anonymous:
        return
    for heard in log.ranks:
        groups = [dumps.groups.get(name) for name in heard.forgotten]
        known = all(group and heard.rank in group.ranks for group in groups)
        described = all(record.group in heard.forgotten for record in heard.records)
        if groups and known and described and dumps.ranks[heard.rank].status is Status.UNHEARD:
            dumps.ranks[heard.rank] = heard  # Its dump is missing, and the log stands in for it.
            if heard.waits_in:
                evidence.unfinished[heard.rank] = heard.waits_in
