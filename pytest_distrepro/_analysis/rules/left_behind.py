"""Some ranks are still in a collective, while others have gone on to later ones."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.findings import Finding, Kind, Section
from ..blame import minority
from ..case import Case
from ..sites import positions
from ..standstill import Unfinished
from .transport_stall import gaps


@dataclass(frozen=True, kw_only=True)
class LeftBehind(Finding):
    kind: Kind = Kind.MISSING_RANK
    inside: tuple[int, ...]
    gone_on: tuple[int, ...]
    number: int


def find(case: Case) -> Iterator[LeftBehind]:
    ledger = case.ledger
    match case.standstill:
        case Unfinished(_, inside, str(group), int(number)) as stuck:
            members = ledger.members(group)
        case _:
            return
    # Only a log or a dump lacks the record of a collective that a rank has issued.
    gone_on = tuple(sorted(set(members).difference(ledger.slot(group, number))))
    if gone_on and stuck.is_known_collective(ledger):
        doubts, remarks = gaps(case, stuck)
        behind = set(inside)
        yield LeftBehind(
            culprits=minority({rank: rank in behind for rank in members}),
            sections=(Section(positions(ledger, case.waits, case.waits, group), group, number),),
            doubts=doubts,
            remarks=remarks,
            inside=inside,
            gone_on=gone_on,
            number=number,
        )
