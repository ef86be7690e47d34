"""Turns findings into verdicts, which are findings in words.

Each module here registers a function with `words.words` for each class of finding. That gives the
headline, the notes and the advice. `tables` words the finding's sites, and `caveats` its doubts.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ..._analysis.diagnosis import diagnose
from ..._model.errors import MismatchError
from ..._model.findings import Finding
from ..._model.run import Ending, Run
from ..._model.text import ranks_text, shortened
from ..._model.verdicts import Verdict
from . import (  # noqa: F401  They register words.
    assertions,
    conflicts,
    divergence,
    failures,
    hangs,
    latent,
    parity,
    training,
    warnings,
    watching,
)
from .cards import SKIPPED_CHECKS, cards_text, peaks_text
from .caveats import REUSED, remark_text
from .tables import table_of, thread_stacks
from .words import words


def explain(run: Run) -> list[Verdict]:
    """Diagnose a run whose ranks were recorded, and word the findings."""
    return verdicts(diagnose(run), run)


def verdicts(findings: Sequence[Finding], run: Run) -> list[Verdict]:
    """Word the findings. Only the first is given the notes on the run's circumstances."""
    if not findings:
        return []
    root_cause, *others = findings
    worded = [_verdict(root_cause, run, _circumstances(run))]
    for other in others:
        worded.append(_verdict(other, run, []))
    return worded


def verdict_on_trace(finding: Finding) -> Verdict:
    """Word the finding of a trace's assertion, which knows nothing else of the run."""
    return _verdict(finding, Run([]), [])


def _verdict(finding: Finding, run: Run, circumstances: list[str]) -> Verdict:
    headline, advice, notes, details, quoted = words(finding, run)
    tracebacks = failures.first_tracebacks(finding, run)
    # The advice for a mismatch says this already.
    if tracebacks and finding.kind.raises is not MismatchError:
        advice = f"Look at the exception first, as the rest may follow from it. {advice}".strip()

    stacks: tuple[str, ...] = ()
    if finding.seconds is not None and run.ending is Ending.STOPPED:
        headline += f" (proven in {finding.seconds:.1f} s)"
    elif finding.seconds is not None:
        stacks = thread_stacks(run)
        if run.ending is Ending.TIMEOUT:
            headline += f" (no progress for {finding.seconds:g} s)"

    tables = [table_of(section, finding, run) for section in finding.sections]
    caveats = [remark_text(remark, run) for remark in (*finding.remarks, *finding.doubts)]
    return Verdict(
        finding.kind,
        headline,
        finding.culprits,
        sections=(*quoted, *tables),
        details=(*details, *tracebacks),
        notes=(*notes, *filter(None, caveats), *circumstances),
        advice=advice,
        stacks=stacks,
        cycle=finding.cycle,
        proven=finding.proven,
        fatal=finding.fatal,
    )


def _circumstances(run: Run) -> list[str]:
    """Return what a reader must know before trusting the verdict."""
    struck: dict[str, list[int]] = defaultdict(list)
    hosts: dict[str, list[int]] = defaultdict(list)
    for log in run.ranks:
        for fault in log.injected:
            struck[fault].append(log.rank)
        if log.host:
            hosts[log.host].append(log.rank)
    notes = [f"Injected on {ranks_text(ranks)}: {fault}." for fault, ranks in struck.items()]
    if len(hosts) > 1:
        placed = [f"{ranks_text(ranks)} on {host}" for host, ranks in hosts.items()]
        notes.append(f"Hosts: {shortened(placed, '; ')}.")
    if run.simulated:
        notes.append(f"Simulated: rank 0 of {run.size} ran alone, without weights.")
    if run.virtual:
        notes.append(f"This ran on {cards_text(run)}.")
    if run.weightless:
        notes += filter(None, [SKIPPED_CHECKS, peaks_text(run)])
    if run.reused:
        notes.append(REUSED)
    return [*notes, *evidence_notes(run)]


def evidence_notes(run: Run) -> list[str]:
    """Return what was noticed about the run's files, whatever the verdict."""
    return [remark_text(remark, run) for remark in run.evidence.remarks]
