"""Proposes the reruns of a parity check, and stops as soon as they show agreement.

Each rerun ends after the last step that is compared, and its writes to files are thrown away:

1. N ranks, which record their weights and gradients.
2. One rank, as the program runs by itself. This is all that most float32 programs need.
3. One rank again, given the N ranks' samples, and their weights at each step.
4. The same with a little noise in the weights, up to twice, to measure the tolerances.
"""

from __future__ import annotations

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from ..._analysis.parity.comparing import Comparer
from ..._analysis.parity.sides import Side
from ..._launch.forkserver.messages import Job
from ..._launch.outcome import Outcome
from ..._model.findings import WARNINGS, Kind
from ..._model.parity import Comparison, Obstacle
from ..._model.spec import WorldSpec
from ..._model.training import Guide, TrainingLog
from ..._rank.interventions.training import TOPIC, RecordTraining
from ..._storage.arrays import ArrayFolder
from ..runner import Launch, Runner, Trial

_NOISY_RUNS = 2


@dataclass
class _NotComparableError(Exception):
    obstacle: Obstacle
    detail: str = ""


def compare_with_one_rank(launch: Launch, spec: WorldSpec, job: Job) -> Comparison:
    try:
        if spec.semantics.simulated or spec.weightless:
            raise _NotComparableError(Obstacle.NO_VALUES)
        if spec.size == 1:
            raise _NotComparableError(Obstacle.ONLY_ONE_RANK)
        with tempfile.TemporaryDirectory(prefix="distrepro-parity-") as folder:
            arrays = ArrayFolder(Path(folder).resolve())
            comparison = _compare(_Reruns(Runner(launch), job, spec, arrays))
    except _NotComparableError as error:
        comparison = Comparison(obstacle=error.obstacle, detail=error.detail)
    comparison.is_required = spec.parity == "required"
    return comparison


def _compare(reruns: _Reruns) -> Comparison:
    many = reruns.on_all_ranks()
    comparer = Comparer(many, reruns.on_one_rank(Guide(), many), Guide())
    comparison = comparer.comparison()
    if _is_whole_agreement(comparison):
        return comparison

    guide, is_guessed = comparer.guide_to_same_experiment(), comparer.pairing.is_guessed
    reruns.forget(comparer.one, kept=[many])
    comparer = Comparer(many, reruns.on_one_rank(guide, many), guide, is_guessed=is_guessed)
    comparison = comparer.comparison()
    for _ in range(_NOISY_RUNS):
        if not comparison.first_mismatch():
            break
        noisy = reruns.on_one_rank(comparer.noisy_guide(), many)
        comparer.add_noise(noisy)
        reruns.forget(noisy, kept=[many, comparer.one])
        comparison = comparer.comparison()
    return comparison


def _is_whole_agreement(comparison: Comparison) -> bool:
    return not (comparison.first_mismatch() or comparison.obstacle or comparison.unpaired)


class _Reruns:
    def __init__(self, runner: Runner, job: Job, spec: WorldSpec, folder: ArrayFolder) -> None:
        self._runner, self._job, self._folder = runner, job, folder
        self._spec = replace(
            spec,
            faults=(),
            jitter=0,
            unchecked=spec.unchecked | WARNINGS | {Kind.STREAM_RACE},
            scratch=True,
            kept_folder=folder.path,
            parity="off",
        )
        self._alone = replace(self._spec, size=1)

    def on_all_ranks(self) -> Side:
        side, outcome = self._record(self._spec, RecordTraining(self._folder, Guide()))
        if len({log.host for log in outcome.run.ranks}) > 1:
            raise _NotComparableError(Obstacle.SEVERAL_NODES)
        if not side.steps:
            if not outcome.errors:
                raise _NotComparableError(Obstacle.NO_STEP)
            raise _NotComparableError(Obstacle.RERUN_FAILED, _failure_of(outcome))
        return side

    def on_one_rank(self, guide: Guide, many: Side) -> Side:
        recording = RecordTraining(self._folder, guide, many.steps)
        side, outcome = self._record(self._alone, recording)
        if not side.steps and self._spec.virtual and guide == Guide():
            # Some programs size their world by the cards that they see, and others insist on two.
            self._alone = replace(self._alone, spare_cards=self._spec.size - 1)
            side, outcome = self._record(self._alone, recording)
        if not side.steps and guide.arguments:  # They do not fit the targets that it has itself.
            raise _NotComparableError(Obstacle.OTHER_SAMPLES)
        if not side.steps:
            raise _NotComparableError(Obstacle.ONE_RANK_FAILED, _failure_of(outcome))
        return side

    def _record(self, spec: WorldSpec, recording: RecordTraining) -> tuple[Side, Outcome]:
        trial = Trial(f"parity on {spec.size}", self._job, spec, (recording,))
        _, outcome = self._runner.run(trial)
        latest = dict(outcome.noted(TOPIC))
        logs = [latest.get(rank, TrainingLog()) for rank in range(spec.size)]
        return Side(logs, self._folder.load), outcome

    def forget(self, side: Side, kept: list[Side]) -> None:
        """Free the disk of a run's arrays, except those that other runs have too."""
        self._folder.remove(side.arrays().difference(*(each.arrays() for each in kept)))


def _failure_of(outcome: Outcome) -> str:
    """Return why a rerun took no step. A program that merely exits may have printed its reason."""
    if outcome.errors:
        return outcome.errors[0].headline
    if outcome.way_out:
        return outcome.way_out.message
    return outcome.run.ranks[0].stdout.strip().rpartition("\n")[2]
