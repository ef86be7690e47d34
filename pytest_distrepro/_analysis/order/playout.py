"""Works out which steps can ever happen, given what each one needs.

    playout.all_of("rank 0's call ends", ["rank 0 starts it", "rank 1 starts it"])
    playout.all_of("rank 1 starts it", ["rank 1 acts"])
    playout.any_of("rank 1 acts", ["rank 0's call ends"])

A step that is never defined has already happened, as "rank 0 starts it" has here. The other three
each need the next, so none of them ever happens. The time that it takes to find this out is in
proportion to the number of needs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import cached_property

Step = Hashable  # Any value that names something which may happen.

DONE: Step = "done"
NEVER: Step = "never"


class Playout:
    """A graph of steps and their needs. Define all the steps first, and then ask `happens`.

    Only a step's first definition counts, so several callers can define the same step. The `needs`
    of a later definition are not even iterated over, which callers rely on to stay fast.
    """

    def __init__(self) -> None:
        self._lacking: dict[Step, int] = {NEVER: 1}  # How many more of its needs must be met.
        self._needed_by: dict[Step, list[Step]] = defaultdict(list)

    def all_of(self, step: Step, needs: Iterable[Step]) -> Step:
        """Define a step that happens once all of its needs have, and return it."""
        if step not in self._lacking:
            self._lacking[step] = self._add_needs(step, needs)
        return step

    def any_of(self, step: Step, needs: Iterable[Step]) -> Step:
        """Define a step that happens once one of its needs has, and return it.

        With no needs at all, it never happens.
        """
        if step not in self._lacking:
            self._add_needs(step, needs)
            self._lacking[step] = 1
        return step

    def happens(self, step: Step) -> bool:
        """Return whether the step can ever happen. No step may be defined after this."""
        return self._lacking_in_the_end.get(step, 0) <= 0

    def _add_needs(self, step: Step, needs: Iterable[Step]) -> int:
        """Note what the step needs, and return how many needs those are."""
        count = 0
        for need in needs:
            self._needed_by[need].append(step)
            count += 1
        return count

    @cached_property
    def _lacking_in_the_end(self) -> dict[Step, int]:
        """Let every step happen that can, and return how many needs each step still lacks."""
        lacking = self._lacking
        happened = [step for step in self._needed_by if not lacking.get(step)]
        while happened:
            for step in self._needed_by.get(happened.pop(), ()):
                lacking[step] -= 1
                if lacking[step] == 0:
                    happened.append(step)
        return lacking
