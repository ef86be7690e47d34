"""Some of a stuck group's members left no trace in it, and no dump says which ranks they are."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.findings import Caveat, Finding, Kind, Remark, Section
from ..case import Case
from ..sites import positions
from ..standstill import Unfinished


@dataclass(frozen=True, kw_only=True)
class UnlistedMembers(Finding):
    kind: Kind = Kind.MISSING_RANK
    listed: tuple[int, ...]


def find(case: Case) -> Iterator[UnlistedMembers]:
    run = case.run
    match case.standstill:
        case Unfinished(group=str(group), number=int(number)) if run.unlisted(group):
            listed = case.ledger.members(group)
        case _:
            return
    others = set(range(len(run.ranks))).difference(listed)
    if run.evidence.source != "dump" or not others:
        return
    idle = tuple(rank for rank in sorted(others) if not run.ranks[rank].waits_in)
    they_fit = len(listed) + len(idle) == run.size_of(group)
    yield UnlistedMembers(
        culprits=idle if they_fit else (),
        sections=(Section(positions(case.ledger, case.waits, case.waits, group), group, number),),
        doubts=(Remark(Caveat.DUMPS_LACK_MEMBERS, idle),),
        listed=listed,
    )
