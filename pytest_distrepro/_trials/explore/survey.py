"""The reads that all ranks logged in one run, and which of them the ranks are sure to agree on."""

from __future__ import annotations

from collections import defaultdict

from ..._launch.outcome import Outcome
from ..._model.reads import MOST_COMPARED, TOPIC, Applied, Point, Read, Source, Step


class ReadSurvey:
    """What every rank read in one run.

    Exploring must only make changes that could really happen. If all ranks have the same values at
    a source, no rank can get another answer from it alone. So this class compares the ranks, to
    tell which sources may be changed, and on which ranks together.
    """

    def __init__(self, outcome: Outcome) -> None:
        self.run = outcome.run
        self.everyone = tuple(log.rank for log in outcome.run.ranks)
        self.steps: list[list[Step]] = [[] for _ in self.everyone]  # By rank.
        self._origins: list[dict[Point, int]] = [{} for _ in self.everyone]
        for rank, part in outcome.noted(TOPIC):
            self.steps[rank] += part.steps
            self._origins[rank] |= part.origins

        self._holders: dict[int, set[int]] = defaultdict(set)  # The ranks that have each origin.
        self._readers: dict[int, set[int]] = defaultdict(set)  # The ranks that read each origin.
        for rank in self.everyone:
            for origin in self._origins[rank].values():
                self._holders[origin].add(rank)
            for read in self.reads(rank):
                if read.origin is not None:
                    self._readers[read.origin].add(rank)

    def reads(self, rank: int) -> list[Read]:
        return [step for step in self.steps[rank] if isinstance(step, Read)]

    def applied(self, rank: int) -> list[Applied]:
        return [step for step in self.steps[rank] if isinstance(step, Applied)]

    def free_sources(self, rank: int, read: Read) -> list[Source]:
        """Return the sources by which one rank could get another answer than the others."""
        if read.origin is not None and len(self._readers[read.origin]) == len(self.everyone):
            return []
        return [source for source in read.sources if self.changing_with(rank, source.point)]

    def changing_with(self, rank: int, point: Point) -> tuple[int, ...]:
        """Return the ranks that have the same values at a source, and so can only change together.

        There are several if they load the same data, as under tensor parallelism. The result is
        empty if all ranks have these values, or if some have them at another point. It is also
        empty for a visit past `MOST_COMPARED`.
        """
        if point.visit > MOST_COMPARED:
            return ()
        origin = self._origins[rank].get(point)
        if origin is None:
            return (rank,)
        holders = sorted(self._holders[origin])
        if len(holders) == len(self.everyone):
            return ()
        if any(self._origins[holder].get(point) != origin for holder in holders):
            return ()
        return tuple(holders)

    def is_always_changed_with(self, ranks: tuple[int, ...], site: int) -> bool:
        """Return whether the same ranks would change together at every visit of a site."""
        for visit in range(1, MOST_COMPARED + 1):
            point = Point(site, visit)
            if point not in self._origins[ranks[0]]:
                break
            if self.changing_with(ranks[0], point) != ranks:
                return False
        return True
