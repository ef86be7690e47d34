"""How often a test hangs over repeated runs, and whether a change of variables matters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from .._model.findings import DEADLOCKS, STALLS
from .._model.text import shortened
from .._model.verdicts import Verdict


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
    from scipy.stats import binomtest, fisher_exact

    results = []
    for tally in (baseline, *arms):
        if not tally.runs:
            summary = f"{tally.arm}: never ran ({tally.skips} skipped)"
            results.append({**asdict(tally), "interval": None, "p_value": None, "summary": summary})
            continue
        low, high = binomtest(tally.failures, tally.runs).proportion_ci(0.95, method="exact")
        p_value = None
        if tally is not baseline:
            counts = [[each.failures, each.runs - each.failures] for each in (baseline, tally)]
            p_value = float(fisher_exact(counts).pvalue)
        summary = _summary(tally, low, high, p_value)
        interval = [float(low), float(high)]
        results.append(
            {**asdict(tally), "interval": interval, "p_value": p_value, "summary": summary}
        )
    return results


def _summary(tally: Tally, low: float, high: float, p_value: float | None) -> str:
    text = f"{tally.arm}: hung in {tally.hangs} of {tally.runs}"
    if tally.failures > tally.hangs:
        text = f"{tally.arm}: failed in {tally.failures} of {tally.runs}, {tally.hangs} by hanging"
    text += f" (95% interval {low:.1%} to {high:.1%})"
    if p_value is not None:
        text += f", p = {p_value:.2g} against the baseline"
    if tally.skips:
        text += f", {tally.skips} more skipped"
    if tally.same_as_baseline:
        text += ", which has these variables too"
    if not tally.failures:
        return f"{text}; that is no proof of health"
    seeds = shortened([str(seed) for seed in dict.fromkeys(tally.failing_seeds)])
    return f"{text}; with --dist-seed {seeds}"
