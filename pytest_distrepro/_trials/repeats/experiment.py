"""Proposes the trials of `--dist-repeat`, `--dist-arm` and `run --repeat`, and counts them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..._launch.forkserver.messages import Job
from ..._launch.outcome import Outcome
from ..._model.errors import InputError
from ..._model.run import Ending
from ..._model.spec import TRIAL_VARIABLE, WorldSpec
from ..._model.text import shown_value
from ..._storage.journal import TrialRecord
from ..runner import BudgetSpentError, Runner, Trial
from . import BASELINE
from .rates import Tally, rates


class Experiment:
    """Runs a program `repeat` times under each arm, and keeps a tally for each.

    An *arm* is a named set of variables. The *baseline* is the arm that changes none, and it alone
    decides whether the program passes. The tallies add up over all calls of `run`, because one
    test may start several worlds.
    """

    def __init__(self, repeat: int, arms: Mapping[str, Mapping[str, str]] | None = None) -> None:
        self._repeat = repeat
        self._arms = {BASELINE: {}, **(arms or {})}
        self._tallies = {name: Tally(name) for name in self._arms}

    def run(self, runner: Runner, job: Job, spec: WorldSpec) -> Outcome:
        """Return the outcome that stands for all: the baseline's first failure, or its last pass.

        If the baseline skips or the test's time runs out, the experiment ends there. That outcome
        is then returned, unless the baseline has already failed.
        """
        failure: Outcome | None = None
        latest: Outcome | None = None
        with suppress(BudgetSpentError):
            for arm, trial in self._trials(job, spec):
                record, outcome = runner.run(trial)
                is_out_of_time = outcome.run.ending is Ending.DEADLINE
                if arm == BASELINE and outcome.way_out and not failure:
                    return outcome
                if arm == BASELINE or is_out_of_time:
                    latest = outcome
                if arm == BASELINE and record.failed and not failure:
                    failure = outcome
                if not is_out_of_time:
                    self._count(arm, spec, record, outcome)
        decisive = failure or latest
        assert decisive is not None
        return decisive

    def _trials(self, job: Job, spec: WorldSpec) -> Iterator[tuple[str, Trial]]:
        """Let the arms take turns with the same seeds, so a drifting machine affects all alike."""
        for seed in range(spec.seed, spec.seed + self._repeat):
            env = dict(spec.env)
            if self._repeat > 1:
                # Forks of one template share its addresses and its hash seed. This variable gives
                # each repeat its own templates, which makes the repeats independent.
                env[TRIAL_VARIABLE] = str(seed)
            for arm, variables in self._arms.items():
                subject = f"seed {seed}" if arm == BASELINE else f"seed {seed} under {arm}"
                yield arm, Trial(subject, job, replace(spec, seed=seed, env={**env, **variables}))

    def _count(self, arm: str, spec: WorldSpec, record: TrialRecord, outcome: Outcome) -> None:
        tally, variables = self._tallies[arm], self._arms[arm]
        if not outcome.way_out:
            _check_variables(arm, variables, outcome)
            tally.count(outcome.spec.seed, record)
        elif arm != BASELINE and outcome.way_out.verb != "reject":
            tally.skips += 1
        baseline_variables = {**os.environ, **spec.env}
        tally.same_as_baseline = bool(variables) and variables.items() <= baseline_variables.items()

    def results(self, seed_option: str = "--dist-seed") -> list[dict[str, Any]]:
        """Return each arm's failure rate, or nothing if neither repeats nor arms were asked for.

        The summaries tell the user to pass a failing seed with `seed_option`.
        """
        is_wanted = self._repeat > 1 or len(self._arms) > 1
        if not is_wanted or not self._tallies[BASELINE].runs:
            return []
        return rates(*self._tallies.values(), seed_option=seed_option)


def _check_variables(arm: str, variables: Mapping[str, str], outcome: Outcome) -> None:
    """Refuse an arm whose variables the ranks did not have, as it would seem to change nothing."""
    for log in outcome.run.ranks:
        for name, value in variables.items():
            wanted = shown_value(name, value)
            had = log.environment.get(f"env {name}")
            if log.environment and had != wanted:
                raise InputError(
                    f"the arm {arm!r} did not take effect: rank {log.rank} had {name}={had},"
                    f" not {wanted}. Something in the test or its imports sets that variable"
                )
