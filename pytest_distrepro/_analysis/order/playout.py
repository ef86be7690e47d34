"""Works out which steps can ever happen, given what each one needs.

    playout.all_of("rank 0's call ends", ["rank 0 starts it", "rank 1 starts it"])
    playout.all_of("rank 1 starts it", ["rank 1 acts"])
    playout.any_of("rank 1 acts", ["rank 0's call ends"])

Nothing is said of "rank 0 starts it", so it has happened. The other three each need the next, so
none of them ever happens. It takes time in proportion to the needs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import cached_property

Step = Hashable

DONE: Step = "done"
NEVER: Step = "never"


class Playout:
    def __init__(self) -> None:
        self._lacking: dict[Step, int] = {NEVER: 1}  # How many more of its needs must be met.
        self._needed_by: dict[Step, list[Step]] = defaultdict(list)

    def all_of(self, step: Step, needs: Iterable[Step]) -> Step:
        """Only a step's first definition is read, so many callers can share one."""
        if step not in self._lacking:
            self._lacking[step] = self._add(step, needs)
        return step

    def any_of(self, step: Step, needs: Iterable[Step]) -> Step:
        if step not in self._lacking:
            self._add(step, needs)
            self._lacking[step] = 1
        return step

    def _add(self, step: Step, needs: Iterable[Step]) -> int:
        count = 0
        for need in needs:
            self._needed_by[need].append(step)
            count += 1
        return count

    def happens(self, step: Step) -> bool:
        """Ask only once every step has been added."""
        return self._played.get(step, 0) <= 0

    @cached_property
    def _played(self) -> dict[Step, int]:
        lacking = self._lacking
        happened = [step for step in self._needed_by if not lacking.get(step)]
        while happened:
            for step in self._needed_by.get(happened.pop(), ()):
                lacking[step] -= 1
                if lacking[step] == 0:
                    happened.append(step)
        return lacking
