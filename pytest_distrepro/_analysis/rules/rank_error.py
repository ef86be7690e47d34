"""A rank that raised, or skipped alone, is a cause, and whoever waits for it is not."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from ..._model.findings import Finding, Kind, Section, Site, State
from ..._model.run import Failure, RankLog
from ..analysis import Analysis
from ..blame import minority, unless_all
from ..sites import survivors


@dataclass(frozen=True, kw_only=True)
class Raised(Finding):
    """Ranks raised the same type of exception from the same line."""

    failures: dict[int, Failure]  # By rank.
    fatal: bool = True  # It may have the kind of a warning, if that is what the rank asserted.


def find(analysis: Analysis) -> Iterator[Raised]:
    return _raised(analysis, is_peer_failure=False)


def find_symptoms(analysis: Analysis) -> Iterator[Raised]:
    """Yield the backend's own timeouts and lost connections."""
    return _raised(analysis, is_peer_failure=True)


def _raised(analysis: Analysis, *, is_peer_failure: bool) -> Iterator[Raised]:
    """Yield a finding for each set of alike failures, the likely cause first.

    Failures are alike if they have one type, one phase and one stack, so eight ranks that fail the
    same assertion make one finding. Only the first finding shows what the other ranks were doing.
    """
    logs = analysis.run.ranks
    # A skip or an xfail is no error if every rank makes it.
    is_unanimous = len({log.failure and log.failure.verb for log in logs}) == 1
    alike: dict[Hashable, dict[int, Failure]] = defaultdict(dict)
    for log in logs:
        failure = log.failure
        if failure is None or failure.is_peer_failure != is_peer_failure:
            continue
        if failure.verb == "fail" or (failure.verb != "reject" and not is_unanimous):
            alike[failure.type_name, failure.when, failure.stack][log.rank] = failure

    for position, failures in enumerate(sorted(alike.values(), key=_precedence)):
        sites = tuple(Site(rank, State.FAILED, each.stack) for rank, each in failures.items())
        sections = [Section(sites)]
        if position == 0:
            sections += survivors(analysis.ledger, analysis.waits, failures)

        kind, culprits = Kind.RANK_ERROR, _culprits(logs, failures)
        # One of our own assertions has made its finding already, in the rank.
        if ours := next(iter(failures.values())).finding:
            kind, culprits = ours.kind, ours.culprits
        yield Raised(kind=kind, culprits=culprits, sections=tuple(sections), failures=failures)


def _precedence(failures: dict[int, Failure]) -> tuple[bool, bool, int]:
    """Order alike failures so that the likely cause comes first.

    A failure in teardown often follows from another. Otherwise the rank that had issued fewer calls
    failed earlier.
    """
    return min((f.verb != "fail", f.when == "teardown", f.issued) for f in failures.values())


def _culprits(logs: list[RankLog], failures: dict[int, Failure]) -> tuple[int, ...]:
    """Return the ranks that failed. Where some ranks skipped, the smaller side is at fault."""
    ranks = tuple(failures)
    if failures[ranks[0]].verb != "fail":
        return minority({log.rank: log.rank in failures for log in logs}) or ranks
    if len(logs) == 1:
        return ranks
    return unless_all(ranks, logs)
