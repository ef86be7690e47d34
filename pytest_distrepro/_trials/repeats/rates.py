"""How often a program fails over repeated runs, and whether a change of variables matters."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from math import comb, exp, lgamma, log
from typing import Any

from ..._report.prose import text_of
from ..._storage.journal import TrialRecord


@dataclass
class Tally:
    """The counts of one arm."""

    arm: str
    runs: int = 0
    hangs: int = 0
    failures: int = 0  # The hangs are among these.
    skips: int = 0  # These are not among the runs.
    failing_seeds: list[int] = field(default_factory=list)
    same_as_baseline: bool = False  # The baseline had the arm's variables already.

    def count(self, seed: int, record: TrialRecord) -> None:
        self.runs += 1
        if record.failed:
            self.failures += 1
            self.failing_seeds.append(seed)
        if record.result == "hang":
            self.hangs += 1


def rates(baseline: Tally, *arms: Tally, seed_option: str = "--dist-seed") -> list[dict[str, Any]]:
    """Return each tally as data, with its interval, its p against the baseline, and a sentence."""
    results = []
    for tally in (baseline, *arms):
        result = asdict(tally) | {"interval": None, "p_value": None}
        if tally.runs:
            result["interval"] = interval(tally.failures, tally.runs)
        if tally.runs and tally is not baseline:
            result["p_value"] = fisher_p(baseline, tally)
        result["summary"] = text_of("rate.txt.jinja", seed_option=seed_option, **result)
        results.append(result)
    return results


def interval(failures: int, runs: int) -> list[float]:
    """Return Clopper and Pearson's exact 95% interval for the rate of failure."""
    return [_least_rate(failures, runs), 1 - _least_rate(runs - failures, runs)]


def _least_rate(events: int, runs: int) -> float:
    """Find, by bisection, the rate at which this many events or more have a chance of 2.5%."""
    if not events:
        return 0.0
    # These are logarithms, since the number of ways overflows a float from about 1,000 runs on.
    ways = {k: lgamma(runs + 1) - lgamma(k + 1) - lgamma(runs - k + 1) for k in range(events)}
    low, high = 0.0, 1.0
    for _ in range(50):
        rate = (low + high) / 2
        chance_of_fewer = sum(
            exp(ways[k] + k * log(rate) + (runs - k) * log(1 - rate)) for k in ways
        )
        if chance_of_fewer > 0.975:
            low = rate
        else:
            high = rate
    return low


def fisher_p(one: Tally, other: Tally) -> float:
    """Return the two-sided p of Fisher's exact test.

    That is the chance that the failures would be split between the two in a way at least as
    unlikely as this one, if both had the same rate.
    """
    failures = one.failures + other.failures
    ways = [comb(one.runs, k) * comb(other.runs, failures - k) for k in range(failures + 1)]
    return sum(count for count in ways if count <= ways[one.failures]) / sum(ways)
