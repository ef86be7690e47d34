"""What the trials of a user's script share: how one is judged, and its reproducer."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from .._launch.outcome import Outcome
from .._launch.results import require_group
from .._rank.bodies import Program
from .._reproduce.confirm import Reproducer
from .._reproduce.script import ScriptRepro, write_script_tests
from .._storage.journal import TrialRecord
from .runner import FailedTrial, Trial, judge_by_findings


def judge_script(trial: Trial, outcome: Outcome) -> TrialRecord:
    """Judge a script by its findings, and raise `InputError` if nothing in it could be checked."""
    require_group(outcome)
    return judge_by_findings(trial, outcome)


def write_script_reproducers(failures: Sequence[FailedTrial], folder: Path) -> list[Reproducer]:
    """Write and confirm a test for each failure, which runs the script in the same world."""
    repros = []
    for failure in failures:
        program = failure.trial.job.body
        assert isinstance(program, Program)
        repros.append(
            ScriptRepro(program, failure.trial.spec, failure.symptom, failure.environment)
        )
    return write_script_tests(repros, folder)
