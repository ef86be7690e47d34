"""Holds the run on N ranks against one run on one rank, and sums that up as a `Comparison`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..._model.parity import Adjustment, Comparison, Obstacle, StepLines
from ..._model.training import Guide, Part
from . import samples
from .distances import measure
from .pairing import pair, pair_with_itself
from .sides import Side
from .tolerances import Measured, is_too_noisy, judge, noise_for

_NEARLY_ALL = 0.99


class Comparer:
    """`guide` is what the one rank was given. Each added noisy run widens the tolerances."""

    def __init__(self, many: Side, one: Side, guide: Guide, *, is_guessed: bool = False) -> None:
        """`is_guessed` says that the guide only assumed how the N ranks' weights join."""
        self.many, self.one, self._guide = many, one, guide
        self._is_guessed = is_guessed
        self._rounding = max(many.rounding, one.rounding)
        self._noises: list[Measured] = []
        self.pairing = pair(many, one)
        self._measured = measure(many, one, self.pairing, self._rounding)

    def guide_to_same_experiment(self) -> Guide:
        """Return what gives the one rank the N ranks' samples, and their weights at each step."""
        copies = self.pairing.copies(self.many, self.many.steps)
        return replace(samples.feeding(self.many, self.one), copies=copies)

    def noisy_guide(self) -> Guide:
        return replace(self._guide, noise=noise_for(self._rounding), noise_seed=len(self._noises))

    def add_noise(self, noisy: Side) -> None:
        """Take in a run that followed `noisy_guide`."""
        self._noises.append(measure(noisy, self.one, pair_with_itself(self.one), self._rounding))

    def comparison(self) -> Comparison:
        """Compare what the optimizers saw. If that agrees, compare what was clipped to give it.

        Clipping makes all long gradients equally long, and so hides an error of scale until the
        training has gone on for long enough to make them short.
        """
        seen = self._comparison_of(self._measured, self._noises)
        if seen.first_mismatch():
            return seen
        noises = list(map(_before_clipping, self._noises))
        unclipped = self._comparison_of(_before_clipping(self._measured), noises)
        if not unclipped.first_mismatch():
            return seen
        unclipped.adjustments.insert(0, Adjustment.BEFORE_CLIPPING)
        return unclipped

    def _comparison_of(self, measured: Measured, noises: list[Measured]) -> Comparison:
        judged = judge(measured, noises, self._rounding)
        in_order = sorted(judged, key=lambda number: _order(self._measured[number].whole))
        for number, parameter in judged.items():
            parameter.untied_from = self._untied_from(self._measured[number].whole)
        result = Comparison(
            steps=min(self.many.steps, self.one.steps),
            parameters=[judged[number] for number in in_order],
            trained=sum(each.whole.size for each in self._measured.values()) + self._unread(),
            unpaired=list(dict.fromkeys(self._unpaired())),
            noisy=[each.name for each in judged.values() if is_too_noisy(each)],
            adjustments=list(self._adjustments()),
        )
        self._apply_obstacles(result)
        if mismatch := result.first_mismatch():
            self._describe(mismatch.step - 1, result)
        return result

    def _apply_obstacles(self, result: Comparison) -> None:
        """Leave out the steps from the first that differs for a reason that is not a fault."""
        gradients = (step for each in self._measured.values() for step in each.steps["gradient"])
        updates = (step for each in self._measured.values() for step in each.steps["update"])
        mismatch = result.first_mismatch()
        if not result.parameters and self._measured:
            result.steps, result.obstacle = 0, Obstacle.OTHER_WEIGHTS
        elif not any(step.ours or step.theirs for step in (*gradients, *updates)):
            result.steps, result.obstacle = 0, Obstacle.NO_GRADIENTS
        elif mismatch and not self._has_same_start():
            result.steps, result.obstacle = 0, Obstacle.OTHER_WEIGHTS
        elif mismatch and (obstacle := self._obstacle_by(mismatch.step)):
            result.steps, result.obstacle = mismatch.step - 1, obstacle

    def _has_same_start(self) -> bool:
        """A wrong guess at how shards join makes another model, which has another loss."""
        if self._is_guessed and not samples.losses_agree(0, self.many, self.one):
            return False
        return self.pairing.has_same_start

    def _obstacle_by(self, steps: int) -> Obstacle | None:
        if self._guide.arguments and not self._has_had_the_targets(steps):
            return Obstacle.OTHER_SAMPLES
        if self._guide.epochs:  # If the one rank was fed too much, only the next step lacks any.
            steps = min(steps + 1, self.many.steps, self.one.steps)
        obstacles = (samples.obstacle_at(step, self.many, self.one) for step in range(steps))
        return next(filter(None, obstacles), None)

    def _has_had_the_targets(self, steps: int) -> bool:
        """Return whether the arguments that the one rank was given were all that the loss needs."""
        return all(samples.losses_agree(step, self.many, self.one) for step in range(steps))

    def _unreadable(self) -> list[Part]:
        parts = self.one.logs[0].parts.values()
        return [part for part in parts if part.needs_gradient and part.size and not part.start]

    def _unread(self) -> int:
        return sum(part.size for part in self._unreadable())

    def _unpaired(self) -> Iterator[str]:
        for each in self._measured.values():
            if each.size < _NEARLY_ALL * each.whole.size:
                yield each.whole.names[0]
        for part in self._unreadable():
            yield part.names[0]
        for part in self.pairing.strays:
            if part.constant is None:  # Otherwise it is padding, or its whole is named above.
                yield part.names[0]

    def _untied_from(self, whole: Part) -> str | None:
        for _, part in self.many.parts():
            if whole.names[0] in part.names:
                return next((name for name in whole.names if name not in part.names), None)
        return None

    def _adjustments(self) -> Iterator[Adjustment]:
        logs, guide = [*self.many.logs, *self.one.logs], self._guide
        copies = [copy for each in guide.copies.values() for copy in each]
        updates = [each for log in logs for step in log.steps for each in step.updates.values()]
        if any(log.had_dropout for log in logs):
            yield Adjustment.NO_DROPOUT
        if guide.epochs:
            yield Adjustment.FED_SAMPLES
        if guide.arguments:
            yield Adjustment.FED_ARGUMENTS
        if any(copy.start for copy in copies):
            yield Adjustment.COPIED_START
        if copies:
            yield Adjustment.COPIED_STEPS
        if self._noises:
            yield Adjustment.MEASURED_NOISE
        if any(update.is_reduced_later for update in updates):
            yield Adjustment.ONLY_UPDATES
        if samples.have_same_inputs(self.many):
            yield Adjustment.SAME_SAMPLES

    def _describe(self, step: int, result: Comparison) -> None:
        rates = []
        for rank, log in enumerate(self.many.logs):
            if step < len(log.steps):
                ours = log.steps[step]
                lines = StepLines(rank, ours.backward_stack, tuple(ours.calls), ours.stack)
                result.lines.append(lines)
                rates.append(ours.rates)
        result.rates = rates[0], self.one.logs[0].steps[step].rates
        result.has_batch_norm = any(log.has_batch_norm for log in self.many.logs)
        result.losses_agree = samples.losses_agree(step, self.many, self.one, closely=True)
        if not result.losses_agree and samples.losses_agree(step, self.many, self.one):
            result.losses_agree = None


def _before_clipping(measured: Measured) -> Measured:
    return {number: distances.before_clipping() for number, distances in measured.items()}


def _order(whole: Part) -> tuple[int, int]:
    return -1 if whole.position is None else whole.position, whole.number
