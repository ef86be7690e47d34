"""One run's logs, with the means to read their arrays."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy

from ..._model.training import Array, Load, Part, Summand, TrainingLog, Update


@dataclass(frozen=True)
class Side:
    """One of the two runs that are compared."""

    logs: list[TrainingLog]  # By rank.
    load: Load

    @cached_property
    def steps(self) -> int:
        """Return how many steps were recorded by all the ranks that step."""
        counts = [sum(bool(step.updates) for step in log.steps) for log in self.logs]
        return min(filter(None, counts), default=0)

    @cached_property
    def trained(self) -> list[set[int]]:
        return [log.trained() for log in self.logs]

    @property
    def rounding(self) -> float:
        return max(log.rounding for log in self.logs)

    def parts(self) -> Iterator[tuple[int, Part]]:
        """Yield each rank with each of its parts that could be read."""
        for rank, log in enumerate(self.logs):
            for part in log.parts.values():
                if part.start:
                    yield rank, part

    def start(self, part: Part) -> Array:
        assert part.start is not None
        return self.load(part.start)

    def update(self, rank: int, part: Part, step: int) -> Update | None:
        steps = self.logs[rank].steps
        return steps[step].updates.get(part.number) if step < len(steps) else None

    def gradient(self, rank: int, part: Part, step: int) -> Array:
        """Return the gradient that the optimizer saw. If it saw none, that counts as zeros."""
        update = self.update(rank, part, step)
        if update is None or update.gradient is None:
            return numpy.zeros(part.size, numpy.float32)
        if isinstance(update.gradient, str):
            return self.load(update.gradient)
        assert part.box is not None
        return part.box.take(self._added_up(part, step, update.gradient))

    def _added_up(self, part: Part, step: int, own: Summand) -> Array:
        whole = numpy.zeros(numpy.prod(part.shape, dtype=int))
        for rank in own.ranks:
            for other in self.logs[rank].parts.values():
                update = self.update(rank, other, step) if other.names == part.names else None
                if update and isinstance(summand := update.gradient, Summand):
                    view = summand.box.view(whole)
                    view += summand.weight * self.load(summand.array).reshape(view.shape)
        return whole

    def arrays(self) -> set[str]:
        return set().union(*(log.arrays() for log in self.logs))
