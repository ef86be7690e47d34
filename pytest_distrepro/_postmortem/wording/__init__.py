"""Puts a dead job's findings into words, and says what would settle a suspicion."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..._model.findings import Finding, Kind
from ..._model.run import Run
from ..._model.verdicts import Verdict
from ..._report import wording
from . import calls, endings, waits  # noqa: F401  They register words.
from .caveats import next_step


def verdicts(findings: Sequence[Finding], run: Run, *, collect: bool = True) -> list[Verdict]:
    """Word the findings. With `collect`, a suspected root cause says what evidence to collect."""
    worded = wording.verdicts(findings, run)
    if not run.is_partial:
        return worded
    for position, finding in enumerate(findings):
        if finding.doubts:
            worded[position] = _marked_as_suspected(worded[position])
    if collect and findings and findings[0].doubts:
        advice = f"{worded[0].advice} {next_step(findings[0].doubts, run)}"
        worded[0] = replace(worded[0], advice=advice.strip())
    return worded


def _marked_as_suspected(verdict: Verdict) -> Verdict:
    claims_nothing = verdict.kind is Kind.STALL and not verdict.culprits
    if claims_nothing:
        return verdict
    return replace(verdict, headline=f"suspected: {verdict.headline}")
