"""A dead job's ranks or launchers never all met at the store."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.events import Event, Sign
from ..._model.findings import Caveat, Finding, Kind, Remark, Section
from ..case import Case
from ..events import in_time, sites_of

_KINDS = {"": Kind.INIT_TIMEOUT, "init_process_group": Kind.INIT_TIMEOUT}


@dataclass(frozen=True, kw_only=True)
class FailedStart(Finding):
    event: Event  # The one that says most.


def find(case: Case) -> Iterator[FailedStart]:
    run = case.run
    if case.waits or in_time(run, Sign.TIMED_OUT):
        return
    for sign in (Sign.STORE_UNREACHABLE, Sign.TOO_FEW_JOINED, Sign.STORE_TIMEOUT):
        if events := in_time(run, sign):
            event = max(events, key=lambda event: len(event.values))
            kind = Kind.GROUP_CREATION if event.call == "new_group" else Kind.STALL
            yield FailedStart(
                kind=_KINDS.get(event.call, kind),
                sections=(Section(sites_of(events)),),
                doubts=(Remark(Caveat.CAUSE_NOT_IN_LOG),) if sign is Sign.STORE_TIMEOUT else (),
                event=event,
            )
