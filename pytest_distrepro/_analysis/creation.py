"""Rule: ranks that create a group under one name must mean the same group.

torch names a group by how many the rank has created before, so one skipped `new_group` call makes
all later names mean something else on that rank.
"""

from __future__ import annotations

from collections.abc import Iterator

from .._model.findings import Finding, Kind, Section, Site
from .._model.records import Meeting
from .._model.text import ranks_do, ranks_text
from .blame import minority, odd_ones_out
from .ledger import Ledger
from .mismatch import Conflict

ADVICE = (
    "Every rank must call new_group for every group, in the same order, also for groups that it is"
    " not in. With use_local_synchronization, members must have made equally many groups before."
)


def meeting_site(rank: int, meeting: Meeting) -> Site:
    group = f" {meeting.name[:8]!r} of {ranks_text(meeting.ranks)}"
    return Site(rank, meeting.call + group * (meeting.call == "new_group"), meeting.stack)


def creation_conflicts(ledger: Ledger) -> Iterator[Conflict]:
    if Kind.GROUP_CREATION in ledger.run.unchecked:
        return
    for calls in ledger.creations.values():
        # Only members of groups that connect write under the name, so only they can collide.
        meant = {m.ranks for rank, m in calls.items() if rank in m.ranks and len(m.ranks) > 1}
        if len(meant) < 2:
            continue
        culprits = minority({rank: meeting.ranks for rank, meeting in calls.items()})
        who = ranks_do(culprits, "creates") if culprits else f"{ranks_text(calls)} create"
        sites = tuple(meeting_site(rank, meeting) for rank, meeting in calls.items())
        finding = Finding(
            Kind.GROUP_CREATION,
            f"{who} {'another group than the rest' if culprits else 'different groups'}"
            " under the same name",
            culprits,
            (Section("", sites),),
            advice=odd_ones_out(culprits) + ADVICE,
        )
        yield Conflict(finding, frozenset(calls), frozenset(range(len(ledger.run.ranks))))
        return
