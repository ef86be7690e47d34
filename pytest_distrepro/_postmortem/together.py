"""Makes one run of a job's dumps and its log: the dumps have the calls, and the log the deaths."""

from __future__ import annotations

from collections.abc import Sequence

from .._model.findings import Caveat
from .._model.records import TRANSFERS, UNKNOWN_OP
from .._model.run import RankLog, Run, Status

NamedRun = tuple[str, Run]


def together(dumped: Sequence[NamedRun], logged: Sequence[NamedRun]) -> list[NamedRun]:
    """Return the runs, with each job's log joined to its dumps.

    A restart overwrites the dumps, so they go with the latest run in the logs that fits them.
    """
    runs = []
    left = list(logged)
    for name, run in dumped:
        if fitting := _best_log(run, left, alone=len(dumped) == 1):
            log_name, log = fitting
            left = [each for each in left if each[1] is not log]
            _add(run, log)
            name = f"{name} and {log_name}"
        runs.append((name, run))
    return [*runs, *left]


def _best_log(dumps: Run, logged: Sequence[NamedRun], *, alone: bool) -> NamedRun | None:
    """Return the latest log that fits the dumps. One that shows a stuck call is preferred."""
    fitting = [(name, log) for name, log in logged if _fits(dumps, log, alone=alone)]
    for name, log in reversed(fitting):
        if _stuck(log):
            return name, log
    if fitting:
        return fitting[-1]
    return None


def _stuck(log: Run) -> set[int]:
    """Return the numbers of the collectives in which the log has its ranks."""
    numbers = set()
    for rank in log.ranks:
        for index in rank.waits_in:
            record = rank.records[index]
            if record.op not in (*TRANSFERS, UNKNOWN_OP) and record.group in rank.forgotten:
                numbers.add(rank.forgotten[record.group] + 1)
    return numbers


def _fits(dumps: Run, log: Run, *, alone: bool) -> bool:
    """Return whether a log can be of the same run as these dumps.

    It is if both are stuck at one number. A log that shows no stuck call fits only if there are no
    other dumps.
    """
    if dumps.evidence.anonymous:
        return False
    unfinished = dumps.evidence.unfinished
    stuck = _stuck(log)
    if not stuck or not log.evidence.numbered:
        return alone and log.size <= dumps.size
    return any(stuck & _numbers(dumps.ranks[rank], unfinished[rank]) for rank in unfinished)


def _numbers(log: RankLog, indices: Sequence[int]) -> set[int]:
    """Return the numbers of the collectives among a rank's records at these indices."""
    counts = dict(log.forgotten)
    wanted = set(indices)
    numbers = set()
    for index, record in enumerate(log.records):
        if record.op not in TRANSFERS:
            counts[record.group] = counts.get(record.group, 0) + 1
            if index in wanted:
                numbers.add(counts[record.group])
    return numbers


def _add(dumps: Run, log: Run) -> None:
    """Add a log's events to the dumps' run, and its calls for the ranks that left no dump.

    A rank's calls are taken only if the log's evidence has no doubts, and the dumps have that rank
    in each group that the log has it in.
    """
    evidence = dumps.evidence
    evidence.timeout = log.evidence.timeout
    dumps.ranks += [RankLog(rank, Status.UNHEARD) for rank in range(dumps.size, log.size)]
    dumps.size = len(dumps.ranks)
    evidence.events = log.evidence.events
    evidence.began = log.evidence.began
    evidence.environment |= log.evidence.environment
    for remark in log.evidence.remarks:
        if remark.caveat is Caveat.NCCL_WARNED:
            evidence.remarks.append(remark)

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
