"""Rules for a dead job that point at a rank, and can never prove it."""

from __future__ import annotations

from dataclasses import replace

from .._model.findings import Finding, Kind, Section, Site
from .._model.text import ranks_do, ranks_text
from .blame import minority
from .evidence import Evidence, longest_lag, waits_of
from .evidence_sites import wait_sites
from .ledger import Ledger

# Hosts' clocks differ, so a lag must last minutes. And it must use up most of the timeout: a rank
# that came any sooner found the others still waiting.
_LEAST_LAG, _LEAST_SHARE = 120, 0.8


def late_ranks(run: Evidence, finding: Finding, group: str, ranks: list[int]) -> Finding | None:
    """These ranks are all in one call, but some may have come when the others had given up."""
    began = {rank: run.began[group, rank] for rank in ranks if (group, rank) in run.began}
    first = min(began.values(), default=0)
    least = max(_LEAST_LAG, _LEAST_SHARE * run.timeout)
    late = {rank for rank in began if least <= began[rank] - first <= longest_lag(run.timeout)}
    if not late or not run.timeout:
        return None
    minutes = (min(began[rank] for rank in late) - first) / 60
    return replace(
        finding,
        kind=Kind.STALL,
        headline=f"{ranks_text(late)} joined the collective {minutes:.0f} minutes after"
        f" {ranks_text(began.keys() - late)}, and the timeout is {run.timeout:g} s",
        culprits=minority({rank: rank in late for rank in began}) or tuple(sorted(late)),
        notes=(
            *finding.notes,
            "That goes by the log's timestamps, so a wrong clock looks the same.",
        ),
        advice=f"Look for what held up {ranks_text(late)}: a checkpoint, data or compilation.",
        proven=False,
    )


def idle_ranks(run: Evidence, ledger: Ledger) -> Finding | None:
    """Stuck groups lack members that cannot be named, and a few ranks say that they are idle."""
    sites = list(wait_sites(run, ledger))
    waiting = {site.rank for site in sites}
    idle = tuple(log.rank for log in run.ranks if log.forgotten and not waits_of(log))
    groups = {log.records[index].group for log in run.ranks for index in waits_of(log)}
    if not 0 < len(idle) <= len(waiting) or not any(map(run.unlisted, groups)):
        return None
    sites += [Site(rank, "finished all that it reports as enqueued") for rank in idle]
    return Finding(
        Kind.MISSING_RANK,
        f"{ranks_do(waiting, 'waits')} for unnamed peers, and {ranks_do(idle, 'waits')} nowhere",
        idle,
        (Section("", tuple(sites)),),
        notes=("Nothing lists these groups' members, and a status covers only one group.",),
        advice=f"Look at the last output of {ranks_text(idle)}.",
        proven=False,
    )
