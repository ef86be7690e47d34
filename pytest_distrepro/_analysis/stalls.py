"""Rule: where nothing can be proven, say which kind of standstill it is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from .._model.findings import Finding, Kind, Section
from .._model.run import Status
from .._model.text import group_text, ranks_do, ranks_text
from .blame import minority
from .ledger import Ledger
from .positions import positions
from .waits import Wait

_LOOK_OR_WAIT = "See what it is doing on that line. If it is only slow, raise the timeout."


def late_ranks(ledger: Ledger, waits: Mapping[int, Wait], wait: Wait, late: set[int]) -> Finding:
    """Others wait for ranks that are alive, and not communicating."""
    everyone = range(len(ledger.run.ranks))
    group = wait.record.group if wait.record else None
    title = group_text(ledger.run.groups[group]) if group else ""
    if wait.index is not None and not wait.is_transfer:
        title += f", collective #{ledger.number(wait.rank, wait.index)}"
    section = Section(title, positions(ledger, waits, everyone, group))
    waiting = ranks_do(waits, "waits")
    if wait.meeting and wait.meeting.call == "init_process_group":
        return Finding(
            Kind.INIT_TIMEOUT,
            f"{ranks_do(late, 'is', 'are')} late at start-up: {waiting} in init_process_group",
            tuple(sorted(late)),
            (section,),
            advice="Call init_process_group before slow work such as loading data, or give it a"
            " timeout longer than the slowest rank needs.",
        )
    culprits = minority({rank: rank in late for rank in {*waits, *late}}) or tuple(sorted(late))
    return Finding(
        Kind.STALL,
        f"{ranks_do(late, 'is', 'are')} stuck outside communication while {waiting}",
        culprits,
        (section,),
        advice=_LOOK_OR_WAIT,
    )


def nobody_waits(ledger: Ledger) -> Finding:
    logs = ledger.run.ranks
    running = [log.rank for log in logs if not log.over] or [log.rank for log in logs]
    starting = [log.rank for log in logs if log.status is Status.STARTING]
    stuck = starting or running
    return Finding(
        Kind.INIT_TIMEOUT if starting else Kind.STALL,
        f"{ranks_do(stuck, 'is', 'are')} stuck"
        f" {'at start-up' if starting else 'outside communication'}",
        tuple(stuck) if len(stuck) < len(logs) else (),
        (Section("", positions(ledger, {}, range(len(logs)))),),
        advice=_LOOK_OR_WAIT,
    )


def unfinished(ledger: Ledger, waits: Mapping[int, Wait]) -> Finding:
    """Everyone has joined, so the fault lies below the user's code."""
    joined = [wait for wait in waits.values() if not wait.absent]

    def identity(wait: Wait) -> tuple[str, int]:
        if wait.record is None or wait.index is None:
            return "", 0
        return wait.record.group, 0 if wait.is_transfer else ledger.number(wait.rank, wait.index)

    # Within a group the earliest is the cause; between groups, the one that holds the most ranks.
    sharing = Counter(identity(wait)[0] for wait in joined)
    wait = min(joined, key=lambda wait: (-sharing[identity(wait)[0]], identity(wait)))
    inside = [other.rank for other in joined if identity(other) == identity(wait)]
    everyone = positions(ledger, waits, waits, identity(wait)[0] or None)
    if wait.record is None:
        assert wait.meeting is not None
        return Finding(
            Kind.INIT_TIMEOUT,
            f"every rank called {wait.meeting.call}, and {ranks_text(inside)} never got through",
            sections=(Section("", everyone),),
            advice="Check that each passes its own rank, and that they reach each other:"
            " the network interface and firewall.",
        )
    group, number = ledger.run.groups[wait.record.group], identity(wait)[1]
    section = Section(group_text(group) + (f", collective #{number}" if number else ""), everyone)
    unplaced = not group.has_device and not wait.record.names_device
    if (wait.record.op, number, ledger.run.backend) == ("barrier", 1, "nccl") and unplaced:
        return Finding(
            Kind.BARRIER_DEADLOCK,
            "the group's first op is a barrier, which is stuck setting up NCCL's communicator",
            sections=(section,),
            advice="Pass device_id to init_process_group, so that no rank has to guess its GPU.",
        )
    members = 2 if wait.is_transfer else len(group.ranks)
    who = "none" if len(inside) >= members else f"{ranks_text(inside)} never"
    return Finding(
        Kind.TRANSPORT_STALL,
        f"all {members} ranks joined the {wait.record.op}, and {who} finished it",
        sections=(section,),
        advice="The calls agree, so suspect the network, its NCCL plugin or a device. Try"
        " NCCL_NET=Socket, another NCCL version or other nodes, several times each.",
    )
