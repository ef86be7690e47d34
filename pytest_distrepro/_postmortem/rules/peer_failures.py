"""The rules for ranks that gave up on others, where their own error says the most about why."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..._analysis.analysis import Analysis
from ..._analysis.sites import positions
from ..._model.events import LogEvent, LogEventKind
from ..._model.findings import Caveat, Finding, Kind, Remark, Section
from .events import aftermath, doubts_about_ranks, in_time, ranks_of, silent_ranks, sites_of


@dataclass(frozen=True, kw_only=True)
class BrokenLink(Finding):
    """Before anything timed out, the transport itself said that it could not reach a peer."""

    events: Sequence[LogEvent]


@dataclass(frozen=True, kw_only=True)
class NamedAbsent(Finding):
    """A monitored barrier or NCCL's set-up timed out, and its error says for whom it waited."""

    kind: Kind = Kind.MISSING_RANK
    events: Sequence[LogEvent]
    absent: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class FailedStart(Finding):
    """The ranks or their launchers never all met at the store."""

    event: LogEvent  # The one that says the most.


@dataclass(frozen=True, kw_only=True)
class LostPeer(Finding):
    """Ranks lost their connection to a peer before anything timed out, and its end is not shown."""

    kind: Kind = Kind.RANK_CRASH
    events: Sequence[LogEvent]


def find_broken_link(analysis: Analysis) -> Iterator[BrokenLink]:
    events = in_time(analysis.run, LogEventKind.NETWORK_ERROR)
    if not events:
        return
    is_starting = any(event.call == "init_process_group" for event in events)
    yield BrokenLink(
        kind=Kind.INIT_TIMEOUT if is_starting else Kind.TRANSPORT_STALL,
        sections=(Section(sites_of(events)), aftermath(analysis, ranks_of(events))),
        doubts=(Remark(Caveat.PEER_MAY_HAVE_DIED),),
        events=events,
    )


def find_named_absent(analysis: Analysis) -> Iterator[NamedAbsent]:
    run = analysis.run
    events = in_time(run, LogEventKind.BARRIER_MISSED) or in_time(run, LogEventKind.NO_NCCL_ID)
    if not events:
        return
    named: set[int] = set()
    for event in events:
        named.update(event.named)
    if analysis.waits and named <= analysis.waits.keys():
        return  # They wait elsewhere themselves, which is for the rules that follow the waits.

    doubts = doubts_about_ranks(events)
    if not named:
        doubts = (Remark(Caveat.RANK_UNKNOWN),)
    elif all("lost" in event.values for event in events):
        doubts = (Remark(Caveat.CAUSE_NOT_IN_LOG),)

    absent = tuple(sorted(named))
    # Neither of a transfer's two sides is the odd one out.
    is_transfer = all("receiver" in event.values for event in events)
    others = [event for event in in_time(run, LogEventKind.LOST_PEER) if event.rank not in named]
    yield NamedAbsent(
        culprits=() if is_transfer else absent,
        sections=(Section(sites_of([*events, *others])),),
        doubts=doubts,
        events=events,
        absent=absent,
    )


def find_failed_start(analysis: Analysis) -> Iterator[FailedStart]:
    run = analysis.run
    if analysis.waits or in_time(run, LogEventKind.TIMED_OUT):
        return  # The job had got as far as communicating.
    events = (
        in_time(run, LogEventKind.STORE_UNREACHABLE)
        or in_time(run, LogEventKind.TOO_FEW_JOINED)
        or in_time(run, LogEventKind.STORE_TIMEOUT)
    )
    if not events:
        return

    event = max(events, key=lambda event: len(event.values))
    if event.call in ("", "init_process_group"):
        kind = Kind.INIT_TIMEOUT
    elif event.call == "new_group":
        kind = Kind.GROUP_CREATION
    else:
        kind = Kind.STALL
    doubts: tuple[Remark, ...] = ()
    if event.kind is LogEventKind.STORE_TIMEOUT:
        # A wait for one key does not say who should have set it, or why they did not.
        doubts = (Remark(Caveat.CAUSE_NOT_IN_LOG),)
    yield FailedStart(kind=kind, sections=(Section(sites_of(events)),), doubts=doubts, event=event)


def find_lost_peer(analysis: Analysis) -> Iterator[LostPeer]:
    events = in_time(analysis.run, LogEventKind.LOST_PEER)
    if not events:
        return
    waits = analysis.waits
    not_waiting = [event for event in events if event.rank not in waits]
    sites = (*positions(analysis.ledger, waits, waits), *sites_of(not_waiting))
    silent = silent_ranks(analysis.run)
    culprits: tuple[int, ...] = ()
    if len(silent) < len(ranks_of(events)):
        culprits = silent  # Silence is blamed only if more ranks have told of the loss.
    yield LostPeer(
        culprits=culprits,
        sections=(Section(sites),),
        doubts=(Remark(Caveat.CAUSE_NOT_IN_LOG),),
        events=events,
    )
