"""Finds where two ranks' sequences first parted, which may be long before anything conflicts.

A rank that makes one extra call pairs each later call with its peers' next one. While the sizes
agree nothing shows but the call sites, each of which then turns up late on that rank:

    #1    #2    #3       #4    #5
    loss  grad  metric   loss  grad     <- rank 0
    loss  grad  loss     grad           <- the others

So start at the symptom (#5) and ask where the other side made that call instead (#4), and again
from there (#3), until a call has no earlier twin. Sites that differ on purpose, such as barriers
on two lines, have no such twin and are passed over.
"""

from __future__ import annotations

from collections.abc import Sequence

from .._model.findings import Section, Topic
from .._model.records import Collective
from .ledger import Ledger
from .sites import call_sites

_MOST_COMPARED = 4  # Some ranks have lines of their own, as rank 0 often does.


def parting(
    ledger: Ledger, group: str, number: int, odd: int, usual: Sequence[int]
) -> list[Section]:
    """Return a section on where rank `odd` parted from the others, if before call `number`."""
    starts = (_start(ledger, group, number, odd, rank) for rank in usual[:_MOST_COMPARED])
    start = min(starts, default=number)
    if start == number:
        return []
    sites = call_sites(ledger, ledger.slot(group, start).items())
    return [Section(sites, group, start, Topic.PARTING)]


def _start(ledger: Ledger, group: str, number: int, odd: int, usual: int) -> int:
    """Return the number of the first call at which two ranks are out of step."""
    start = number
    odd_call = _record_at(ledger, group, odd, number)
    usual_call = _record_at(ledger, group, usual, number)
    for position in range(number - 1, 0, -1):
        odd_earlier = _record_at(ledger, group, odd, position)
        usual_earlier = _record_at(ledger, group, usual, position)
        if odd_earlier is None or usual_earlier is None:
            break
        if ledger.run.is_partial and bool(odd_earlier.stack) != bool(usual_earlier.stack):
            break  # A large job's older calls are read without their stacks.
        if _same_site(odd_earlier, usual_earlier):
            continue

        has_twin = _same_site(odd_call, usual_earlier) or _same_site(usual_call, odd_earlier)
        is_one_call = _same_call(odd_call, odd_earlier) or _same_call(usual_call, usual_earlier)
        if has_twin or (is_one_call and position == start - 1):
            start, odd_call, usual_call = position, odd_earlier, usual_earlier
    return start


def _record_at(ledger: Ledger, group: str, rank: int, number: int) -> Collective | None:
    lane = ledger.lanes[group].get(rank)
    if lane is None or not lane.first <= number <= lane.last:
        return None
    return ledger.record(rank, lane.indices[number - lane.first])


def _same_site(one: Collective | None, other: Collective | None) -> bool:
    return bool(one and other and one.stack == other.stack and one.unit == other.unit)


def _same_call(one: Collective | None, other: Collective) -> bool:
    """Return whether one line made two different collectives, as `all_gather_object` does."""
    return bool(other.stack) and _same_site(one, other) and one != other
