"""Ranks lost their connection to a peer before anything timed out, and its end is not shown."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..._model.events import Event, Sign
from ..._model.findings import Caveat, Finding, Kind, Remark, Section
from ..case import Case
from ..events import in_time, ranks_of, silent_ranks, sites_of
from ..sites import positions


@dataclass(frozen=True, kw_only=True)
class LostPeer(Finding):
    kind: Kind = Kind.RANK_CRASH
    events: Sequence[Event]


def find(case: Case) -> Iterator[LostPeer]:
    if events := in_time(case.run, Sign.LOST_PEER):
        ranks, silent = ranks_of(events), silent_ranks(case.run)
        others = (event for event in events if event.rank not in case.waits)
        sites = (*positions(case.ledger, case.waits, case.waits), *sites_of(others))
        yield LostPeer(
            culprits=silent if len(silent) < len(ranks) else (),
            sections=(Section(sites),),
            doubts=(Remark(Caveat.CAUSE_NOT_IN_LOG),),
            events=events,
        )
