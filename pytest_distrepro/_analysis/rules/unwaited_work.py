"""An asynchronous call's tensors are not safe to use until its handle has been waited for."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from ..._model.findings import Finding, Kind, Section
from ..blame import unless_all
from ..case import Case
from ..sites import call_sites


@dataclass(frozen=True, kw_only=True)
class UnwaitedWork(Finding):
    kind: Kind = Kind.UNWAITED_WORK


def find(case: Case) -> Iterator[UnwaitedWork]:
    first_on_line: dict[Hashable, tuple[int, int]] = {}
    for log in case.run.ranks:
        for index in sorted(log.unwaited):
            first_on_line.setdefault((log.rank, log.records[index].stack), (log.rank, index))
    if calls := list(first_on_line.values()):
        yield UnwaitedWork(
            culprits=unless_all({rank for rank, _ in calls}, case.run.ranks),
            sections=(Section(call_sites(case.ledger, calls)),),
        )
