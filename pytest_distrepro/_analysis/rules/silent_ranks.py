"""Some ranks of a watched job cannot be heard, so whatever seems to wait for them may not."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.findings import Caveat, Finding, Kind, Remark, Section, Site, State
from ..._model.run import Ending
from ..analysis import Analysis
from ..sites import positions


@dataclass(frozen=True, kw_only=True)
class SilentRanks(Finding):
    kind: Kind = Kind.STALL
    silent: tuple[int, ...]


def find(analysis: Analysis) -> Iterator[SilentRanks]:
    """Yield a finding if some ranks cannot be heard, and the job seems to be held up.

    Silence alone is no fault, because a node's ranks may go on while its watcher is cut off. So
    some rank must wait for a silent one or have given up on a peer, or the run must have timed out.
    """
    logs = analysis.run.ranks
    silent = tuple(log.rank for log in logs if log.silent)
    if not silent:
        return
    has_peer_failure = any(log.failure and log.failure.is_peer_failure for log in logs)
    is_awaited = any(not wait.absent.isdisjoint(silent) for wait in analysis.waits.values())
    if not (has_peer_failure or is_awaited or analysis.run.ending is Ending.TIMEOUT):
        return

    heard = [log.rank for log in logs if not log.silent]
    sites = positions(analysis.ledger, analysis.waits, heard)
    sites += tuple(Site(rank, State.UNHEARD) for rank in silent)
    doubts = (Remark(Caveat.NODE_SILENT),)
    yield SilentRanks(sections=(Section(sites),), doubts=doubts, silent=silent)
