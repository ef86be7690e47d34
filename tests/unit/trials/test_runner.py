"""The runner of trials and the repeats, with made-up outcomes in place of worlds."""

from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_distrepro._launch.forkserver.messages import Job
from pytest_distrepro._launch.outcome import Outcome
from pytest_distrepro._model.run import Ending, Failure, RankLog, Run
from pytest_distrepro._model.spec import WorldSpec
from pytest_distrepro._reproduce.confirm import Symptom
from pytest_distrepro._storage.journal import Journal
from pytest_distrepro._trials.repeats.experiment import Experiment
from pytest_distrepro._trials.runner import Budget, BudgetSpentError, Runner, Trial, record_of

SPEC = WorldSpec(2)
JOB = Job(print)
SYMPTOMS = {
    "late": Symptom("stall", "rank 1 is late"),
    "later": Symptom("stall", "rank 0 is late"),
    "key": Symptom("rank_error", "KeyError: 1", "KeyError"),
    "value": Symptom("rank_error", "ValueError: 1", "ValueError"),
    "sizes": Symptom("collective_mismatch", "sizes differ"),
}


def world(spec, job, ending=Ending.FINISHED, failure=None):
    log = RankLog(0, failure=failure)
    return Outcome(spec, Run([log], ending=ending), [], [], 0)


def judge_by_subject(trial, outcome):
    return record_of(trial, outcome, SYMPTOMS.get(trial.subject))


def trial(subject):
    return Trial(subject, JOB, SPEC)


def test_failures_are_grouped_by_kind_and_exception_and_each_gets_one_reproducer():
    runner = Runner(world, judge=judge_by_subject)
    results = [runner.run(trial(subject))[0].result for subject in ("fine", *SYMPTOMS)]
    assert results == ["pass", "hang", "hang", "crash", "crash", "mismatch"]

    def write(failures, folder):
        return [(failure.trial.subject, failure.symptom) for failure in failures]

    assert dict(runner.reproduce(write, Path())).keys() == SYMPTOMS.keys() - {"later"}
    runner.prefer("later", ("stall", ""))
    assert runner.reproduce(write, Path())[0] == ("later", SYMPTOMS["later"])


def test_a_budget_of_runs_counts_worlds_and_not_recalled_records(tmp_path):
    def ask(subjects):
        journal = Journal(tmp_path, "question", seed=1)
        runner = Runner(world, judge=judge_by_subject, budget=Budget(runs=2), journal=journal)
        with pytest.raises(BudgetSpentError):  # noqa: PT012
            for subject in subjects:
                runner.recall_or_run(trial(subject))
        return runner

    subjects = ["late", "late", "key", "fine", "value"]
    assert list(ask(subjects).records) == ["late"]
    resumed = ask(subjects)
    assert [len(records) for records in resumed.records.values()] == [2, 1, 1]
    assert (resumed.runs, len(resumed.failures)) == (2, 2)


def test_progress_counts_the_planned_subjects_and_the_latest_bug():
    shown = []
    runner = Runner(world, judge=judge_by_subject, progress=lambda _, now: shown.append(now()))
    runner.planned = ["fine", "late"]
    for subject in ("fine", "key", "late"):
        runner.run(trial(subject))
    assert shown == [(1, 0), (1, 1), (2, 2)]


@dataclass(frozen=True)
class Bracket:
    name: str

    @contextmanager
    def applied_to(self, rank):
        rank.append(f"enter {self.name}")
        try:
            yield
        finally:
            rank.append(f"exit {self.name}")


def test_interventions_are_in_force_around_the_body_even_if_it_raises():
    steps = []

    def body(rank):
        rank.append("body")
        raise KeyError

    def launch(spec, job):
        with pytest.raises(KeyError):
            job.body(steps)
        return world(spec, job)

    Runner(launch).run(Trial("both", Job(body), SPEC, (Bracket("a"), Bracket("b"))))
    assert steps == ["enter a", "enter b", "body", "exit b", "exit a"]


@pytest.mark.parametrize(("failing_seed", "decisive_seed"), [(None, 2), (0, 0)])
def test_repeats_end_with_the_tests_time_and_keep_an_earlier_failure(failing_seed, decisive_seed):
    def launch(spec, job):
        return world(spec, job, Ending.DEADLINE if spec.seed == 2 else Ending.FINISHED)

    def judge(trial, outcome):
        is_failing = trial.spec.seed == failing_seed
        return record_of(trial, outcome, SYMPTOMS["late"] if is_failing else None)

    experiment, runner = Experiment(9), Runner(launch, judge=judge)
    assert experiment.run(runner, JOB, SPEC).spec.seed == decisive_seed
    assert (runner.runs, experiment.results()[0]["runs"]) == (3, 2)


def test_a_baseline_that_skips_is_not_repeated():
    skip = Failure("Skipped", "no data", "skip")
    experiment, runner = Experiment(9), Runner(lambda spec, job: world(spec, job, failure=skip))
    assert experiment.run(runner, JOB, SPEC).way_out == skip
    assert (runner.runs, experiment.results()) == (1, [])
