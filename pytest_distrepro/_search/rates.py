"""How often a test hangs over repeated runs, and whether a change of variables matters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from math import comb, exp, lgamma, log
from typing import Any

from .._model.findings import DEADLOCKS, STALLS
from .._model.verdicts import Verdict
from .._report.prose import text_of


@dataclass
class Tally:
    arm: str
    runs: int = 0
    hangs: int = 0
    failures: int = 0  # Hangs included.
    skips: int = 0  # Not among the runs.
    failing_seeds: list[int] = field(default_factory=list)
    same_as_baseline: bool = False  # The baseline had the arm's variables already.

    def count(self, seed: int, errors: Sequence[Verdict]) -> None:
        self.runs += 1
        if errors:
            self.failures += 1
            self.hangs += errors[0].kind in DEADLOCKS | STALLS
            self.failing_seeds.append(seed)


def rates(baseline: Tally, *arms: Tally) -> list[dict[str, Any]]:
    """Each tally with its Clopper-Pearson 95% interval, Fisher's two-sided p, and a sentence."""
    results = []
    for tally in (baseline, *arms):
        result = asdict(tally) | {"interval": None, "p_value": None}
        if tally.runs:
            result["interval"] = interval(tally.failures, tally.runs)
        if tally.runs and tally is not baseline:
            result["p_value"] = fisher_p(baseline, tally)
        results.append(result | {"summary": text_of("rate.txt.jinja", **result)})
    return results


def interval(failures: int, runs: int) -> list[float]:
    return [_least_rate(failures, runs), 1 - _least_rate(runs - failures, runs)]


def _least_rate(events: int, runs: int) -> float:
    """The rate at which this many events, or more, have a chance of 2.5%."""
    if not events:
        return 0.0
    # In logarithms, since the number of ways overflows a float from about 1,000 runs on.
    ways = {k: lgamma(runs + 1) - lgamma(k + 1) - lgamma(runs - k + 1) for k in range(events)}
    low, high = 0.0, 1.0
    for _ in range(50):
        rate = (low + high) / 2
        fewer = sum(exp(ways[k] + k * log(rate) + (runs - k) * log(1 - rate)) for k in ways)
        low, high = (rate, high) if fewer > 0.975 else (low, rate)
    return low


def fisher_p(one: Tally, other: Tally) -> float:
    """The chance that the failures fall to the two in a way as unlikely as this, or more so."""
    failures = one.failures + other.failures
    ways = [comb(one.runs, k) * comb(other.runs, failures - k) for k in range(failures + 1)]
    return sum(count for count in ways if count <= ways[one.failures]) / sum(ways)
