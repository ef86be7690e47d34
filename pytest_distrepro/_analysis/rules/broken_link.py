"""Before anything timed out, the transport itself said that it could not reach a peer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..._model.events import Event, Sign
from ..._model.findings import Caveat, Finding, Kind, Remark, Section
from ..case import Case
from ..events import aftermath, in_time, ranks_of, sites_of


@dataclass(frozen=True, kw_only=True)
class BrokenLink(Finding):
    events: Sequence[Event]


def find(case: Case) -> Iterator[BrokenLink]:
    if events := in_time(case.run, Sign.NETWORK_ERROR):
        starting = any(event.call == "init_process_group" for event in events)
        yield BrokenLink(
            kind=Kind.INIT_TIMEOUT if starting else Kind.TRANSPORT_STALL,
            sections=(Section(sites_of(events)), aftermath(case, ranks_of(events))),
            doubts=(Remark(Caveat.PEER_MAY_HAVE_DIED),),
            events=events,
        )
