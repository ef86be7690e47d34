"""What the ranks of a world returned from the function that they called."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from typing import Any

from .._report.trace import Trace, finished_traces
from .outcome import Outcome


@dataclass(frozen=True)
class CallResults:
    """What `dist_run` returns. Both are indexed by rank."""

    values: list[Any]
    traces: list[Trace]


def results_of(outcome: Outcome) -> CallResults:
    logs = outcome.run.ranks
    values: list[Any] = [None] * len(logs)
    for rank, value in outcome.noted("value"):
        values[rank] = pickle.loads(value)
    return CallResults(values, finished_traces([log.records for log in logs]))
