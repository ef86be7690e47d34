"""Explains why the ranks of a live run stand still.

The wait graph ends in one of three shapes, which `standstill` describes. Each shape has one
explanation, unless the records show a more specific cause.
"""

from collections.abc import Iterator

from ..._model.findings import Finding
from ..analysis import Analysis
from ..standstill import Absence, Cycle, Unfinished
from ..waits import Wait
from . import (
    broken_transfer,
    crossed_devices,
    held_resource,
    late_rank,
    missed_meeting,
    missed_transfer,
    missing_rank,
    silent_ranks,
    stuck_outside,
    transport_stall,
    unconnected,
    wait_cycle,
)

# Each of these is right by itself, and says more than the shape does. If several fit, the first
# is reported. Ranks that cannot be heard lead, because any wait for them may have ended unseen.
_SPECIFIC_CAUSES = (
    silent_ranks.find,
    held_resource.find,
    broken_transfer.find,
    crossed_devices.find,
    unconnected.find,
)


def find(analysis: Analysis) -> Iterator[Finding]:
    """Yield the explanations that fit, the best first."""
    for rule in _SPECIFIC_CAUSES:
        yield from rule(analysis)

    match analysis.standstill:
        case Cycle() as cycle:
            yield wait_cycle.explain(analysis, cycle)
        case Absence(late=late) as absence if late:
            hidden_cycle = wait_cycle.suspect_behind_late_ranks(analysis, absence)
            yield hidden_cycle or late_rank.explain(analysis, absence)
        case Absence(Wait(meeting=meeting, absent=absent)) if meeting:
            yield missed_meeting.explain(analysis, meeting, absent)
        case Absence(wait) if wait.is_transfer:
            yield missed_transfer.explain(analysis, wait)
        case Absence(wait) if wait.record:
            yield missing_rank.explain(analysis, wait)
        case Unfinished() as stuck:
            yield from transport_stall.explain(analysis, stuck)
        case None:
            yield from stuck_outside.find(analysis)
