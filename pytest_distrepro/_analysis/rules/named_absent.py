"""Ranks gave up waiting, and their error says for whom: a monitored barrier's, or NCCL's set-up."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..._model.events import Event, Sign
from ..._model.findings import Caveat, Finding, Kind, Remark, Section
from ..case import Case
from ..events import doubts_about_ranks, in_time, sites_of


@dataclass(frozen=True, kw_only=True)
class NamedAbsent(Finding):
    kind: Kind = Kind.MISSING_RANK
    events: Sequence[Event]
    absent: tuple[int, ...]


def find(case: Case) -> Iterator[NamedAbsent]:
    run = case.run
    events = in_time(run, Sign.BARRIER_MISSED) or in_time(run, Sign.NO_NCCL_ID)
    named = {rank for event in events for rank in event.named}
    # One that waits elsewhere itself is for the rules that follow the waits.
    if not events or (case.waits and named <= case.waits.keys()):
        return
    doubts = doubts_about_ranks(events)
    if not named:
        doubts = (Remark(Caveat.RANK_UNKNOWN),)
    elif all("lost" in event.values for event in events):
        doubts = (Remark(Caveat.CAUSE_NOT_IN_LOG),)
    absent = tuple(sorted(named))  # Of a transfer's two sides, neither is the odd one out.
    others = [event for event in in_time(run, Sign.LOST_PEER) if event.rank not in named]
    yield NamedAbsent(
        culprits=() if all("receiver" in event.values for event in events) else absent,
        sections=(Section(sites_of([*events, *others])),),
        doubts=doubts,
        events=events,
        absent=absent,
    )
