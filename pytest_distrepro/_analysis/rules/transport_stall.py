"""Everyone has joined a call and it does not end, so the fault lies below the user's code."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..._model.findings import Caveat, Finding, Kind, Remark, Section
from ..._model.run import Ending
from ..analysis import Analysis
from ..blame import unless_all
from ..sites import positions
from ..standstill import Unfinished
from . import nccl_hazard, rank_error


@dataclass(frozen=True, kw_only=True)
class NeverFinished(Finding):
    """Every member has issued a call, and it did not end."""

    stuck: Unfinished
    op: str = ""
    surely_begun: bool = True  # No GPU can have been busy with something before it.
    likely_cause: Finding | None = None


@dataclass(frozen=True, kw_only=True)
class NeverStarted(Finding):
    """Every rank has issued the call, and some GPUs are busy with something before it."""

    kind: Kind = Kind.STALL
    behind: tuple[int, ...]


def explain(analysis: Analysis, stuck: Unfinished) -> Iterator[Finding]:
    found = describe(analysis, stuck)
    if found.kind is not Kind.TRANSPORT_STALL:
        yield found
    elif _broke_off(analysis):
        yield from rank_error.find_symptoms(analysis)
    else:
        yield _weighed(analysis, found)


def describe(analysis: Analysis, stuck: Unfinished) -> NeverFinished:
    """Say what kind of call never ended, without yet weighing whether the transport is at fault."""
    run = analysis.run
    sites = positions(analysis.ledger, analysis.waits, analysis.waits, stuck.group)
    sections = (Section(sites, stuck.group, stuck.number),)
    record = stuck.wait.record
    if record is None:
        return NeverFinished(kind=Kind.INIT_TIMEOUT, sections=sections, stuck=stuck)

    kind = Kind.TRANSPORT_STALL
    is_connecting = stuck.number == 1 and run.semantics.connects_on_first_use
    knows_device = run.groups[record.group].has_device or record.names_device
    if record.op == "barrier" and is_connecting and not knows_device:
        kind = Kind.BARRIER_DEADLOCK
    return NeverFinished(kind=kind, sections=sections, stuck=stuck, op=record.op)


def _broke_off(analysis: Analysis) -> bool:
    """Return whether the backend raised before any timeout. Its error then says the most."""
    logs = analysis.run.ranks
    timed_out = analysis.run.ending is Ending.TIMEOUT or any(log.abandoned for log in logs)
    return not timed_out and any(log.failure and log.failure.is_peer_failure for log in logs)


def _weighed(analysis: Analysis, found: NeverFinished) -> Finding:
    """Blame the transport only if every GPU began the call, and the calls are in a sound order."""
    run, ledger, waits = analysis.run, analysis.ledger, analysis.waits
    inside = found.stuck.inside
    if not run.semantics.host_runs_ahead:
        return found
    if run.ending is not Ending.TIMEOUT:
        return replace(found, surely_begun=not _not_known_to_have_begun(analysis, inside))

    behind = tuple(rank for rank in inside if waits[rank].index in run.ranks[rank].unstarted)
    if behind:
        return NeverStarted(
            culprits=unless_all(behind, inside),
            sections=found.sections,
            doubts=(Remark(Caveat.CALL_NOT_STARTED, behind),),
            behind=behind,
        )

    if not ledger.has_loose_ends() and (hazard := next(nccl_hazard.jams(analysis), None)):
        return replace(
            found,
            kind=Kind.STALL,
            sections=(*found.sections, *hazard.sections),
            doubts=(Remark(Caveat.MAY_NOT_JAM),),
            likely_cause=hazard,
        )

    if unknown := _not_known_to_have_begun(analysis, inside):
        doubts = (Remark(Caveat.START_UNKNOWN, unknown),)
        return replace(found, kind=Kind.STALL, doubts=doubts, surely_begun=False)
    return found


def _not_known_to_have_begun(analysis: Analysis, inside: tuple[int, ...]) -> tuple[int, ...]:
    """Return the ranks whose GPU may still be busy with something before the call."""
    unknown = []
    for rank in inside:
        log, wait = analysis.run.ranks[rank], analysis.waits[rank]
        threads = [thread for thread in log.threads if wait.index in thread.records]
        if any(thread.gpu is None for thread in threads):
            return ()  # The call is gloo's, or an injected stall holds it.
        is_first_use = wait.index in analysis.ledger.first_uses.get(rank, {}).values()
        is_connecting = is_first_use and any(thread.gpu == "issuing" for thread in threads)
        is_running = wait.index in log.unfinished and not log.starts_unknown
        if not is_connecting and not is_running:
            unknown.append(rank)
    return tuple(unknown)
