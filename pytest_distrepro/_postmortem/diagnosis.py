"""Diagnoses any run that `reading` returns: a dead job's, or a live one that was kept."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from .._analysis import diagnosis as live
from .._analysis.analysis import Analysis
from .._analysis.ledger import Ledger
from .._model.findings import Finding
from .._model.run import Run
from .._model.verdicts import Verdict
from .rules import CONFLICTS, FAILURES, HANGS, Rule
from .rules.events import with_evidence
from .wording import verdicts


def explain(run: Run) -> list[Verdict]:
    return verdicts(diagnose(run), run)


def diagnose(run: Run) -> list[Finding]:
    """Return what is wrong with a run, with the root cause first.

    A run that was recorded whole goes to the live rules. For a dead job, the earliest conflict
    between calls comes before the ranks' failures. The rules for hangs are asked only if there is
    neither, and the first that finds something settles it.
    """
    if not run.is_partial:
        return live.diagnose(run)

    analysis = Analysis(Ledger(run))
    findings = list(_ask(FAILURES, analysis))
    conflict = min(_ask(CONFLICTS, analysis), key=live.earliest_record, default=None)
    if conflict:
        findings.insert(0, conflict)
    if not findings:
        hang = next(_ask(HANGS, analysis), None)
        if hang is None:
            return []
        findings = [hang]
    findings[0] = with_evidence(findings[0], run)
    return findings


def _ask(rules: Iterable[Rule], analysis: Analysis) -> Iterator[Finding]:
    for rule in rules:
        yield from rule(analysis)
