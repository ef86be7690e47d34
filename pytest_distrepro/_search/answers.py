"""What a search knows so far. Asking about a case runs it, unless the answer is at hand."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Sequence

from .journal import Probe, worst
from .workload import Case

Bug = tuple[str, str]  # As `Symptom.bug`.


class OutOfTimeError(Exception):
    """The budget is spent."""


class Answers:
    """A search is a function of its seed and these answers, so it resumes by asking again."""

    def __init__(
        self,
        run: Callable[[Case], Probe],
        earlier: Iterable[Probe] = (),
        budget: float = math.inf,
    ) -> None:
        self.probes: dict[Case, list[Probe]] = {}
        self.planned: list[Case] = []
        self.smallest: dict[Bug, Case] = {}  # The case that stands for each bug.
        self.shrunk: set[Bug] = set()
        self._run, self._budget = run, budget
        self._deadline = math.inf  # Set after the first world, so every attempt makes progress.
        self._earlier: dict[str, list[Probe]] = {}
        for probe in earlier:
            self._earlier.setdefault(probe.case, []).append(probe)

    def of(self, case: Case) -> Probe:
        return worst(self.probes[case]) if case in self.probes else self.again(case)

    def again(self, case: Case) -> Probe:
        if saved := self._earlier.get(repr(case)):
            probe = saved.pop(0)
        elif (now := time.monotonic()) > self._deadline:
            raise OutOfTimeError
        else:
            probe = self._run(case)
            self._deadline = min(self._deadline, now + self._budget)
        self.probes.setdefault(case, []).append(probe)
        if probe.failed:
            self.smallest.setdefault(probe.symptom.bug, case)
        return probe

    def prefer_first_of(self, cases: Sequence[Case]) -> None:
        """Let each bug be shown by the earliest of these cases that has it."""
        for case in reversed(cases):
            for probe in self.probes.get(case, ()):
                if probe.failed:
                    self.smallest[probe.symptom.bug] = case

    def failures(self) -> list[tuple[Case, Probe]]:
        return [
            (case, next(probe for probe in self.probes[case] if probe.symptom.bug == bug))
            for bug, case in self.smallest.items()
        ]
