"""Adds to a finding the exceptions that came before it, and that nothing else would show.

    try:
        loss = step(batch)    <- rank 1 raises
    finally:
        dist.barrier()        <- and hangs here, so the exception never reaches the top

Such an exception is not the verdict, as the program may be handling it on purpose.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from .._model.findings import Caveat, Conflict, Finding, Remark, Section, Site, State, Topic
from .._model.records import Collective, Stack
from .._model.run import Failure, RankLog, Run
from .blame import unless_all
from .rules.rank_error import Raised


def with_first_exceptions(finding: Finding, run: Run) -> Finding:
    handling = {
        site.rank
        for site in finding.sites
        if isinstance(site.act, Collective) and site.act.handling
    }
    sites = tuple(
        Site(log.rank, State.RAISED_EARLIER, log.pending_exception.stack)
        for log in run.ranks
        if log.pending_exception
        and not _has_own_failure(log)
        and (log.rank in handling or _is_current(log))
    )
    if not sites:
        return finding
    culprits = finding.culprits
    if not isinstance(finding, Conflict) and _blames_only_victims(finding, run):
        culprits = unless_all([site.rank for site in sites], run.ranks)
    section = Section(sites, topic=Topic.RAISED_EARLIER)
    return replace(finding, culprits=culprits, sections=(*finding.sections, section))


def with_peer_failures(finding: Finding, run: Run) -> Finding:
    """Quote the error of a rank that gave up on a peer, though it is only taken for a symptom."""
    if isinstance(finding, Raised) and any(
        each.is_peer_failure for each in finding.failures.values()
    ):
        return finding  # It is the headline.
    by_place: dict[Stack, dict[int, Failure]] = defaultdict(dict)
    for log in run.ranks:
        if log.failure and log.failure.is_peer_failure:
            by_place[log.failure.stack][log.rank] = log.failure
    remarks = list(finding.remarks)
    for failures in by_place.values():
        first_line, _, _ = failures[min(failures)].message.partition("\n")
        remarks.append(Remark(Caveat.GAVE_UP_WITH, tuple(failures), (first_line,)))
    return replace(finding, remarks=tuple(remarks))


def _has_own_failure(log: RankLog) -> bool:
    return log.failure is not None and not log.failure.is_peer_failure


def _is_current(log: RankLog) -> bool:
    """An exception counts as dealt with once the rank communicates again, unlike a dead thread."""
    assert log.pending_exception is not None
    return log.pending_exception.when == "thread" or log.pending_exception.issued >= len(
        log.records
    )


def _blames_only_victims(finding: Finding, run: Run) -> bool:
    failures = (run.ranks[rank].failure for rank in finding.culprits)
    return all(failure and failure.is_peer_failure for failure in failures)
