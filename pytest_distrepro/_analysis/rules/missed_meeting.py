"""Ranks wait in a call such as `new_group`, which others will never make."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.findings import Finding, Kind, Section
from ..._model.records import Meeting
from ..blame import minority
from ..case import Case
from ..sites import positions
from ..standstill import Absence
from ..waits import Wait


@dataclass(frozen=True, kw_only=True)
class MissedMeeting(Finding):
    meeting: Meeting
    absent: frozenset[int]


def find(case: Case) -> Iterator[MissedMeeting]:
    match case.standstill:
        case Absence(Wait(meeting=Meeting() as meeting, absent=absent)):
            shown = {*meeting.ranks, *case.waits}
            yield MissedMeeting(
                kind=Kind.MISSING_RANK if meeting.is_assertion else Kind.GROUP_CREATION,
                culprits=minority({rank: rank in absent for rank in meeting.ranks}),
                sections=(Section(positions(case.ledger, case.waits, shown)),),
                meeting=meeting,
                absent=absent,
            )
