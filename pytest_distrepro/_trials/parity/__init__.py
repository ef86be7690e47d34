"""Parity: whether a program trains the same model on N ranks as on one."""

from __future__ import annotations

from dataclasses import replace

from ..._analysis.diagnosis import diagnose
from ..._launch.forkserver.messages import Job
from ..._launch.outcome import Outcome
from ..._model.findings import WARNINGS
from ..._model.run import Ending
from ..._model.spec import WorldSpec
from ..runner import Launch


def checking_parity(launch: Launch, rerun: Launch, *, will_reproduce: bool = False) -> Launch:
    """Return a way to launch worlds that adds the comparison to those whose spec asks for it.

    The program's own run is not changed. It comes last, so the reruns see the files that it sees.
    If it does not run to its end, its own failure is all that is reported. With `will_reproduce`,
    its files are thrown away after a mismatch, so that the reproducer sees the same ones too.
    """

    def launch_and_compare(spec: WorldSpec, job: Job) -> Outcome:
        if spec.parity == "off":
            return launch(spec, job)
        from .experiment import compare_with_one_rank  # It imports numpy.

        comparison = compare_with_one_rank(rerun, spec, job)
        if will_reproduce and comparison.first_mismatch():
            spec = replace(spec, scratch=True)
        outcome = launch(spec, job)
        if not _has_ended_well(outcome):
            return outcome
        run = replace(outcome.run, parity=comparison)
        if comparison.first_mismatch():  # So its reproducer asks for the comparison.
            outcome = replace(outcome, spec=replace(outcome.spec, parity="required"))
        return replace(outcome, run=run, findings=diagnose(run))

    return launch_and_compare


def _has_ended_well(outcome: Outcome) -> bool:
    run = outcome.run
    if run.ending is not Ending.FINISHED or any(log.failure for log in run.ranks):
        return False
    return all(finding.kind in WARNINGS for finding in outcome.findings)
