"""Runs the rules over a run, and puts the root cause first."""

from __future__ import annotations

import signal
from dataclasses import replace

from .._model.findings import DEADLOCKS, STALLS, Finding, Kind
from .._model.run import Ending, Role, Run
from .._model.text import ranks_text, shortened
from . import failures, stalls
from .creation import creation_conflicts
from .hangs import Waits, explain_hang
from .hazards import hazards
from .ledger import Ledger
from .mismatch import CollectiveCheck, Conflict
from .positions import last_issued, thread_stacks
from .transfers import TransferCheck
from .waits import current_waits, deadlocked, stuck_ranks


def diagnose(run: Run) -> list[Finding]:
    return Diagnosis(run).findings()


class Diagnosis:
    """Follows a run as it grows. Call `ledger.update()` after adding to the run."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.ledger = Ledger(run)
        self._checks = CollectiveCheck(self.ledger), TransferCheck(self.ledger)

    def conflicts(self) -> list[Conflict]:
        found = [conflict for check in self._checks for conflict in check.conflicts()]
        found.sort(key=lambda conflict: min(s.record or 0 for s in conflict.finding.sites))
        return [*creation_conflicts(self.ledger), *found]

    def findings(self) -> list[Finding]:
        run = self.run
        found = self._errors()
        if not found and not any(log.failure for log in run.ranks):
            live = run.ending is Ending.FINISHED
            found = [f for f in hazards(self.ledger) if f.kind not in run.unchecked] if live else []
        if found and (notes := _circumstances(run)):
            found[0] = replace(found[0], notes=(*found[0].notes, *notes))
        return found

    def _errors(self) -> list[Finding]:
        run, ledger = self.run, self.ledger
        waits = current_waits(ledger)
        crashes = failures.crashes(ledger, waits)
        errors = failures.errors(ledger, waits, symptoms=False)
        rejected = any(log.failure and log.failure.verb == "reject" for log in run.ranks)
        conflicts = [conflict.finding for conflict in self.conflicts()]
        if crashes or errors or rejected:
            conflicts = [finding for finding in conflicts if not self._is_fallout(finding)]
        if conflicts:
            first = conflicts[0]
            notes = failures.unused_notes(run.ranks)
            if aborted := [log.rank for log in run.ranks if log.exit_code == -signal.SIGABRT]:
                notes += (f"The backend then aborted {ranks_text(aborted)}.",)
                crashes = [crash for crash in crashes if crash.culprits[0] not in aborted]
            return [replace(first, notes=(*first.notes, *notes)), *crashes, *errors]
        if unused := failures.unused_parameters(ledger, waits):
            others = [e for e in errors if not failures.ddp_raised(run.ranks[e.sites[0].rank])]
            if not crashes and not others and unused.kind not in run.unchecked:
                return [unused]
        if crashes or errors or rejected:
            return [*crashes, *errors]
        if hang := self._hang(waits):
            return self._with_hazards(hang)
        return failures.errors(ledger, waits, symptoms=True)

    def _with_hazards(self, hang: Finding) -> list[Finding]:
        """On NCCL, calls that all pair up can still jam by their order."""
        run = self.run
        watched = run.backend == "nccl" and run.ending is Ending.TIMEOUT
        if hang.kind is not Kind.TRANSPORT_STALL or not watched or self.ledger.has_loose_ends():
            return [hang]
        if found := [each for each in hazards(self.ledger) if each.kind is Kind.NCCL_HAZARD]:
            advice = f"The likely cause is that {found[0].headline}. {found[0].advice}"
            hang = replace(hang, sections=(*hang.sections, *found[0].sections), advice=advice)
        return [hang]

    def _is_fallout(self, conflict: Finding) -> bool:
        """Whether a rank was cleaning up after an exception when it made the conflicting call."""
        for site in conflict.sections[0].sites:
            log = self.run.ranks[site.rank]
            if site.record is not None and (
                log.records[site.record].handling
                or (log.failure and site.record >= log.failure.issued)
            ):
                return True
        return False

    def _hang(self, waits: Waits) -> Finding | None:
        run = self.run
        if run.ending is Ending.FINISHED and any(map(run.excuses, run.ranks)):
            return None  # The survivors of an injected kill leave collectives half joined.
        if run.ending is Ending.STOPPED:
            stuck = stuck_ranks(self.ledger)
            if deadlocked(self.ledger, stuck):
                waits = {rank: wait for rank, wait in waits.items() if wait.absent <= stuck}
        hang = explain_hang(self.ledger, waits)
        if run.ending not in (Ending.TIMEOUT, Ending.DEADLINE):
            # Only a timeout shows a stall: ours, the watchdog's or one that a rank ran into.
            timed_out = run.ending is Ending.POSTMORTEM or any(
                log.failure and log.failure.gave_up for log in run.ranks
            )
            if hang is None or hang.kind in run.unchecked:
                return None
            return hang if timed_out or hang.kind not in STALLS else None
        hang = hang or stalls.nobody_waits(self.ledger)
        if hang.kind in DEADLOCKS or hang.kind in run.unchecked:
            notes = (*hang.notes, _why_unproven(run, hang.kind))
            hang = replace(hang, kind=Kind.STALL, notes=notes, proven=False)
        if run.ending is Ending.DEADLINE:
            # The ranks may well have been making progress, so there is no verdict to give.
            headline = f"Timeout (>{run.timeout:g}s) from pytest-timeout"
            hang = Finding(Kind.STALL, headline, hang.culprits, hang.sections, proven=False)
        else:
            hang = replace(hang, headline=f"{hang.headline} (no progress for {run.timeout:g} s)")
        sections = (*hang.sections, last_issued(self.ledger, waits))
        return replace(hang, sections=sections, stacks=thread_stacks(run))


def _why_unproven(run: Run, kind: Kind) -> str:
    if kind in run.unchecked:
        return f"This test switches off the check for {kind}."
    for log in run.ranks:
        for thread in log.threads[1:]:
            if thread.role is Role.ACTIVE:
                return (
                    f"This looks like {kind} but is not proven: rank {log.rank}'s thread"
                    f" {thread.name} could still make the missing call."
                )
    return f"This looks like {kind}, but not every rank's wait could be proven."


def _circumstances(run: Run) -> list[str]:
    """What a reader must know before trusting the verdict."""
    struck: dict[str, list[int]] = {}
    for log in run.ranks:
        for fault in log.injected:
            struck.setdefault(fault, []).append(log.rank)
    notes = [f"Injected on {ranks_text(ranks)}: {fault}." for fault, ranks in struck.items()]
    hosts: dict[str, list[int]] = {}
    for log in run.ranks:
        if log.host:
            hosts.setdefault(log.host, []).append(log.rank)
    if len(hosts) > 1:
        placed = [f"{ranks_text(ranks)} on {host}" for host, ranks in hosts.items()]
        notes.append(f"Hosts: {shortened(placed, '; ')}.")
    if run.simulated:
        notes.append(f"Simulated: rank 0 of {run.size} ran alone, without weights.")
    return notes
