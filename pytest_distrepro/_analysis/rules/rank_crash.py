"""A rank that died is a cause, and whoever waits for it is not."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.findings import Finding, Kind, Section, Site, State
from ..._model.run import RankLog, Status
from ..analysis import Analysis
from ..sites import survivors


@dataclass(frozen=True, kw_only=True)
class Crash(Finding):
    kind: Kind = Kind.RANK_CRASH
    exit_code: int  # Negative for a signal.
    asked_for: bool  # The rank was seen to end itself.


def find(analysis: Analysis) -> Iterator[Crash]:
    """Yield a finding for each exit code with which ranks died."""
    alike: dict[int, list[RankLog]] = defaultdict(list)
    for log in analysis.run.ranks:
        if log.status is Status.DEAD and not analysis.run.excuses(log):
            alike[log.exit_code or 0].append(log)
    for code, logs in alike.items():
        ranks = tuple(log.rank for log in logs)
        yield Crash(
            culprits=ranks,
            sections=(
                Section(tuple(map(_site, logs))),
                *survivors(analysis.ledger, analysis.waits, ranks),
            ),
            exit_code=code,
            asked_for=any(log.exit_stack for log in logs),
        )


def _site(log: RankLog) -> Site:
    if log.exit_stack or not log.records:
        return Site(log.rank, State.DIED, log.exit_stack)
    return Site(log.rank, State.DIED_AFTER_CALL, log.records[-1].stack)
