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
    """A section on where rank `odd` parted from the others, if that was before call `number`."""
    starts = (_start(ledger, group, number, odd, rank) for rank in usual[:_MOST_COMPARED])
    start = min(starts, default=number)
    if start == number:
        return []
    sites = call_sites(ledger, ledger.slot(group, start).items())
    return [Section(sites, group, start, Topic.PARTING)]


def _start(ledger: Ledger, group: str, number: int, odd: int, usual: int) -> int:
    def pair_at(position: int) -> tuple[Collective | None, Collective | None]:
        return record_at(odd, position), record_at(usual, position)

    def record_at(rank: int, position: int) -> Collective | None:
        lane = ledger.lanes[group].get(rank)
        if lane is None or not lane.first <= position <= lane.last:
            return None
        return ledger.record(rank, lane.indices[position - lane.first])

    start, (left, right) = number, pair_at(number)
    for position in range(number - 1, 0, -1):
        earlier_left, earlier_right = pair_at(position)
        if earlier_left is None or earlier_right is None:
            break
        if ledger.run.is_partial and bool(earlier_left.stack) != bool(earlier_right.stack):
            break  # A large job's older calls are read without their stacks.
        if _same_site(earlier_left, earlier_right):
            continue
        late = _same_site(left, earlier_right) or _same_site(right, earlier_left)
        continued = position == start - 1 and (
            _same_call(left, earlier_left) or _same_call(right, earlier_right)
        )
        if late or continued:
            start, left, right = position, earlier_left, earlier_right
    return start


def _same_site(one: Collective | None, other: Collective | None) -> bool:
    return bool(one and other and one.stack == other.stack and one.unit == other.unit)


def _same_call(one: Collective | None, other: Collective) -> bool:
    """Two different collectives from one line, as when `all_gather_object` sends sizes first."""
    return bool(other.stack) and _same_site(one, other) and one != other
