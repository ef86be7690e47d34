"""What a search knows so far. Asking about a case runs it, unless the answer is at hand."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Sequence

from .._reproduce.files import Diagnosis
from ..lora import LoraCase
from .journal import Probe
from .probes import worst

Signature = tuple[str, str]


class OutOfTimeError(Exception):
    """The budget is spent."""


def signature(probe: Probe) -> Signature:
    """The same for failures that are taken to be one bug."""
    return Diagnosis(probe.kind, probe.message).signature


class Results:
    """A search is a function of its seed and these answers, so it resumes by asking again."""

    def __init__(
        self,
        run: Callable[[LoraCase], Probe],
        earlier: Iterable[Probe] = (),
        budget: float = math.inf,
    ) -> None:
        self.probes: dict[LoraCase, list[Probe]] = {}
        self.planned: list[LoraCase] = []
        self.smallest: dict[Signature, LoraCase] = {}  # The case that stands for each bug.
        self.shrunk: set[Signature] = set()
        self._run, self._budget = run, budget
        self._deadline = math.inf  # Set after the first world, so every attempt makes progress.
        self._earlier: dict[str, list[Probe]] = {}
        for probe in earlier:
            self._earlier.setdefault(probe.case, []).append(probe)

    def of(self, case: LoraCase) -> Probe:
        return worst(self.probes[case]) if case in self.probes else self.again(case)

    def again(self, case: LoraCase) -> Probe:
        if saved := self._earlier.get(repr(case)):
            probe = saved.pop(0)
        elif (now := time.monotonic()) > self._deadline:
            raise OutOfTimeError
        else:
            probe = self._run(case)
            self._deadline = min(self._deadline, now + self._budget)
        self.probes.setdefault(case, []).append(probe)
        if probe.outcome != "pass":
            self.smallest.setdefault(signature(probe), case)
        return probe

    def prefer_first_of(self, cases: Sequence[LoraCase]) -> None:
        """Let each bug be shown by the earliest of these cases that has it."""
        for case in reversed(cases):
            for probe in self.probes.get(case, ()):
                if probe.outcome != "pass":
                    self.smallest[signature(probe)] = case

    def failures(self) -> list[tuple[LoraCase, Probe]]:
        return [
            (case, next(probe for probe in self.probes[case] if signature(probe) == bug))
            for bug, case in self.smallest.items()
        ]
