"""What the trials of a user's script share: its imports, how it is judged, and its reproducer."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from .._launch.outcome import Outcome
from .._launch.results import require_group
from .._rank.bodies import Module, Program
from .._rank.imports import Imports
from .._reproduce.confirm import Reproducer
from .._reproduce.script import ScriptRepro, write_script_tests
from .._storage.journal import TrialRecord
from .runner import FailedTrial, Trial, judge_by_findings


def main_file(program: Program) -> Path:
    """Return the file that runs as `__main__`. A module is looked for in the current folder."""
    path = Path(*program.name.split(".")) if isinstance(program, Module) else program.path
    if path.is_dir():
        return path / "__main__.py"
    if isinstance(program, Module):
        return path.with_suffix(".py")
    return path


def imports_of(program: Program) -> Imports:
    """Return the preload that does a program's imports once, for all of its trials."""
    if isinstance(program, Module):
        return Imports(Path.cwd(), program.name)
    file = main_file(program)
    return Imports(file.resolve().parent, file.absolute())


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
