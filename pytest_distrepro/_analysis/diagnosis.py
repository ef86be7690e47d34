"""Asks the rules about a run, stage by stage, and puts the root cause first.

One fault has many symptoms. After a mismatch gloo aborts a rank, and the others hang and time out.
So the stages go from the most direct evidence to the least: conflicting calls, failed ranks, a
hang, and last the errors of ranks that only gave up on others. Warnings are looked for only if none
of those is found.
"""

from __future__ import annotations

import signal
from collections.abc import Iterator
from dataclasses import dataclass, replace

from .._model.findings import (
    DEADLOCKS,
    STALLS,
    Caveat,
    Conflict,
    Finding,
    Kind,
    Remark,
    Section,
    Topic,
)
from .._model.records import TRANSFERS
from .._model.run import Ending, Role, Run
from .analysis import Analysis
from .bad_luck import with_clues_to_bad_luck
from .first_exceptions import with_first_exceptions, with_peer_failures
from .ledger import Ledger
from .rules import RULES, Stage, not_checked
from .sites import blocked_hosts, call_sites
from .waits import deadlocked, stuck_ranks


@dataclass(frozen=True, kw_only=True)
class OutOfTime(Finding):
    """The whole test took too long. Its ranks may have been making progress."""


def diagnose(run: Run) -> list[Finding]:
    return findings(Ledger(run))


def findings(ledger: Ledger) -> list[Finding]:
    """Return what is wrong with a run that has ended, or is about to be ended."""
    analysis = Analysis(ledger)
    errors = _with_corruption(analysis, _errors(analysis))
    if not errors:
        return _warnings(analysis)
    root_cause, *others = errors
    root_cause = with_first_exceptions(root_cause, ledger.run)
    root_cause = with_peer_failures(root_cause, ledger.run)
    root_cause = with_clues_to_bad_luck(root_cause, ledger.run)
    return [root_cause, *others]


def conflicts(ledger: Ledger) -> list[Conflict]:
    """Return the conflicts, the earliest first. It is cheap to ask again as the run grows."""
    found = [each for each in _ask(Stage.CONFLICT, Analysis(ledger)) if isinstance(each, Conflict)]
    return sorted(found, key=earliest_record)


def earliest_record(finding: Finding) -> int:
    return min(site.record or 0 for site in finding.sites)


def findings_so_far(ledger: Ledger) -> list[Finding]:
    """Return what is wrong with the training of a run that is under way, or was cancelled."""
    return _checked(Stage.UNDER_WAY, Analysis(ledger))


def _ask(stage: Stage, analysis: Analysis) -> Iterator[Finding]:
    for its_stage, rule in RULES:
        if its_stage is stage:
            yield from rule(analysis)


def _switched_on(stage: Stage, analysis: Analysis) -> list[Finding]:
    """Return a stage's findings, without the kinds that the user has switched off."""
    return [found for found in _ask(stage, analysis) if found.kind not in analysis.run.unchecked]


def _errors(analysis: Analysis) -> list[Finding]:
    """Return the root cause, and any failures that it does not explain.

    A conflict comes first, because ranks fail and hang after one. The exception is a conflict that
    a rank made while it cleaned up after its own failure. A hang is looked for only if no rank has
    failed by itself, since the peers of a failed rank are bound to wait for it.
    """
    run = analysis.run
    failures = list(_ask(Stage.FAILURE, analysis))
    rejected = any(log.failure and log.failure.verb == "reject" for log in run.ranks)
    cut_short = bool(failures) or rejected
    if any(log.unrecorded for log in run.ranks):  # Calls are missing, so no pairing means anything.
        return [*failures, *not_checked.find_unrecorded(analysis)]

    for conflict in conflicts(analysis.ledger):
        if not (cut_short and _is_fallout(run, conflict)):
            # gloo aborts a rank that gets a message of the wrong size.
            aborted = frozenset(log.rank for log in run.ranks if log.exit_code == -signal.SIGABRT)
            conflict = replace(conflict, explains=conflict.explains | aborted)
            return [conflict, *_unexplained(failures, conflict.explains)]
    for cause in _ask(Stage.CAUSE, analysis):
        if cause.kind not in run.unchecked and not _unexplained(failures, cause.explains):
            return [cause]

    if cut_short:
        return failures
    if hang := _hang(analysis):
        return [hang]
    return list(_ask(Stage.SYMPTOM, analysis))


def _with_corruption(analysis: Analysis, errors: list[Finding]) -> list[Finding]:
    """Add stream races to the errors. A race comes first if it may be why an assertion failed."""
    run = analysis.run
    found = _switched_on(Stage.CORRUPTION, analysis)
    raised = {log.failure.type_name for log in run.ranks if log.failure}
    if raised == {"AssertionError"} and all(error.kind is Kind.RANK_ERROR for error in errors):
        return found + errors
    return errors + found


def _warnings(analysis: Analysis) -> list[Finding]:
    run = analysis.run
    if run.ending is Ending.UNDER_WAY:
        return _checked(Stage.UNDER_WAY, analysis)
    if run.ending is not Ending.FINISHED or any(log.failure for log in run.ranks):
        return []
    return _checked(Stage.WARNING, analysis)


def _checked(stage: Stage, analysis: Analysis) -> list[Finding]:
    """Return a stage's warnings that are not switched off. A proven one is an error.

    The proven findings come first. In a strict run, every finding is an error.
    """
    run = analysis.run
    proven_first = sorted(_switched_on(stage, analysis), key=lambda found: not found.proven)
    return [replace(found, fatal=found.proven or run.strict) for found in proven_first]


def _unexplained(failures: list[Finding], explained: frozenset[int]) -> list[Finding]:
    """Return the failures of the ranks that are not in `explained`."""
    return [each for each in failures if not each.sites or each.sites[0].rank not in explained]


def _is_fallout(run: Run, conflict: Conflict) -> bool:
    """Return whether a rank made the conflicting call while cleaning up after an exception."""
    for site in conflict.sections[0].sites:
        log = run.ranks[site.rank]
        if site.record is None:
            continue
        if log.records[site.record].handling:
            return True
        if log.failure and site.record >= log.failure.issued:
            return True
    return False


def _hang(analysis: Analysis) -> Finding | None:
    """Return why the ranks stand still, if the way in which the run ended shows a hang."""
    run, ledger = analysis.run, analysis.ledger
    if run.ending is Ending.UNDER_WAY:
        return None
    if run.ending is Ending.FINISHED and any(map(run.excuses, run.ranks)):
        return None  # The survivors of an injected kill leave collectives half joined.

    observed: tuple[Remark, ...] = ()
    if run.ending is Ending.STOPPED and deadlocked(ledger, stuck := stuck_ranks(ledger)):
        analysis = Analysis(ledger, among=stuck)
        observed = tuple(_what_the_proof_observed(ledger, stuck))
    hang = next(_ask(Stage.HANG, analysis), None)
    if hang is None:
        return None
    sections = (*hang.sections, *blocked_hosts(ledger, hang.sites))
    hang = replace(hang, sections=sections, remarks=(*hang.remarks, *observed))

    if run.ending in (Ending.TIMEOUT, Ending.DEADLINE):
        return _timed_out(analysis, hang)
    if hang.kind in run.unchecked:
        return None
    # Only a timeout shows a stall: ours, or one that a rank ran into.
    gave_up = any(log.failure and log.failure.is_peer_failure for log in run.ranks)
    if hang.kind in STALLS and not gave_up:
        return None
    return hang


def _what_the_proof_observed(ledger: Ledger, stuck: set[int]) -> Iterator[Remark]:
    """Say where a deadlock rests on how NCCL behaved here, and not on the program's order alone."""
    logs = [ledger.run.ranks[rank] for rank in sorted(stuck)]
    if holding := tuple(log.rank for log in logs if log.queue.holding):
        yield Remark(Caveat.HOST_HELD_IN_CALL, holding)
    overflowing = []
    for log in logs:
        for index in log.queue.overflowing:
            overflowing.append((log.rank, log.records[index].op))
    if overflowing and not deadlocked(ledger, stuck_ranks(ledger, on_any_link=True)):
        if senders := {rank for rank, op in overflowing if op == "send"}:
            yield Remark(Caveat.DEPENDS_ON_BUFFERS, tuple(sorted(senders)))
        if collectives := {op for _, op in overflowing} - TRANSFERS:
            yield Remark(Caveat.DEPENDS_ON_RING, values=(min(collectives),))


def _timed_out(analysis: Analysis, hang: Finding) -> Finding:
    """Turn a hang into a suspicion, and add what helps to judge it.

    A deadlock that could be proven would have ended the run before its timeout.
    """
    run = analysis.run
    if run.ending is Ending.DEADLINE:
        doubts = (Remark(Caveat.MAY_BE_PROGRESSING),)
        hang = OutOfTime(
            kind=Kind.STALL, culprits=hang.culprits, sections=hang.sections, doubts=doubts
        )
    elif hang.kind in DEADLOCKS or hang.kind in run.unchecked:
        hang = replace(hang, kind=Kind.STALL, doubts=(*hang.doubts, _why_unproven(run, hang.kind)))

    unseen = {log.rank: log.streams_unseen for log in run.ranks if log.streams_unseen}
    if unseen:
        remark = Remark(Caveat.STREAMS_UNSEEN, tuple(unseen), (unseen[min(unseen)],))
        hang = replace(hang, remarks=(*hang.remarks, remark))

    last_calls = []
    for log in run.ranks:
        if log.records and not log.over and log.rank not in analysis.waits:
            last_calls.append((log.rank, len(log.records) - 1))
    section = Section(call_sites(analysis.ledger, last_calls), topic=Topic.LAST_CALL)
    return replace(hang, sections=(*hang.sections, section), seconds=run.ending_seconds)


def _why_unproven(run: Run, kind: Kind) -> Remark:
    """Return what kept a seeming deadlock from being proven."""
    if kind in run.unchecked:
        return Remark(Caveat.CHECK_SWITCHED_OFF, values=(kind,))
    for log in run.ranks:
        if any(thread.resource and thread.resource.kind == "key" for thread in log.threads):
            return Remark(Caveat.OUTSIDER_COULD_SET_KEY, (log.rank,))
        for thread in log.threads[1:]:
            if thread.role is Role.ACTIVE:
                return Remark(Caveat.THREAD_COULD_ACT, (log.rank,), (kind, thread.name))
    return Remark(Caveat.WAIT_UNPROVEN, values=(kind,))
