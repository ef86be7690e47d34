"""What the ranks of a world returned from the function that they called."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from typing import Any

from .._model.errors import InputError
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


def require_group(outcome: Outcome) -> None:
    """A script that no rule could look into has not passed."""
    if not outcome.errors and not any(group.paired for group in outcome.run.groups.values()):
        raise InputError(
            "nothing was checked: the script made no process group from torchrun's RANK and"
            " WORLD_SIZE. Processes that it starts itself, as with mp.spawn, are not watched"
        )
