"""Rule: follow the waits to whoever is not waiting, or round a cycle. That is the cause."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping

from .._model.findings import Finding, Kind, Section, Site
from .._model.records import Collective
from .._model.run import Ending, Status
from .._model.text import group_text, ranks_do, ranks_text, sentence, shortened
from . import creation, stalls
from .blame import minority, odd_ones_out
from .ledger import Ledger, route_of
from .mismatch import SAME_STEPS
from .parting import parting, record_site
from .positions import positions
from .transfers import conflicting_pair
from .waits import Wait, dropped_half

Waits = Mapping[int, Wait]


def explain_hang(ledger: Ledger, waits: Waits) -> Finding | None:
    """Why these ranks wait. None if no rank does."""
    blocked = {rank: wait for rank, wait in waits.items() if wait.absent}
    for wait in blocked.values():
        if wait.is_transfer and (finding := _broken_transfer(ledger, waits, wait)):
            return finding
    if not blocked:
        return stalls.unfinished(ledger, waits) if waits else None
    logs = ledger.run.ranks

    def beyond_reach(rank: int) -> bool:
        log = logs[rank]
        return rank not in blocked or (log.over and not (log.failure and log.failure.gave_up))

    # The graph's last edges, the one that holds up the most ranks first.
    sharing = Counter(wait.absent for wait in blocked.values())
    last = [wait for wait in blocked.values() if any(map(beyond_reach, wait.absent))]
    if not last:
        return _cycle(ledger, blocked)
    wait = max(last, key=lambda wait: (all(map(beyond_reach, wait.absent)), sharing[wait.absent]))
    causes = set(filter(beyond_reach, wait.absent))
    if all(rank in waits and rank not in blocked for rank in causes):
        return stalls.unfinished(ledger, waits)
    late = {rank for rank in causes if not logs[rank].over}
    if late and ledger.run.ending is not Ending.POSTMORTEM:
        return stalls.late_ranks(ledger, waits, wait, late)
    if wait.meeting:
        return _missed_meeting(ledger, waits, wait)
    return (_missed_transfer if wait.is_transfer else _missed_collective)(ledger, waits, wait)


def _bystanders(ledger: Ledger, waits: Waits, shown: set[int]) -> list[Section]:
    others = waits.keys() - shown
    return [Section("held up in turn", positions(ledger, waits, others))] if others else []


def _missed_collective(ledger: Ledger, waits: Waits, wait: Wait) -> Finding:
    assert wait.record is not None
    assert wait.index is not None
    group, number = wait.record.group, ledger.number(wait.rank, wait.index)
    members = ledger.members(group)
    present = set(members) - wait.absent
    # A rank that is held up elsewhere has not chosen to stay away.
    free = present | {r for r in wait.absent if r not in waits or ledger.run.ranks[r].over}
    unheard = [rank for rank in wait.absent if ledger.run.ranks[rank].status is Status.UNHEARD]
    culprits = tuple(sorted(unheard)) or minority({rank: rank in present for rank in free})
    slot = ledger.slot(group, number)
    here = {r: Wait(r, wait.absent, index, ledger.record(r, index)) for r, index in slot.items()}
    where = f"{group_text(ledger.run.groups[group])}, collective #{number}"
    earlier = parting(ledger, group, number, wait.rank, min(free - present or wait.absent))
    notes: tuple[str, ...] = ()
    advice = "Make the call on every rank, or on none."
    if wait.record.handling:
        culprits = tuple(sorted(present))
        notes = (sentence(f"{ranks_do(present, 'was', 'were')} handling {wait.record.handling}"),)
    elif wait.record.issuer == "ddp" or wait.record.unit is not None:
        alone = wait.record.issuer == "ddp" and wait.record.phase == "forward"
        advice = SAME_STEPS + " To run DDP on one rank alone, call `model.module`." * alone
    waiting = not all(ledger.run.ranks[rank].over for rank in present)
    acts = ranks_do(present, "waits") + " in" if waiting else f"{ranks_text(present)} issued"
    return Finding(
        Kind.MISSING_RANK,
        f"{acts} a collective that {ranks_do(wait.absent, 'never joins')}",
        culprits,
        (
            Section(where, positions(ledger, {**waits, **here}, members, group)),
            *earlier,
            *_bystanders(ledger, waits, set(members)),
        ),
        notes=notes,
        advice=odd_ones_out(culprits) + advice,
        proven=not unheard,
    )


def _missed_meeting(ledger: Ledger, waits: Waits, wait: Wait) -> Finding:
    assert wait.meeting is not None
    call, members = wait.meeting.call, wait.meeting.ranks
    present = set(members) - wait.absent
    culprits = minority({rank: rank in present for rank in members})
    advice = creation.ADVICE if call == "new_group" else f"Call {call} on every rank."
    return Finding(
        Kind.MISSING_RANK if call == "assert_same_on_all_ranks" else Kind.GROUP_CREATION,
        f"{ranks_do(present, 'waits')} in {call}, which {ranks_do(wait.absent, 'never calls')}",
        culprits,
        (Section("", positions(ledger, waits, {*members, *waits})),),
        advice=odd_ones_out(culprits) + advice,
    )


def _missed_transfer(ledger: Ledger, waits: Waits, wait: Wait) -> Finding:
    assert wait.record is not None
    log, record = ledger.run.ranks[wait.rank], wait.record
    what, undone = ("send", "receives") if record.op == "send" else ("receive", "sends")
    left_behind = log.over and not log.failure
    acts = "left" if left_behind else "waits in"
    # If this line pairs up elsewhere then it is sound, and the peer's silence is the oddity.
    sound = any(
        other.op == record.op and other.stack == record.stack and ledger.counterpart(peer.rank, i)
        for peer in ledger.run.ranks
        for i, other in enumerate(peer.records)
        if (peer.rank, other.peer) != (wait.rank, record.peer)
    )
    shown = {wait.rank, *wait.absent}
    group = ledger.run.groups[record.group]
    return Finding(
        Kind.P2P_MISMATCH if left_behind else Kind.P2P_DEADLOCK,
        f"rank {wait.rank} {acts} a {what} that {ranks_do(wait.absent, f'never {undone}')}",
        tuple(sorted(wait.absent)) if sound and record.peer is not None else (),
        (
            Section(group_text(group), positions(ledger, waits, shown, group.name)),
            *_bystanders(ledger, waits, shown),
        ),
        advice="Give every send one receive, with the same group, peer and tag.",
    )


def _broken_transfer(ledger: Ledger, waits: Waits, wait: Wait) -> Finding | None:
    """A transfer whose other half was cancelled, cut off, or posted under another tag."""
    assert wait.record is not None
    assert wait.index is not None
    record, own = wait.record, (wait.rank, wait.index)

    def finding(kind: Kind, headline: str, cause: Site, advice: str) -> Finding:
        section = Section(
            group_text(ledger.run.groups[record.group]), (cause, record_site(ledger, *own))
        )
        others = _bystanders(ledger, waits, {wait.rank, cause.rank})
        return Finding(kind, headline, (cause.rank,), (section, *others), advice=advice)

    for rank, index in filter(None, [own, ledger.counterpart(*own)]):
        peer = ledger.record(rank, index).peer
        if peer is not None and record.group in (destroyed := ledger.run.ranks[peer].destroyed):
            return finding(
                Kind.P2P_HANG_AFTER_ABORT,
                f"rank {peer} destroyed its group while rank {rank} had a transfer with it pending",
                Site(peer, "destroyed the group", destroyed[record.group]),
                "Match and wait for every transfer, then call barrier(), then destroy the group.",
            )
    if half := dropped_half(ledger, *own):
        return finding(
            Kind.P2P_DEADLOCK,
            f"rank {wait.rank} waits in a transfer whose handle rank {half[0]} threw away",
            record_site(ledger, *half),
            "Keep what isend or irecv returns, and wait() on it: freeing it cancels the transfer.",
        )
    route = route_of(wait.rank, record)
    for other in ledger.unmatched():
        theirs = ledger.record(*other)
        if {record.op, theirs.op} == {"send", "recv"}:
            their_route = route_of(other[0], theirs)
            if their_route[1:3] == route[1:3] and all(r in waits for r in (wait.rank, other[0])):
                aspect = "tag" if their_route.group == route.group else "group"
                send, receive = (own, other) if record.op == "send" else (other, own)
                return conflicting_pair(ledger, send, receive, aspect)
    return None


def _cycle(ledger: Ledger, blocked: Waits) -> Finding:
    path: dict[int, None] = {}
    rank = min(blocked)
    while rank not in path:
        path[rank] = None
        rank = min(blocked[rank].absent)
    cycle = tuple(path)[list(path).index(rank) :]
    inside = [blocked[rank] for rank in cycle]
    calls = {wait.meeting.call for wait in inside if wait.meeting}
    if calls == {"assert_same_on_all_ranks"}:
        wait = next(wait for wait in inside if not wait.meeting)
        return (_missed_transfer if wait.is_transfer else _missed_collective)(ledger, blocked, wait)
    if calls:
        kind, how, advice = Kind.GROUP_CREATION, "while creating groups", creation.ADVICE
    elif any(wait.is_transfer for wait in inside):
        kind, how = Kind.P2P_DEADLOCK, "through transfers"
        advice = "Give every send one receive, and check each one's peer."
        if all(wait.is_transfer and wait.record and not wait.record.batched for wait in inside):
            advice = "Have one side receive while the other sends, or use batch_isend_irecv."
    else:
        kind, how = Kind.GROUP_CYCLE, "in different groups"
        advice = "Use the groups in the same order on every rank, and equally often."

    culprits = _out_of_step(ledger, inside)
    arrows = shortened([str(rank) for rank in (*cycle, cycle[0])], " -> ")
    return Finding(
        kind,
        f"{ranks_do(blocked, 'waits for itself', 'wait for each other')} {how}",
        culprits,
        (Section(f"each waits for the next: {arrows}", positions(ledger, blocked, blocked)),),
        advice=odd_ones_out(culprits) + advice,
        cycle=cycle,
    )


def _out_of_step(ledger: Ledger, cycle: list[Wait]) -> tuple[int, ...]:
    """The ranks that are outvoted wherever the cycle has a majority, present or absent."""
    verdicts = set()
    for wait in cycle:
        if wait.meeting:
            members = wait.meeting.ranks
        elif wait.record and not wait.is_transfer:
            members = ledger.members(wait.record.group)
        else:
            continue
        verdicts.add(minority({rank: rank in wait.absent for rank in members}))
    if verdicts := verdicts - {()}:
        return tuple(sorted(set.intersection(*map(set, verdicts))))
    # Among pairs there is no majority, but one rank may wait in another kind of call than the rest.
    return minority(
        {wait.rank: wait.record and _kind_of_call(ledger, wait.record) for wait in cycle}
    )


def _kind_of_call(ledger: Ledger, record: Collective) -> Hashable:
    return record.op, ledger.run.groups[record.group].label
