"""N ranks must train as one rank does, and what was not compared must be said."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from statistics import median

from ..._model.findings import Finding, Kind, Section, Site, State, Topic
from ..._model.parity import Adjustment, Comparison, Difference, Mismatch
from ..._model.run import Run
from ..analysis import Analysis

_MOST_NOISY = 0.05  # The share of the elements that may go unmentioned. Some gradients are zero.


class Pattern(Enum):
    NOT_FINITE = auto()
    UNTIED = auto()
    NOT_TRAINED = auto()
    ONLY_TRAINED_HERE = auto()
    OPTIMIZER = auto()  # The gradients agree.
    SUMMED = auto()  # They are longer by a number of ranks.
    DIVIDED = auto()  # They are shorter by a whole factor.
    SCALED = auto()
    SAME_SAMPLES = auto()
    BATCH_NORM = auto()
    BEFORE_A_LAYER = auto()
    BACKWARD = auto()  # The losses agree.
    OTHER_LOSS = auto()
    LOSS_OR_BACKWARD = auto()


@dataclass(frozen=True, kw_only=True)
class ParityMismatch(Finding):
    kind: Kind = Kind.PARITY_MISMATCH
    mismatch: Mismatch
    pattern: Pattern
    typical: Difference  # That of the parameter in the middle, by its error.
    first_right: str | None  # The parameter before which all the wrong ones lie, if there is one.


@dataclass(frozen=True, kw_only=True)
class NotCompared(Finding):
    """Some of the training, or all of it, was not held against one rank's."""

    kind: Kind = Kind.NOT_CHECKED
    repeats_samples: bool  # Data-parallel ranks all had the same samples.


def find(analysis: Analysis) -> Iterator[Finding]:
    comparison = analysis.run.parity
    if comparison is None or comparison.is_passed_over:
        return
    if mismatch := comparison.first_mismatch():
        yield _mismatch(mismatch, comparison, analysis.run)
        return
    repeats_samples = _repeats_samples(comparison, analysis.run)
    is_noisy = comparison.compared < (1 - _MOST_NOISY) * comparison.trained
    if comparison.obstacle or comparison.unpaired or is_noisy or repeats_samples:
        is_empty = not comparison.steps or not comparison.compared
        yield NotCompared(
            certain=is_empty and comparison.is_required, repeats_samples=repeats_samples
        )


def _repeats_samples(comparison: Comparison, run: Run) -> bool:
    """Return whether the ranks all had the same samples, although DDP or FSDP joins them."""
    if Adjustment.SAME_SAMPLES not in comparison.adjustments:
        return False
    for record in run.ranks[0].records:
        # A unit's reductions may be those of tensor parallelism.
        gathers_unit = record.unit is not None and record.op == "all_gather"
        is_wrappers = record.issuer == "ddp" or gathers_unit
        if is_wrappers and len(run.groups[record.group].ranks) > 1:
            return True
    return False


def _mismatch(mismatch: Mismatch, comparison: Comparison, run: Run) -> ParityMismatch:
    differences = sorted(difference for _, difference in mismatch.parameters)
    typical = differences[len(differences) // 2]
    first_right = _first_right(mismatch, comparison)
    backward, calls, steps = [], [], []
    for lines in comparison.lines:
        if lines.backward:
            backward.append(Site(lines.rank, State.RAN_BACKWARD, lines.backward))
        if mismatch.quantity == "gradient":
            calls += [Site(lines.rank, call, call.stack) for call in lines.calls]
        steps.append(Site(lines.rank, State.STEPPED, lines.step, number=mismatch.step))
    on_gradients = Section(tuple(calls), topic=Topic.ON_GRADIENTS)
    return ParityMismatch(
        sections=(Section(tuple(backward)), Section(tuple(steps)), on_gradients),
        mismatch=mismatch,
        pattern=_pattern(mismatch, comparison, run),
        typical=typical,
        first_right=first_right,
    )


def _pattern(mismatch: Mismatch, comparison: Comparison, run: Run) -> Pattern:
    differences = [difference for _, difference in mismatch.parameters]
    if any(each.is_not_finite for each in differences):
        return Pattern.NOT_FINITE
    if all(parameter.untied_from for parameter, _ in mismatch.parameters):
        return Pattern.UNTIED
    if mismatch.quantity == "update":
        return Pattern.OPTIMIZER
    if all(each.ratio == 0 for each in differences):
        return Pattern.NOT_TRAINED
    if all(each.is_from_nothing for each in differences):
        return Pattern.ONLY_TRAINED_HERE
    if all(map(_is_only_scaled, differences)):
        return _pattern_of_scale(differences, run.size)
    if _repeats_samples(comparison, run):
        return Pattern.SAME_SAMPLES
    if comparison.has_batch_norm and not comparison.losses_agree:
        return Pattern.BATCH_NORM
    if _first_right(mismatch, comparison):
        return Pattern.BEFORE_A_LAYER
    if comparison.losses_agree is None:
        return Pattern.LOSS_OR_BACKWARD
    return Pattern.BACKWARD if comparison.losses_agree else Pattern.OTHER_LOSS


def _is_only_scaled(difference: Difference) -> bool:
    """Return whether the change of length explains nearly all of a difference."""
    sideways = math.sqrt(1 - difference.cosine**2)
    allowed = max(difference.tolerance, 0.02 * min(difference.error, 1))
    return difference.cosine > 0 and sideways <= allowed


def _pattern_of_scale(differences: list[Difference], ranks: int) -> Pattern:
    ratio = median(each.ratio for each in differences)
    factor = max(ratio, 1 / ratio)
    is_whole = round(factor) > 1 and abs(factor / round(factor) - 1) < 0.01
    if is_whole and ratio > 1 and ranks % round(factor) == 0:
        return Pattern.SUMMED
    return Pattern.DIVIDED if is_whole and ratio < 1 else Pattern.SCALED


def _first_right(mismatch: Mismatch, comparison: Comparison) -> str | None:
    """Return the first parameter that agrees, if exactly those before it do not.

    A gradient that is zero on both sides says nothing either way.
    """
    telling = []
    for parameter in comparison.parameters:
        difference = parameter.differences(mismatch.quantity)[mismatch.step - 1]
        if difference and difference.tolerance and parameter.name not in comparison.noisy:
            telling.append((parameter.name, difference.is_mismatch))
    wrong = sum(is_mismatch for _, is_mismatch in telling)
    if not 0 < wrong < len(telling) or not all(is_mismatch for _, is_mismatch in telling[:wrong]):
        return None
    last_wrong, first_right = (name for name, _ in telling[wrong - 1 : wrong + 1])
    is_same_module = last_wrong.rpartition(".")[0] == first_right.rpartition(".")[0]
    return None if is_same_module else first_right
