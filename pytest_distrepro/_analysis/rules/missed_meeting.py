"""Ranks wait in a call such as `new_group`, which others will never make."""

from dataclasses import dataclass

from ..._model.findings import Finding, Kind, Section
from ..._model.records import Meeting
from ..analysis import Analysis
from ..blame import minority
from ..sites import positions


@dataclass(frozen=True, kw_only=True)
class MissedMeeting(Finding):
    meeting: Meeting
    absent: frozenset[int]


def explain(analysis: Analysis, meeting: Meeting, absent: frozenset[int]) -> MissedMeeting:
    shown = {*meeting.ranks, *analysis.waits}
    return MissedMeeting(
        kind=Kind.MISSING_RANK if meeting.is_assertion else Kind.GROUP_CREATION,
        culprits=minority({rank: rank in absent for rank in meeting.ranks}),
        sections=(Section(positions(analysis.ledger, analysis.waits, shown)),),
        meeting=meeting,
        absent=absent,
    )
