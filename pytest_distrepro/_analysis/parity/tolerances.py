"""Says how far N ranks may lie from one, from how far one rank lies from itself.

N ranks add the same numbers in another order, so each result is rounded otherwise. How much that
matters depends on the program. It is measured by running the one rank again with each weight moved
by about one rounding error. A tolerance is a multiple of the distance that this *noise* makes,
plus a floor. A difference below the floor needs no measurement.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from ..._model.parity import HUGE, QUANTITIES, ComparedParameter, Difference, Quantity
from .distances import Distance, Distances, steadiness

# A mismatch is then at least 3 times the noise away from each of the noisy runs too.
_TIMES_THE_NOISE = 4
_LEAST_NOISE = 1e-6  # A sum in float32 gathers several rounding errors.
_LEAST_GRADIENT_FLOOR = 1e-4
# A gradient that is zero in theory is all rounding, at about this share of the model's typical one.
_NEGLIGIBLE = 1e-6
_USELESS_TOLERANCE = 0.45  # It would let half the right gradient pass.

Measured = dict[int, Distances]


def noise_for(rounding: float) -> float:
    """Return the share by which weights are moved, in a program that rounds this coarsely."""
    return max(rounding, _LEAST_NOISE)


def judge(
    measured: Measured, noises: Sequence[Measured], rounding: float
) -> dict[int, ComparedParameter]:
    """Return each paired parameter with its differences and their tolerances, by its number."""
    floors: dict[Quantity, float] = {
        "gradient": max(_LEAST_GRADIENT_FLOOR, 2 * rounding),
        "update": steadiness(rounding),
    }
    judged = {}
    for number, each in measured.items():
        if each.size:
            judged[number] = ComparedParameter(each.whole.names[0], each.size, [], [])
    for quantity in QUANTITIES:
        negligible = _NEGLIGIBLE * _typical_element(measured, quantity)
        common_noise = _median_noise(noises, quantity)
        for number, parameter in judged.items():
            distances = measured[number].steps[quantity]
            own_noises = [noise[number].steps[quantity] for noise in noises if number in noise]
            longest = 0.0
            for step, distance in enumerate(distances):
                length = math.sqrt(distance.theirs)
                # An update may be short because this step's gradient cancels the momentum.
                longest = max(longest, length) if quantity == "update" else length
                noise = max(_noise_at(step, own_noises, distance), common_noise * length)
                tolerance = floors[quantity] * longest + _TIMES_THE_NOISE * noise
                tolerance += negligible * math.sqrt(distance.elements)
                parameter.differences(quantity).append(_difference(distance, tolerance))
    return judged


def is_too_noisy(parameter: ComparedParameter) -> bool:
    """Return whether even a gross fault would have passed in every step."""
    differences = [each for each in parameter.gradient if each]
    differences = differences or [each for each in parameter.update if each]
    return all(each.tolerance > _USELESS_TOLERANCE for each in differences)


def _typical_element(measured: Measured, quantity: Quantity) -> float:
    distances = [distance for each in measured.values() for distance in each.steps[quantity]]
    elements = sum(distance.elements for distance in distances)
    return math.sqrt(sum(distance.theirs for distance in distances) / max(elements, 1))


def _median_noise(noises: Sequence[Measured], quantity: Quantity) -> float:
    """Return the relative noise of the typical parameter. A tiny one may show none by chance."""
    shares = []
    for noise in noises:
        for each in noise.values():
            distances = each.steps[quantity]
            if theirs := sum(distance.theirs for distance in distances):
                shares.append(math.sqrt(sum(distance.error for distance in distances) / theirs))
    finite = list(filter(math.isfinite, shares))
    return statistics.median(finite) if finite else 0


def _noise_at(step: int, noises: Sequence[Sequence[Distance]], distance: Distance) -> float:
    """Return a parameter's noise in a step, or its usual noise if that is more.

    Both are taken for each element, since the distance may be over replicas, or over a part.
    """
    squares = [0.0]
    for noise in noises:
        by_step = [each.error / max(each.elements, 1) for each in noise]
        squares += [*by_step[step : step + 1], statistics.fmean(by_step or [0])]
    if not all(map(math.isfinite, squares)):
        return math.inf
    return math.sqrt(max(squares) * distance.elements)


def _difference(distance: Distance, tolerance: float) -> Difference | None:
    if not distance.elements:
        return None
    if not math.isfinite(distance.ours):
        return Difference(HUGE, 0, HUGE, 0)
    ours, theirs = math.sqrt(distance.ours), math.sqrt(distance.theirs)
    if not ours and not theirs:
        return Difference(0, 0, 1, 1)
    unit = theirs or ours
    product = (distance.ours + distance.theirs - distance.error) / 2
    return Difference(
        error=min(math.sqrt(distance.error) / unit, HUGE),
        tolerance=min(tolerance / unit, HUGE),
        ratio=min(ours / theirs, HUGE) if theirs else HUGE,
        cosine=max(-1, min(product / (ours * theirs), 1)) if ours and theirs else 0,
    )
