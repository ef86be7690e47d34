"""Words for where a dead job's ranks were, which claim no more than their records show."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from .._model.findings import Finding, Section, Site
from .._model.records import TRANSFERS, UNKNOWN_OP, Collective
from .._model.run import Status
from .._model.text import group_text, record_text
from .evidence import Evidence, group_words, is_peerless, waits_of
from .ledger import Ledger

_GROUP = re.compile(r"group [^()]{1,200} \(ranks? [^()]*\)")


def call_text(record: Collective) -> str:
    if record.op == UNKNOWN_OP:
        return "a collective of unknown kind"
    if is_peerless(record) and record.batched:
        return "a batch of coalesced calls"
    return record_text(record, with_peer=record.peer is not None)


def _wait_site(run: Evidence, ledger: Ledger, rank: int, index: int) -> Site:
    record = ledger.record(rank, index)
    number = "" if record.op in TRANSFERS else f" #{ledger.number(rank, index)}"
    where = f"{number} in {group_text(run.groups[record.group])}"
    return Site(rank, call_text(record) + where, record.stack, index)


def wait_sites(run: Evidence, ledger: Ledger) -> Iterator[Site]:
    for log in run.ranks:
        for index in waits_of(log):
            yield _wait_site(run, ledger, log.rank, index)


def reworded(run: Evidence, ledger: Ledger, finding: Finding, group: str | None) -> Finding:
    """No one saw these ranks' threads, so a site says only what their records show."""

    def plain(site: Site) -> Site:
        log = run.ranks[site.rank]
        if site.record is not None:
            record = log.records[site.record]
            if record.op == UNKNOWN_OP:
                return site._replace(action=site.action.replace(UNKNOWN_OP, call_text(record), 1))
            if (
                record.group == group
                and site.record in waits_of(log)
                and record.op not in TRANSFERS
            ):
                number = ledger.number(site.rank, site.record)
                if f"#{number}" not in finding.sections[0].title.split():
                    return site._replace(action=f"{site.action}, as #{number}")
            return site
        if log.status in (Status.UNHEARD, Status.DEAD) or log.failure:
            return site
        if waits := waits_of(log):
            return _wait_site(run, ledger, site.rank, waits[0])
        if group is None:
            return site._replace(action="nothing unfinished is recorded")
        if not run.knows(site.rank, group):
            return Site(site.rank, "its state in this group is unknown")
        issued = ledger.issued(group, site.rank)
        return site._replace(action=f"issued nothing after #{issued}" if issued else "issued none")

    sections = (Section(each.title, tuple(map(plain, each.sites))) for each in finding.sections)
    return replace(finding, sections=tuple(sections))


def with_unlisted_members(run: Evidence, finding: Finding) -> Finding:
    """The rules name a group by the members that they know, as if it had no others."""
    fuller = {group_text(group): group_words(run, name) for name, group in run.groups.items()}

    def completed(text: str) -> str:
        return _GROUP.sub(lambda found: fuller.get(found[0], found[0]), text)

    sections = (
        Section(completed(title), tuple(s._replace(action=completed(s.action)) for s in sites))
        for title, sites in finding.sections
    )
    return replace(finding, sections=tuple(sections))
