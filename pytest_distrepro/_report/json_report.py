"""The JSON report, as plain data. docs/reference.md describes its fields."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from .._model.run import Run
from .._model.verdicts import Verdict
from .wording.parity import parity_summary

VERSION = 1


def verdict_data(verdict: Verdict) -> dict[str, Any]:
    sites = []
    for site in verdict.sites:
        stack = [frame._asdict() for frame in site.stack]
        sites.append({"rank": site.rank, "action": site.action, "stack": stack})
    return {
        "kind": verdict.kind.value,
        "severity": verdict.severity,
        "proven": verdict.proven,
        "culprits": list(verdict.culprits),
        "message": verdict.message,
        "sites": sites,
    }


def parity_data(run: Run) -> dict[str, Any]:
    """Return how much of a run's training was compared with one rank's."""
    comparison = run.parity
    assert comparison is not None
    return {
        "passed_over": comparison.is_passed_over,
        "steps": comparison.steps,
        "trained_elements": comparison.trained,
        "compared_elements": comparison.compared if comparison.steps else 0,
        "summary": parity_summary(run),
    }


def report_text(environment: Mapping[str, Any], tests: Sequence[Mapping[str, Any]]) -> str:
    report = {"version": VERSION, "environment": environment, "tests": tests}
    return json.dumps(report, indent=1) + "\n"


def cards_data(run: Run) -> dict[str, Any]:
    """Return what kind of cards the run had and, if they were virtual, how full they got."""
    data: dict[str, Any] = {"virtual": run.virtual, "weightless": run.weightless}
    if run.virtual:
        data["peak_gpu_bytes"] = run.peak_gpu_bytes
    return data
