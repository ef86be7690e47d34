"""A dead job's ranks said themselves that their calls differ: in torch's debug mode, or in gloo."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..._analysis.analysis import Analysis
from ..._analysis.blame import minority
from ..._model.events import Fingerprint, LogEvent, LogEventKind
from ..._model.findings import Finding, Kind, Section, Site
from .events import doubts_about_ranks, in_time, sites_of


@dataclass(frozen=True, kw_only=True)
class CallsDiffer(Finding):
    kind: Kind = Kind.COLLECTIVE_MISMATCH
    calls: Mapping[int, Fingerprint]


@dataclass(frozen=True, kw_only=True)
class SizesDiffer(Finding):
    """gloo aborts the rank with the smaller buffer, which is often the innocent one."""

    kind: Kind = Kind.COLLECTIVE_MISMATCH
    event: LogEvent


def find(analysis: Analysis) -> Iterator[CallsDiffer | SizesDiffer]:
    if events := in_time(analysis.run, LogEventKind.CALLS_DIFFER):
        calls = _calls(events)
        stacks = {event.rank: event.stack for event in events}
        sites = []
        for rank, call in sorted(calls.items()):
            act = LogEvent(LogEventKind.CALLS_DIFFER, fingerprints={rank: call})
            sites.append(Site(rank, act, stacks.get(rank, ())))
        yield CallsDiffer(
            culprits=minority(_comparable(calls)),
            sections=(Section(tuple(sites)),),
            doubts=doubts_about_ranks(events),
            calls=calls,
        )
    elif events := in_time(analysis.run, LogEventKind.SIZES_DIFFER):
        yield SizesDiffer(sections=(Section(sites_of(events)),), event=events[0])


def _calls(events: list[LogEvent]) -> dict[int, Fingerprint]:
    """Return each rank's call: by its own word, or by a peer's, or as their messages imply.

    A message has the speaker's call, and that of the lowest rank which differs from it. So the
    ranks below that one agree with the speaker.
    """
    own: dict[int, Fingerprint] = {}
    told: dict[int, Fingerprint] = {}
    agreeing_below: dict[Fingerprint, int] = {}
    for event in events:
        if not event.fingerprints:
            continue
        (speaker, own_call), *others = event.fingerprints.items()
        own.setdefault(speaker, own_call)
        for rank, call in others:
            told.setdefault(rank, call)
        if len(others) == 1:
            agreeing_below[own_call] = max(others[0][0], agreeing_below.get(own_call, 0))

    implied = {}
    for call, count in agreeing_below.items():
        for rank in range(count):
            implied[rank] = call
    return implied | told | own


def _comparable(calls: Mapping[int, Fingerprint]) -> dict[int, object]:
    """Return the part of each call to vote on. A peer's call may be told without its shape."""
    if len({(call.number, call.op) for call in calls.values()}) > 1:
        return {rank: (call.number, call.op) for rank, call in calls.items()}
    return dict(calls)
