"""`--dist-repeat` and `--dist-arm`: runs a world many times, and under other variables."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pytest

from ..._launch.outcome import Outcome
from ..._model.errors import InputError
from ..._model.run import Ending
from ..._model.spec import TRIAL_VARIABLE, WorldSpec
from ..._model.text import shown_value
from ..._search.rates import Tally, rates
from ..options import BASELINE, Arm, Settings


class Experiment:
    """One test's tallies, over all of its worlds."""

    def __init__(self, settings: Settings) -> None:
        self._repeat = settings.repeat
        self._arms = (Arm(BASELINE, {}), *settings.arms)
        self._tallies = [Tally(arm.name) for arm in self._arms]

    def run(self, spec: WorldSpec, launch: Callable[[WorldSpec], Outcome]) -> Outcome:
        """The baseline's first failure, or else its last pass.

        The arms take turns, with the same seeds, so that a drifting machine affects all alike.
        Forks of one template share its addresses and hash seed, so each repeat has its own.
        """
        decisive: Outcome | None = None
        for seed in range(spec.seed, spec.seed + self._repeat):
            trial = {TRIAL_VARIABLE: str(seed)} if self._repeat > 1 else {}
            for arm, tally in zip(self._arms, self._tallies, strict=True):
                outcome = launch(replace(spec, seed=seed, env={**spec.env, **trial, **arm.env}))
                if arm.name == BASELINE and not (decisive and decisive.errors):
                    decisive = outcome
                assert decisive is not None
                if outcome.run.ending is Ending.DEADLINE:
                    return decisive if decisive.errors else outcome
                if outcome.way_out and outcome is decisive:
                    return outcome  # A skip is no trial.
                if outcome.way_out and arm.name != BASELINE and outcome.way_out.verb != "reject":
                    tally.skips += 1
                elif not outcome.way_out:
                    _check_variables(arm, outcome)
                    tally.count(seed, outcome.errors)
                before = {**os.environ, **spec.env}
                tally.same_as_baseline = bool(arm.env) and arm.env.items() <= before.items()
        assert decisive is not None
        return decisive

    def results(self) -> list[dict[str, Any]]:
        """Nothing, unless an experiment was asked for."""
        wanted = self._repeat > 1 or len(self._arms) > 1
        return rates(*self._tallies) if wanted and self._tallies[0].runs else []


def _check_variables(arm: Arm, outcome: Outcome) -> None:
    """An intervention that never ran would look like one that changed nothing."""
    for log in outcome.run.ranks:
        for name, value in arm.env.items():
            wanted, had = shown_value(name, value), log.environment.get(f"env {name}")
            if log.environment and had != wanted:
                raise InputError(
                    f"the arm {arm.name!r} did not take effect: rank {log.rank} had {name}={had},"
                    f" not {wanted}. Something in the test or its imports sets that variable"
                )


class ExperimentSummary:
    def __init__(self) -> None:
        self._results: dict[str, list[dict[str, Any]]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if repeats := getattr(report, "dist_entry", {}).get("repeats"):
            self._results[report.nodeid] = repeats

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._results:
            terminalreporter.section("repeated runs")
        for nodeid, repeats in self._results.items():
            terminalreporter.line(nodeid)
            for arm in repeats:
                terminalreporter.line(f"  {arm['summary']}", red=bool(arm["failures"]))
