"""Diagnoses what a dead job left behind, and says how far that evidence goes.

The rules of `diagnosis` assume that a rank's records are complete. A log or a dump may lack a
rank, a group's members or a transfer's peer, so each verdict is weighed here against those gaps.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from .._model.findings import MISMATCHES, Finding, Kind, Section
from .._model.records import TRANSFERS, UNKNOWN_OP
from .._model.run import RankLog, Run, Status
from .._model.text import group_text, ranks_do, ranks_text, sentence
from .blame import minority
from .diagnosis import Diagnosis, diagnose
from .evidence import Evidence, is_peerless, stuck_ops, waits_of
from .evidence_sites import call_text, reworded, wait_sites, with_unlisted_members
from .ledger import Ledger
from .suspects import idle_ranks, late_ranks

COLLECT_DUMPS = (
    "rerun with TORCH_FR_BUFFER_SIZE=2000 TORCH_NCCL_DUMP_ON_TIMEOUT=1"
    " TORCH_FR_DUMP_TEMP_FILE=FOLDER/rank_ and explain FOLDER"
)
COLLECT = {
    "log": f"To settle it, explain all nodes' logs together, or {COLLECT_DUMPS}.",
    "dump": "To settle it, explain every rank's dump of one moment, or raise TORCH_FR_BUFFER_SIZE.",
}


def explain(run: Run) -> list[Finding]:
    """The findings for any run that was read. A kept artifact gives those of its live run."""
    if not isinstance(run, Evidence):
        return diagnose(run)
    diagnosis = Diagnosis(_without_peerless_waits(run))
    ledger = diagnosis.ledger
    found = [] if run.anonymous else diagnosis.findings()
    if found and found[0].kind is Kind.TRANSPORT_STALL and (cycle := _queued_cycle(run)):
        found = [cycle]
    elif found:
        found[0] = _weighed(run, ledger, found[0])
    elif any(map(waits_of, run.ranks)):
        found = [_transfers_only(run, ledger) or _undecided(run, ledger)]
    if not found:
        return []
    first = _doubted(with_unlisted_members(run, found[0]), *run.doubts)
    if not first.proven:
        verdict = "" if first.kind is Kind.STALL and not first.culprits else "suspected: "
        advice = f"{first.advice} {COLLECT[run.source]}".strip()
        first = replace(first, headline=verdict + first.headline, advice=advice)
    return [replace(first, notes=(*first.notes, *run.notes)), *found[1:]]


def _without_peerless_waits(run: Evidence) -> Evidence:
    """A transfer whose peer is unknown would pass for one that every peer has joined."""

    def cleared(log: RankLog) -> RankLog:
        kept = tuple(index for index in waits_of(log) if not is_peerless(log.records[index]))
        return replace(log, threads=(replace(log.threads[0], records=kept),) if kept else ())

    return replace(run, ranks=list(map(cleared, run.ranks)))


def _doubted(finding: Finding, *reasons: str) -> Finding:
    return replace(finding, notes=(*finding.notes, *reasons), proven=finding.proven and not reasons)


def _queued_cycle(run: Evidence) -> Finding | None:
    """NCCL's host runs ahead, so a rank seems to have joined calls that its GPU never reached."""
    if run.backend == "gloo" or run.source == "log":
        return None
    waited = {log.records[index].group for log in run.ranks for index in waits_of(log)}
    if len(waited) < 2 and not any(each.record.op in TRANSFERS for each in stuck_ops(run)):
        return None
    reached = [
        replace(log, records=log.records[: max(waits_of(log)) + 1]) if waits_of(log) else log
        for log in run.ranks
    ]
    found = diagnose(_without_peerless_waits(replace(run, ranks=reached)))
    if not found or not found[0].cycle:
        return None
    return _doubted(
        found[0],
        "The missing calls were enqueued, but behind these. That blocks them unless they run on"
        " a stream of their own, which a dump does not say.",
    )


def _weighed(run: Evidence, ledger: Ledger, finding: Finding) -> Finding:
    calls = [
        (site.rank, site.record) for site in finding.sections[0].sites if site.record is not None
    ]
    places = Counter(
        (ledger.record(*call).group, ledger.number(*call))
        for call in calls
        if ledger.record(*call).op not in TRANSFERS
    )
    if finding.kind is Kind.MISSING_RANK:
        shown = {site.rank for site in finding.sections[0].sites}
        joined = {group: ledger.joined_by_all(group) for group, _ in places}
        group, number = max(
            places,
            key=lambda at: (at[1] > joined[at[0]], set(ledger.members(at[0])) == shown, places[at]),
        )
        return _missing(run, ledger, reworded(run, ledger, finding, group), group, number)
    if finding.kind is Kind.TRANSPORT_STALL and places:
        group = places.most_common(1)[0][0][0]
        number = min(number for name, number in places if name == group)
        return _unfinished(run, ledger, reworded(run, ledger, finding, group), group, number)
    finding = reworded(run, ledger, finding, None)
    if finding.kind is Kind.COLLECTIVE_MISMATCH:
        group, number = next(iter(places))
        unseen = set(ledger.members(group)) - {rank for rank, _ in calls}
        notes = [f"No record of #{number} was found for {ranks_text(unseen)}."] if unseen else []
        return replace(finding, notes=(*finding.notes, *notes))
    if finding.kind is Kind.RANK_ERROR:
        return finding
    if finding.kind is Kind.RANK_CRASH:
        return _reported_crash(run, finding)
    doubts = []
    involved = {site.rank for site in finding.sites}
    if unheard := [rank for rank in involved if run.ranks[rank].status is Status.UNHEARD]:
        doubts.append(_silence(run, unheard))
    if any(ledger.record(*call).op in TRANSFERS for call in calls) and involved - run.whole:
        doubts.append("The dumps' early entries are gone, so only unfinished transfers are paired.")
    elif run.source == "log" and finding.kind not in MISMATCHES:
        doubts.append("A log shows a rank's state only in the groups where it timed out.")
    return _doubted(finding, *doubts)


def _reported_crash(run: Evidence, finding: Finding) -> Finding:
    log = run.ranks[finding.culprits[0]]
    finding = replace(
        finding,
        headline=finding.headline.replace(" before the test was over", ", says the launcher"),
        sections=tuple(
            section
            for section in finding.sections
            if any(run.ranks[site.rank].status is not Status.UNHEARD for site in section.sites)
        ),
        advice=finding.advice and f"Look for the out-of-memory killer on {log.host or 'its host'}.",
    )
    if (log.exit_code or 0) < 0:
        return finding
    return _doubted(finding, "Its own error is not in the log, and may have come from the hang.")


def _silence(run: Evidence, ranks: Iterable[int]) -> str:
    lost = "lines may be lost or in another file" if run.source == "log" else "records are lacking"
    return (
        f"Nothing shows how far {ranks_text(ranks)} got. A rank that died or is stuck elsewhere"
        f" looks like this, but so does one whose {lost}."
    )


def _missing(run: Evidence, ledger: Ledger, finding: Finding, group: str, number: int) -> Finding:
    members = ledger.members(group)
    joined = {r: ledger.issued(group, r) >= number for r in members if run.knows(r, group)}
    silent = [rank for rank in members if rank not in joined]
    behind = tuple(rank for rank in joined if not joined[rank])
    waiting = ranks_do(set(joined) - set(behind), "waits")
    if behind:
        notes = [_silence(run, silent)] if silent else []
        if run.source == "dump" and run.backend == "gloo":
            notes.append("gloo's dumps leave out send and recv: an absent rank may be in one.")
        if silent:
            finding = replace(
                finding,
                headline=f"{waiting} in a collective that {ranks_do(behind, 'never joins')}",
                culprits=minority(joined),
                advice="Make the call on every rank, or on none.",
            )
        return replace(finding, notes=(*finding.notes, *notes), proven=True)
    if len(silent) > len(joined) or (len(joined) == 1 and group not in run.sizes):
        return _undecided(run, ledger)
    finding = replace(
        finding,
        headline=f"{waiting} in a collective, with no sign that {ranks_text(silent)} joined it",
        culprits=tuple(silent),
        advice=f"Look at the last output of {ranks_text(silent)}, and for an out-of-memory kill.",
    )
    return _doubted(finding, _silence(run, silent))


def _unfinished(
    run: Evidence, ledger: Ledger, finding: Finding, group: str, number: int
) -> Finding:
    members, size = ledger.members(group), run.sizes.get(group)
    slot = ledger.slot(group, number)
    inside = [rank for rank, index in slot.items() if index in waits_of(run.ranks[rank])]
    described = {
        rank: record
        for rank, index in slot.items()
        if (record := ledger.record(rank, index)).op != UNKNOWN_OP
    }
    ops = {record.op for record in described.values()}
    if len(members) < (size or 2):
        return _strangers(run, ledger, finding, group)
    if not ops:
        return _undecided(run, ledger)
    unseen = [rank for rank in members if rank not in described]
    past = [rank for rank in unseen if rank not in slot]
    if past and any(ledger.issued(group, rank) > number for rank in past):
        finding = replace(
            finding,
            kind=Kind.MISSING_RANK,
            headline=f"{ranks_do(inside, 'is', 'are')} still in collective #{number},"
            f" while {ranks_text(past)} went on",
            culprits=minority({rank: rank in inside for rank in members}),
            advice="Check that all ranks make the same calls with the same sizes; then the link.",
        )
    elif late := late_ranks(run, finding, group, inside):
        return late
    elif unseen or size is None or "all_to_all" in ops:
        finding = replace(
            finding,
            headline=f"the ranks that are known joined the {min(ops)},"
            f" and {ranks_text(inside)} never finished it",
            advice=finding.advice.replace("The calls agree, so", "If the calls agree,"),
        )
    elif others := [log.rank for log in run.ranks if waits_of(log) and log.rank not in members]:
        finding = replace(
            finding,
            headline=f"all of {group_text(run.groups[group])} joined the {min(ops)}, and none"
            f" finished it; {ranks_do(others, 'is', 'are')} stuck in other groups",
        )
    doubts = []
    if unseen:
        doubts.append(f"Nothing shows what {ranks_text(unseen)} called as #{number}.")
    if size is None:
        doubts.append(
            "Nothing says how many ranks the group has, so one that left no trace may be missing."
            " If it is the whole job, give its size with --ranks."
        )
    if "all_to_all" in ops:
        doubts.append("The split sizes were not recorded, and may differ.")
    notes = []
    if (number, finding.kind) == (1, Kind.TRANSPORT_STALL) and run.backend == "nccl":
        notes.append("A group's first op also sets up NCCL: pass device_id to init_process_group.")
    if run.source == "log":
        notes.append("The log has each call's op and size, and not its dtype or root.")
    else:
        notes.append("This holds if the job had hung: a running one also has calls in flight.")
    return _doubted(replace(finding, notes=(*finding.notes, *notes)), *doubts)


def _strangers(run: Evidence, ledger: Ledger, finding: Finding, group: str) -> Finding:
    """Some of a group's members left no trace in it, and nothing says which ranks they are."""
    members = ledger.members(group)
    others = [log.rank for log in run.ranks if log.rank not in members]
    if run.source == "log" or not others:
        return _undecided(run, ledger)
    idle = [rank for rank in others if not waits_of(run.ranks[rank])]
    lacking = run.sizes.get(group, 0) - len(members)
    finding = replace(
        finding,
        kind=Kind.MISSING_RANK,
        headline=f"{ranks_do(members, 'waits')} in a group whose other members never used it",
        culprits=tuple(idle) if len(idle) == lacking else (),
        advice="Make the call on every member of the group, or on none.",
    )
    candidates = sentence(f"{ranks_do(idle, 'is', 'are')} in no collective") if idle else ""
    return _doubted(finding, f"The dumps do not list the group's members. {candidates}".strip())


def _transfers_only(run: Evidence, ledger: Ledger) -> Finding | None:
    if run.anonymous or len(run.ranks) < 2 or not all(map(waits_of, run.ranks)):
        return None
    return Finding(
        Kind.P2P_DEADLOCK,
        f"{ranks_do(range(len(run.ranks)), 'waits')} in transfers",
        sections=(Section("", tuple(wait_sites(run, ledger))),),
        notes=("A log does not name a transfer's peer, so a network fault looks the same.",),
        advice="Order each pair so that one sends as the other receives.",
        proven=False,
    )


def _undecided(run: Evidence, ledger: Ledger) -> Finding:
    if suspected := idle_ranks(run, ledger):
        return suspected
    sites = tuple(wait_sites(run, ledger))
    stuck = next(iter(stuck_ops(run)), None)
    what = call_text(stuck.record) if stuck else "a collective"
    if stuck and stuck.group_size:
        what += f" in a group of {stuck.group_size}"
    heard = "The input does not say which rank reports it"
    if not run.anonymous:
        heard = f"Only {ranks_do((site.rank for site in sites), 'is', 'are')} seen waiting"
    return Finding(
        Kind.STALL,
        f"too little evidence for a verdict: {what} is stuck",
        sections=() if run.anonymous else (Section("", sites),),
        notes=(f"{heard}. The other ranks may be absent, in another call, or in the same one.",),
        proven=False,
    )
