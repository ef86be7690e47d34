"""Finds cycles and absent ranks in a dead job's wait graph.

The findings are those of a live run. This module decides whether logs or dumps are enough to
support them, and adds what they leave open.
"""

from collections.abc import Iterator
from dataclasses import replace

from ..._analysis.analysis import Analysis
from ..._analysis.ledger import Ledger
from ..._analysis.rules import broken_transfer, missed_transfer, missing_rank, wait_cycle
from ..._analysis.standstill import Absence, Cycle, Unfinished
from ..._analysis.waits import Wait
from ..._model.findings import Caveat, Finding, Remark
from ..._model.records import TRANSFERS, Collective
from ..._model.run import RankLog, Run, Status
from ..stuck import waited_calls


def find(analysis: Analysis) -> Iterator[Finding]:
    run = analysis.run
    for broken in broken_transfer.find(analysis):
        yield with_doubts(broken, run)
    match analysis.standstill:
        case Cycle() as cycle:
            yield with_doubts(wait_cycle.describe(analysis, cycle), run)
        case Absence(wait) if wait.is_transfer:
            yield with_doubts(missed_transfer.explain(analysis, wait), run)
        case Absence(wait):
            yield from _missing_rank(analysis, wait)
        case Unfinished():
            yield from _hidden_cycle(run)


def with_doubts(finding: Finding, run: Run) -> Finding:
    """Add what the logs or dumps leave open about a finding that rests on all of its sites."""
    ranks = {site.rank for site in finding.sites}
    doubts = list(finding.doubts)

    unheard = sorted(rank for rank in ranks if run.ranks[rank].status is Status.UNHEARD)
    if unheard:
        doubts.append(Remark(Caveat.SILENT_RANKS, tuple(unheard)))

    ops = {site.act.op for site in finding.sites if isinstance(site.act, Collective)}
    if run.evidence.source == "log":
        doubts.append(Remark(Caveat.LOG_SHOWS_ONE_GROUP))
    elif ops & TRANSFERS and not ranks <= run.evidence.whole:
        doubts.append(Remark(Caveat.DUMPS_WRAPPED))
    return replace(finding, doubts=tuple(doubts))


def _missing_rank(analysis: Analysis, wait: Wait) -> Iterator[Finding]:
    """Weigh the ranks that are known to be absent against those that are only silent."""
    run = analysis.run
    missing = missing_rank.explain(analysis, wait)
    missing = replace(missing, silent=missing.silent - run.evidence.elsewhere)
    silent = tuple(sorted(missing.silent))

    if missing.absent:
        remarks = []
        if silent:
            remarks.append(Remark(Caveat.SILENT_RANKS, silent))
        if run.evidence.source == "dump" and not run.semantics.dumps_transfers:
            remarks.append(Remark(Caveat.DUMPS_LACK_TRANSFERS))
        yield replace(missing, remarks=tuple(remarks))
        return

    # Silence means something only if enough of the group has spoken.
    group = missing.record.group
    is_alone = len(missing.present) == 1 and run.size_of(group) is None
    if not is_alone and 0 < len(silent) <= len(missing.present):
        yield replace(missing, culprits=silent, doubts=(Remark(Caveat.SILENT_RANKS, silent),))


def _hidden_cycle(run: Run) -> Iterator[Finding]:
    """Look for a cycle among the calls that the GPUs had reached.

    A host runs ahead of its GPU. So in a dump a rank seems to have joined calls that are only
    queued behind the one in which it is stuck.
    """
    if run.evidence.source != "dump" or not run.semantics.host_runs_ahead:
        return
    stuck = waited_calls(run)
    groups = {record.group for record in stuck}
    has_transfers = any(record.op in TRANSFERS for record in stuck)
    if len(groups) < 2 and not has_transfers:
        return

    reached = replace(run, ranks=[_as_far_as_reached(log) for log in run.ranks])
    analysis = Analysis(Ledger(reached))
    if isinstance(analysis.standstill, Cycle):
        cycle = with_doubts(wait_cycle.describe(analysis, analysis.standstill), run)
        yield replace(cycle, doubts=(*cycle.doubts, Remark(Caveat.DUMPS_LACK_STREAMS)))


def _as_far_as_reached(log: RankLog) -> RankLog:
    """Return the log without the calls that were queued after the ones that it waits in."""
    if not log.waits_in:
        return log
    return replace(log, records=log.records[: max(log.waits_in) + 1])
