"""What the ranks of a world returned from the function that they called."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from typing import Any

from .._model.errors import InputError
from .._model.findings import Kind
from .._report.trace import Trace, finished_traces
from .outcome import Outcome


@dataclass(frozen=True)
class CallResults:
    """What `dist_run` returns: each rank's result and trace, in lists indexed by rank."""

    values: list[Any]
    traces: list[Trace]


def results_of(outcome: Outcome) -> CallResults:
    logs = outcome.run.ranks
    values: list[Any] = [None] * len(logs)
    for rank, value in outcome.noted("value"):
        values[rank] = pickle.loads(value)
    return CallResults(values, finished_traces([log.records for log in logs]))


def require_group(outcome: Outcome) -> None:
    """Raise an `InputError` if nothing of a script was recorded, since it has then not passed."""
    has_records = any(log.records for log in outcome.run.ranks)
    has_group = any(group.paired for group in outcome.run.groups.values())
    for verdict in outcome.verdicts:
        if verdict.kind is Kind.NOT_CHECKED and not (has_group and has_records):
            raise InputError(f"{verdict.headline}. {verdict.advice}")
