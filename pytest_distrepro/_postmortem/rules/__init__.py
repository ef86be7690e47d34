"""The rules for a job that is known only from its logs, dumps or stacks.

Such evidence has gaps, so the rules go from the most direct evidence to the least. Each finding
says what its evidence lacks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ..._analysis.analysis import Analysis
from ..._model.findings import Finding
from . import (
    cause_not_logged,
    conflicts,
    first_cause,
    peer_failures,
    reported_mismatch,
    root_of_waits,
    stack_positions,
    stopped,
    stuck_watchdog,
    undecided,
    unfinished,
    wait_graph,
)

Rule = Callable[[Analysis], Iterable[Finding]]

# The ranks' calls contradict each other. The earliest such conflict is the cause.
CONFLICTS: tuple[Rule, ...] = (conflicts.find_in_collectives, conflicts.find_in_transfers)

# A process failed by itself. All of these are reported, also beside a conflict.
FAILURES: tuple[Rule, ...] = (first_cause.find, reported_mismatch.find)

# Where there is neither, the first finding of these rules is the verdict.
HANGS: tuple[Rule, ...] = (
    # A message names the peer, the link or the rank that was at fault.
    peer_failures.find_broken_link,
    peer_failures.find_named_absent,
    stuck_watchdog.find,
    # The recorded calls show who waits for whom.
    root_of_waits.find,
    wait_graph.find,
    # Only timeouts, stacks or lost connections show where the ranks were.
    peer_failures.find_failed_start,
    stack_positions.find,
    peer_failures.find_lost_peer,
    # No rank is known to be absent from the stuck call.
    unfinished.find,
    undecided.find,
    # Nothing shows a call that was stuck.
    cause_not_logged.find_timeout_elsewhere,
    stopped.find,
    cause_not_logged.find,
)
