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
from .._model.run import Failure, Run
from .blame import unless_all
from .rules.rank_error import Raised


def with_first_exceptions(finding: Finding, run: Run) -> Finding:
    """Add a section for the exceptions that ranks were still handling.

    If the finding blames nobody, or only ranks that gave up on others, these ranks take the blame.
    """
    handling = set()
    for site in finding.sites:
        if isinstance(site.act, Collective) and site.act.handling:
            handling.add(site.rank)

    sites = []
    for log in run.ranks:
        exception = log.pending_exception
        if exception is None or (log.failure and not log.failure.is_peer_failure):
            continue
        # An exception is dealt with once the rank communicates again, unless it ended a thread.
        is_current = exception.when == "thread" or exception.issued >= len(log.records)
        if is_current or log.rank in handling:
            sites.append(Site(log.rank, State.RAISED_EARLIER, exception.stack))
    if not sites:
        return finding

    culprits = finding.culprits
    if not isinstance(finding, Conflict) and _blames_only_victims(finding, run):
        culprits = unless_all([site.rank for site in sites], run.ranks)
    section = Section(tuple(sites), topic=Topic.RAISED_EARLIER)
    return replace(finding, culprits=culprits, sections=(*finding.sections, section))


def with_peer_failures(finding: Finding, run: Run) -> Finding:
    """Quote the error of a rank that gave up on a peer, though it is only taken for a symptom."""
    if isinstance(finding, Raised):
        reported = finding.failures.values()
        if any(failure.is_peer_failure for failure in reported):
            return finding  # That error is the headline already.

    by_place: dict[Stack, dict[int, Failure]] = defaultdict(dict)
    for log in run.ranks:
        if log.failure and log.failure.is_peer_failure:
            by_place[log.failure.stack][log.rank] = log.failure
    remarks = list(finding.remarks)
    for failures in by_place.values():
        first_line, _, _ = failures[min(failures)].message.partition("\n")
        remarks.append(Remark(Caveat.GAVE_UP_WITH, tuple(failures), (first_line,)))
    return replace(finding, remarks=tuple(remarks))


def _blames_only_victims(finding: Finding, run: Run) -> bool:
    """Return whether every culprit only gave up on a peer. That holds if there are none."""
    for rank in finding.culprits:
        failure = run.ranks[rank].failure
        if not (failure and failure.is_peer_failure):
            return False
    return True
