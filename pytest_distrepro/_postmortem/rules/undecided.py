"""A dead job's ranks were waiting, and the evidence is too thin for the earlier rules."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._analysis.analysis import Analysis
from ..._analysis.sites import seen_waiting
from ..._model.findings import Caveat, Finding, Kind, Remark, Section, Site, State
from ..stuck import Stuck, stuck_ops, waited_calls


@dataclass(frozen=True, kw_only=True)
class OnlyTransfers(Finding):
    """Every rank timed out in a transfer, and the log does not say with whom."""

    kind: Kind = Kind.P2P_DEADLOCK


@dataclass(frozen=True, kw_only=True)
class IdleRanks(Finding):
    """Stuck groups lack members that cannot be named, and a few ranks say that they are idle."""

    kind: Kind = Kind.MISSING_RANK
    waiting: frozenset[int]


@dataclass(frozen=True, kw_only=True)
class Undecided(Finding):
    kind: Kind = Kind.STALL
    commonest: Stuck | None


def find(analysis: Analysis) -> Iterator[Finding]:
    run = analysis.run
    sites = seen_waiting(analysis.ledger)
    if not sites:
        return
    waiting = frozenset(site.rank for site in sites)
    records = waited_calls(run)
    idle = tuple(log.rank for log in run.ranks if log.forgotten and not log.waits_in)
    commonest = next(iter(stuck_ops(run)), None)
    if run.evidence.anonymous:
        yield Undecided(doubts=(Remark(Caveat.SPEAKER_UNKNOWN),), commonest=commonest)
    elif len(waiting) == len(run.ranks) > 1 and all(map(run.lacks_peer, records)):
        yield OnlyTransfers(sections=(Section(sites),), doubts=(Remark(Caveat.LOG_LACKS_PEERS),))
    elif 0 < len(idle) <= len(waiting) and any(run.unlisted(each.group) for each in records):
        idle_sites = [Site(rank, State.IDLE) for rank in idle]
        yield IdleRanks(
            culprits=idle,
            sections=(Section((*sites, *idle_sites)),),
            doubts=(Remark(Caveat.IDLE_AMONG_UNLISTED),),
            waiting=waiting,
        )
    else:
        doubt = Remark(Caveat.FEW_SEEN_WAITING, tuple(sorted(waiting)))
        yield Undecided(sections=(Section(sites),), doubts=(doubt,), commonest=commonest)
