"""The one runner of trials.

A feature that runs a program many times proposes `Trial`s, and reads what came of them:

    runner = Runner(quietly(launcher), budget=Budget(runs=20), progress=log_progress)
    with suppress(BudgetSpentError):
        for size in (2, 3, 4):
            record, outcome = runner.run(Trial(f"{size} ranks", job, replace(spec, size=size)))
    runner.reproduce(write_script_reproducers, folder)

The runner keeps to the budget, shows progress, saves each result in the journal, groups the
failures into bugs, and has a reproducer written for each bug.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from .._launch.forkserver.messages import Job
from .._launch.launcher import Launcher
from .._launch.outcome import Outcome
from .._model.findings import DEADLOCKS, STALLS, Kind
from .._model.run import Ending
from .._model.spec import WorldSpec
from .._rank.interventions import Intervened, Intervention
from .._reproduce.confirm import Reproducer, Symptom
from .._storage.journal import NOT_RUN, Bug, Journal, Result, TrialRecord


@dataclass(frozen=True)
class Trial:
    """One run of a program: its job, the world that runs it, and what is done to its ranks.

    The `subject` is what the trial asks about, such as a configuration or a seed. Trials with
    equal subjects ask the same question again. Its `str` names it in the journal and the progress.
    """

    subject: Hashable
    job: Job
    spec: WorldSpec
    interventions: tuple[Intervention, ...] = ()


class FailedTrial(NamedTuple):
    """A trial that failed, with all that its reproducer has to tell."""

    trial: Trial
    record: TrialRecord
    environment: Mapping[str, str]  # The versions and variables that rank 0 reported.

    @property
    def symptom(self) -> Symptom:
        return Symptom(self.record.kind, self.record.message, self.record.exception or "")


class Budget(NamedTuple):
    """When to start no more worlds. Results that come from the journal are free.

    The first world always runs, so that a command which is repeated always gets further.
    """

    seconds: float = math.inf  # Counted from the start of the first world.
    runs: float = math.inf


class BudgetSpentError(Exception):
    """A trial was not run, because the budget or the test's own time limit is used up."""


class RunnerProgress(NamedTuple):
    """How far a runner has come."""

    subjects: int  # How many have a result. If any are planned, only those count.
    bugs: int


Launch = Callable[[WorldSpec, Job], Outcome]
Judge = Callable[[Trial, Outcome], TrialRecord]
ShowProgress = Callable[[TrialRecord, Callable[[], RunnerProgress]], None]
WriteReproducers = Callable[[Sequence[FailedTrial], Path], list[Reproducer]]

_UNLIMITED = Budget()
_RESULTS: dict[str, Result] = {
    Kind.UNIT_IMBALANCE: "imbalanced",
    Kind.RANK_ERROR: "crash",
    Kind.RANK_CRASH: "crash",
    Kind.LATENT_HANG: "hang",
    **dict.fromkeys(DEADLOCKS | STALLS, "hang"),
}


def quietly(launcher: Launcher) -> Launch:
    """Return a way to launch worlds whose output is kept in their outcome, and not printed."""

    def launch(spec: WorldSpec, job: Job) -> Outcome:
        return launcher.run(spec, job, echo=lambda *_: None)

    return launch


def judge_by_findings(trial: Trial, outcome: Outcome) -> TrialRecord:
    """Judge a trial as a test is judged. One that skipped itself counts as not run."""
    if outcome.way_out:
        return record_of_refusal(trial, outcome.way_out.message)
    symptom = Symptom.of(outcome) if outcome.errors else None
    return record_of(trial, outcome, symptom)


def record_of(trial: Trial, outcome: Outcome, symptom: Symptom | None) -> TrialRecord:
    """Return the record of a trial that failed with this symptom, or that passed without one."""
    subject = str(trial.subject)
    injected = any(log.injected for log in outcome.run.ranks)
    warnings = _warning_kinds(outcome)
    if symptom is None:
        return TrialRecord(subject, "pass", injected=injected, warnings=warnings)
    return TrialRecord(
        subject,
        _RESULTS.get(symptom.kind, "mismatch"),  # Any other finding is a disagreement of ranks.
        kind=symptom.kind,
        message=_encodable(symptom.message),
        injected=injected,
        exception=symptom.exception,
        warnings=warnings,
    )


def _warning_kinds(outcome: Outcome) -> tuple[str, ...]:
    kinds = []
    for verdict in outcome.verdicts:
        if verdict.severity == "warning" and verdict.kind.value not in kinds:
            kinds.append(verdict.kind.value)
    return tuple(kinds)


def record_of_refusal(trial: Trial, reason: str) -> TrialRecord:
    """Return the record of a trial that never got to test its subject."""
    return TrialRecord(str(trial.subject), NOT_RUN, message=_encodable(reason))


def _encodable(text: str) -> str:
    """Replace lone surrogates, which cannot be written to the journal as UTF-8."""
    return text.encode(errors="replace").decode()


class Runner:
    """Runs trials one after another, and remembers what came of them.

    `records` has each subject's records, oldest first. `failures` has one trial for each bug:
    the first that showed it, unless `prefer` has named another. A feature that knows its subjects
    in advance lists them in `planned`, and progress is then counted against those.

    No `Outcome` is kept, since each holds all the calls of all its ranks.
    """

    def __init__(
        self,
        launch: Launch,
        *,
        judge: Judge = judge_by_findings,
        budget: Budget = _UNLIMITED,
        journal: Journal | None = None,
        progress: ShowProgress | None = None,
    ) -> None:
        self.records: dict[Hashable, list[TrialRecord]] = {}
        self.failures: dict[Bug, FailedTrial] = {}
        self.planned: list[Hashable] = []
        self.runs = 0  # How many worlds have run to a result.
        self._launch = launch
        self._judge = judge
        self._budget = budget
        self._journal = journal
        self._progress = progress
        self._deadline = math.inf
        self._first_failures: dict[tuple[Hashable, Bug], FailedTrial] = {}
        self._saved: dict[str, deque[TrialRecord]] = defaultdict(deque)
        if journal:
            for record in journal.earlier:
                self._saved[record.subject].append(record)

    def run(self, trial: Trial) -> tuple[TrialRecord, Outcome]:
        """Run a trial on a new world, or raise `BudgetSpentError`."""
        started = time.monotonic()
        if self.runs and (started > self._deadline or self.runs >= self._budget.runs):
            raise BudgetSpentError

        job = trial.job
        if trial.interventions:
            job = replace(job, body=Intervened(job.body, trial.interventions))
        outcome = self._launch(trial.spec, job)
        record = self._judge(trial, outcome)

        self.runs += 1
        self._deadline = min(self._deadline, started + self._budget.seconds)
        if outcome.run.ending is Ending.DEADLINE:
            self._deadline = -math.inf
        environment = outcome.run.ranks[0].environment
        if self._journal:
            self._journal.add(record, environment)
        self._remember(trial, record, environment)
        if self._progress:
            self._progress(record, self.standing)
        return record, outcome

    def add(self, trial: Trial, outcome: Outcome) -> None:
        """Take in an outcome that a feature has worked out from several trials of its own."""
        self._remember(trial, self._judge(trial, outcome), outcome.run.ranks[0].environment)

    def recall_or_run(self, trial: Trial) -> TrialRecord:
        """Take the trial's next record from the journal, and run it only if there is none.

        A feature that proposes the same trials whenever it gets the same records needs no state
        of its own to resume. It simply starts again.
        """
        saved = self._saved.get(str(trial.subject))
        if self._journal and saved:
            record = saved.popleft()
            self._remember(trial, record, self._journal.environment)
            return record
        record, _ = self.run(trial)
        return record

    def _remember(self, trial: Trial, record: TrialRecord, environment: Mapping[str, str]) -> None:
        self.records.setdefault(trial.subject, []).append(record)
        if record.failed:
            failed = FailedTrial(trial, record, environment)
            self.failures.setdefault(record.bug, failed)
            self._first_failures.setdefault((trial.subject, record.bug), failed)

    def prefer(self, subject: Hashable, bug: Bug) -> None:
        """Let a subject that has shown a bug stand for it, in the report and the reproducer."""
        self.failures[bug] = self._first_failures[subject, bug]

    def standing(self) -> RunnerProgress:
        done = sum(subject in self.records for subject in self.planned or self.records)
        return RunnerProgress(done, len(self.failures))

    def reproduce(self, write: WriteReproducers, folder: Path) -> list[Reproducer]:
        """Write a regression test for each bug, and run each once to confirm it."""
        if not self.failures:
            return []
        return write(list(self.failures.values()), folder)
