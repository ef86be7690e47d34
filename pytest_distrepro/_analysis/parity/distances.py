"""Measures how far two runs' gradients and updates lie apart, for each parameter and step."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy

from ..._model.parity import QUANTITIES, Quantity
from ..._model.training import Array, Part, Region, Update
from .pairing import Link, Pairing, covered
from .sides import Side

# Without the N ranks' gradient, an element counts as steady above this share of the typical one.
_LEAST_STEADY = 0.05


@dataclass
class Distance:
    """Three squared lengths, which add up over a parameter's parts."""

    error: float = 0  # Of the difference.
    ours: float = 0  # Of the run under test.
    theirs: float = 0  # Of the run on one rank that it is held against.
    elements: int = 0

    def add(self, ours: Array, theirs: Array, difference: Array) -> None:
        self.error += _square(difference)
        self.ours += _square(ours)
        self.theirs += _square(theirs)
        self.elements += len(ours)


@dataclass
class Distances:
    """Those of one parameter."""

    whole: Part
    size: int  # How many of its elements are paired.
    steps: dict[Quantity, list[Distance]]
    unclipped: list[Distance]  # Those of the gradients as they were before any clipping.

    def before_clipping(self) -> Distances:
        return replace(self, steps={**self.steps, "gradient": self.unclipped})


def steadiness(rounding: float) -> float:
    """Return by what share an element's gradient may differ, for its update to be compared.

    Adam divides by the gradient's size, so the update of an element whose gradient is mostly noise
    is mostly noise too, at full length. Such elements are left to the comparison of the gradients.
    """
    return max(1e-3, 8 * rounding)


def measure(ours: Side, theirs: Side, pairing: Pairing, rounding: float) -> dict[int, Distances]:
    """Return the distances of each parameter that either side trains, by its number."""
    steps = min(ours.steps, theirs.steps)
    found = {}
    for _, whole in theirs.parts():
        links = _distinct(pairing.links.get(whole.number, []), ours, steps)
        trained = [link for link in links if link.part.number in ours.trained[link.rank]]
        if not trained and whole.number not in theirs.trained[0]:
            continue
        if pairing.strays:  # A part that seems untrained may be trained through one of those.
            links = trained
        size = int(numpy.count_nonzero(covered(whole, links)))
        by_step = {quantity: [Distance() for _ in range(steps)] for quantity in QUANTITIES}
        found[whole.number] = Distances(whole, size, by_step, [Distance() for _ in range(steps)])
        with numpy.errstate(all="ignore"):  # Values that are not finite are a result like others.
            for link in links:
                _add_link(link, links, ours, theirs, steadiness(rounding), found[whole.number])
    return found


def _distinct(links: list[Link], ours: Side, steps: int) -> list[Link]:
    """Drop the replicas that agree with an earlier one in everything."""
    firsts: dict[object, Link] = {}
    for link in links:
        updates = tuple(ours.update(link.rank, link.part, step) for step in range(steps))
        firsts.setdefault((link.source, link.target, updates), link)
    return list(firsts.values())


def _add_link(
    link: Link,
    links: list[Link],
    ours: Side,
    theirs: Side,
    allowed: float,
    distances: Distances,
) -> None:
    is_steady = numpy.ones(link.source.size, bool)  # In every step so far, as momentum remembers.
    for step, gradient_distance in enumerate(distances.steps["gradient"]):
        our_update = ours.update(link.rank, link.part, step)
        their_update = theirs.update(0, link.whole, step)
        if _is_idle(our_update) and _is_stepped_elsewhere(link, links, ours, step):
            continue
        their_gradient = link.target.take(theirs.gradient(0, link.whole, step))
        if not math.isfinite(length := _square(their_gradient)):
            return
        if our_update and our_update.is_reduced_later:
            typical = math.sqrt(length / len(their_gradient))
            is_steady &= abs(their_gradient) >= _LEAST_STEADY * typical
        else:
            our_gradient = link.source.take(ours.gradient(link.rank, link.part, step))
            difference = our_gradient - their_gradient
            gradient_distance.add(our_gradient, their_gradient, difference)
            is_steady &= abs(difference) <= allowed * abs(their_gradient)
            our_factor, their_factor = _clipped_from(our_update), _clipped_from(their_update)
            if our_factor != 1 and their_factor != 1:  # One side may clip in a way that is unseen.
                our_gradient = our_gradient * our_factor
                their_gradient = their_gradient * their_factor
                difference = our_gradient - their_gradient
            distances.unclipped[step].add(our_gradient, their_gradient, difference)

        our_change = _change(our_update, link.source, ours)[is_steady]
        their_change = _change(their_update, link.target, theirs)[is_steady]
        difference = abs(our_change - their_change)
        if their_update:  # Each side has rounded its new weights.
            weights = link.target.take(theirs.load(their_update.after))[is_steady]
            rounded = 4 * max(link.part.rounding, link.whole.rounding) * abs(weights)
            difference = numpy.maximum(difference - rounded, 0)
        if math.isfinite(_square(their_change)):
            distances.steps["update"][step].add(our_change, their_change, difference)


def _clipped_from(update: Update | None) -> float:
    return update.clipped_from if update else 1


def _is_idle(update: Update | None) -> bool:
    return update is None or update.is_idle


def _is_stepped_elsewhere(link: Link, links: list[Link], ours: Side, step: int) -> bool:
    """Return whether other ranks step these elements, as when each owns a share of the model."""
    active = [each for each in links if not _is_idle(ours.update(each.rank, each.part, step))]
    return bool(active) and bool(link.target.take(covered(link.whole, active)).mean() > 0.5)


def _change(update: Update | None, region: Region, side: Side) -> Array:
    if update is None or update.before == update.after:
        return numpy.zeros(region.size, numpy.float32)
    change: Array = region.take(side.load(update.after)) - region.take(side.load(update.before))
    return change


def _square(values: Array) -> float:
    return float(numpy.einsum("i,i->", values, values, dtype=numpy.float64))
