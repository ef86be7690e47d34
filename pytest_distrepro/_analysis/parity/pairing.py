"""Finds which elements of the N ranks' parts are which elements of the one rank's parameters.

Here a *whole* is a parameter on the one rank, and a *part* is what one of the N holds. No single
kind of evidence is enough, so they are used in this order:

1. Names, shapes and placements propose where a part may lie, and its starting values must agree.
2. If several places agree, as for a norm's ones or a bias's zeros, the name decides. If the
   rank numbers its layers afresh, as pipeline stages and experts do, the gradients' direction does.
3. A part that lies in no such place is searched for by its values alone.
4. If the runs began with different weights, only names and placements are left. The one rank is
   then run again from the N ranks' weights, and the values confirm the pairs.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy

from ..._model.training import Array, Box, Copy, Part, Region
from .searching import MOST_ELEMENTS, Pool
from .sides import Side

_LEAST_COSINE = 0.9  # At which gradients decide on a place. Unrelated ones have about 0.
_MOST_FUSED = 3  # Projections in one weight, of which each rank takes its slice.
_NEARLY_ALL = 0.99  # A search loses a few elements where values agree by chance.
_GLANCE = 8  # Elements that are compared before all are.


class Link(NamedTuple):
    """Some elements of a part, and the same elements in a whole."""

    rank: int
    part: Part
    source: Region  # In the part.
    whole: Part
    target: Region  # In the whole.
    is_sure: bool = True  # Otherwise only the gradients' direction speaks for it.


@dataclass
class Pairing:
    links: dict[int, list[Link]]  # By the whole's number.
    # The wholes that began otherwise than the N ranks' parts of the same name.
    other_start: set[int] = field(default_factory=set)
    is_guessed: bool = False  # Some of those parts are only assumed to join in the ranks' order.
    lost: list[Part] = field(default_factory=list)  # Wholes whose values the N ranks do not have.
    strays: list[Part] = field(default_factory=list)  # Trained parts that are in no whole.

    @property
    def has_same_start(self) -> bool:
        return not self.other_start and not self.lost

    def copies(self, many: Side, steps: int) -> dict[int, list[Copy]]:
        """Return what starts the one rank, and each of its steps, from the N ranks' weights."""
        copies: dict[int, list[Copy]] = {}
        for number, links in self.links.items():
            found = []
            for link in links:
                updates = [many.update(link.rank, link.part, step) for step in range(steps)]
                ends = tuple(each.after if each and not each.is_idle else None for each in updates)
                start = link.part.start if number in self.other_start else None
                if link.is_sure and (start or any(ends)):
                    found.append(Copy(link.source, link.target, start, ends))
            copies[number] = list(dict.fromkeys(found))
        return copies


def covered(whole: Part, links: Iterable[Link]) -> Array:
    """Return for each element of a whole whether one of the links has it."""
    mask = numpy.zeros(whole.size, bool)
    for target in {link.target for link in links}:
        target.put(mask, numpy.ones(target.size, bool))
    return mask


def _covers(whole: Part, links: Iterable[Link]) -> bool:
    return bool(numpy.count_nonzero(covered(whole, links)) >= _NEARLY_ALL * whole.size)


def pair_with_itself(one: Side) -> Pairing:
    """Return the pairing of two runs on one rank."""
    links = {}
    for _, whole in one.parts():
        box = Box.whole(whole.size)
        links[whole.number] = [Link(0, whole, box, whole, box)]
    return Pairing(links)


def pair(many: Side, one: Side) -> Pairing:
    matcher = _Matcher(many, one)
    pairing = Pairing({whole.number: [] for whole in matcher.wholes})
    for rank in range(len(many.logs)):
        for part, links in matcher.links_on(rank).items():
            for link in links:
                pairing.links[link.whole.number].append(link)
            if not links and part.number in many.trained[rank]:
                pairing.strays.append(part)
    unmatched = [each for each in matcher.wholes if not _covers(each, pairing.links[each.number])]
    if unmatched:
        _pair_by_name(pairing, unmatched, many, one)
    return pairing


class _Matcher:
    """Pairs parts and wholes that start with the same values."""

    def __init__(self, many: Side, one: Side) -> None:
        self.wholes = [whole for _, whole in one.parts()]
        self._many, self._one = many, one
        self._by_name = {name: whole for whole in self.wholes for name in whole.names}
        self._pool = cache(self._make_pool)

    def links_on(self, rank: int) -> dict[Part, list[Link]]:
        parts = [part for its_rank, part in self._many.parts() if its_rank == rank]
        has_all_names = _names_in(self._many, rank) == _names_in(self._one, 0)
        options = {}
        for part in parts:
            options[part] = self._agreeing(rank, part, self._namesakes(part))
            if not (options[part] and has_all_names):
                others = [each for each in self._peers(rank, part) if not _is_namesake(part, each)]
                options[part] += self._agreeing(rank, part, others)

        certain = [links[0] for part, links in options.items() if _is_certain(part, links)]
        are_namesakes = [_is_namesake(link.part, link.whole) for link in certain]
        keeps_names = has_all_names or (any(are_namesakes) and all(are_namesakes))
        found: dict[Part, list[Link]] = {}
        taken: set[tuple[int, Region]] = set()
        for part, links in options.items():
            named = [link for link in links if _is_namesake(part, link.whole)]
            if not links:
                found[part] = self._searched(rank, part)
            elif keeps_names and len(named) == 1:
                found[part] = named
            elif _is_certain(part, links):
                found[part] = links
            elif part.number not in self._many.trained[rank]:  # All that counts is its values.
                found[part] = [link._replace(is_sure=False) for link in links]
            else:
                found[part] = self._best_fitting(named if keeps_names and named else links, taken)
            taken.update((link.whole.number, link.target) for link in found[part])
        return found

    def _namesakes(self, part: Part) -> list[Part]:
        return list(dict.fromkeys(filter(None, map(self._by_name.get, part.names))))

    def _peers(self, rank: int, part: Part) -> list[Part]:
        return self._wholes_that(are_trained=part.number in self._many.trained[rank])

    def _wholes_that(self, *, are_trained: bool) -> list[Part]:
        """Keep the two kinds apart, since a master copy starts with its parameter's values."""
        trained = self._one.trained[0]
        return [whole for whole in self.wholes if (whole.number in trained) == are_trained]

    def _agreeing(self, rank: int, part: Part, wholes: Iterable[Part]) -> list[Link]:
        """Return a link for each place in these wholes that fits the part and has its values."""
        links = []
        for whole in wholes:
            for box in _places(part, whole, len(self._many.logs)):
                link = Link(rank, part, Box.whole(part.size), whole, box)
                if _starts_alike(link, self._many, self._one):
                    links.append(link)
        return links

    def _best_fitting(self, links: list[Link], taken: set[tuple[int, Region]]) -> list[Link]:
        def merit(link: Link) -> tuple[float, float, bool]:
            cosine, distance = self._fit(link)
            is_free = (link.whole.number, link.target) not in taken
            return round(cosine, 3), -round(distance, 3), is_free

        best = max(links, key=merit)
        return [best._replace(is_sure=False)] if self._fit(best)[0] >= _LEAST_COSINE else []

    def _fit(self, link: Link) -> tuple[float, float]:
        """Return the cosine and the relative distance of a link's gradients, over all steps."""
        steps = range(min(self._many.steps, self._one.steps))
        ours = [link.source.take(self._many.gradient(link.rank, link.part, at)) for at in steps]
        theirs = [link.target.take(self._one.gradient(0, link.whole, at)) for at in steps]
        first, second = numpy.concatenate(ours), numpy.concatenate(theirs)
        lengths = float(numpy.linalg.norm(first)), float(numpy.linalg.norm(second))
        if not all(0 < length < math.inf for length in lengths):
            return float(lengths[0] == lengths[1]), 0
        cosine = float(first @ second) / math.prod(lengths)
        return cosine, float(numpy.linalg.norm(first - second)) / sum(lengths)

    def _searched(self, rank: int, part: Part) -> list[Link]:
        is_placed = part.box and any(each.shape == part.shape for each in self._namesakes(part))
        if part.constant is not None or is_placed:
            return []
        wholes, pool = self._pool(part.number in self._many.trained[rank])
        if pool is None:
            return []
        links = []
        for place, source, target in pool.find(self._many.start(part)):
            link = Link(rank, part, source, wholes[place], target)
            if link.whole.constant is None:
                links.append(link)
            else:  # The match was only extended into it.
                links += self._best_fitting([link], taken=set())
        return links

    def _make_pool(self, are_trained: bool) -> tuple[list[Part], Pool | None]:
        wholes = self._wholes_that(are_trained=are_trained)
        if not 0 < sum(whole.size for whole in wholes) <= MOST_ELEMENTS:
            return wholes, None
        return wholes, Pool([self._one.start(whole) for whole in wholes])


def _names_in(side: Side, rank: int) -> set[str]:
    return {name for part in side.logs[rank].parts.values() for name in part.names}


def _is_namesake(part: Part, whole: Part) -> bool:
    return not set(part.names).isdisjoint(whole.names)


def _is_certain(part: Part, links: list[Link]) -> bool:
    return len(links) == 1 and part.constant is None


def _starts_alike(link: Link, many: Side, one: Side) -> bool:
    part, whole = link.part, link.whole
    if whole.constant is not None:
        return part.constant == whole.constant
    if part.start == whole.start:
        return True
    assert isinstance(link.target, Box)
    ours, theirs = many.start(part), link.target.view(one.start(whole))
    if not numpy.array_equal(ours[:_GLANCE], theirs.flat[:_GLANCE], equal_nan=True):
        return False
    return numpy.array_equal(ours, theirs.reshape(-1), equal_nan=True)


def _split_dimension(part: Part, whole: Part) -> int | None:
    """Return the dimension in which a plain part is shorter than a whole, if it is the only one."""
    if part.box or len(part.shape) != len(whole.shape):
        return None
    pairs = enumerate(zip(part.shape, whole.shape, strict=True))
    differing = [dimension for dimension, (ours, theirs) in pairs if ours != theirs]
    return differing[0] if len(differing) == 1 and part.size < whole.size else None


def _places(part: Part, whole: Part, ranks: int) -> Iterator[Box]:
    """Yield the places in a whole that a part's shape and placement allow."""
    if part.shape == whole.shape:
        yield part.box or Box.whole(whole.size)
        return
    dimension = _split_dimension(part, whole)
    shards, rest = divmod(whole.size, part.size)
    if dimension is None or rest or shards > ranks:
        return
    for fused in range(1, _MOST_FUSED + 1):
        if part.shape[dimension] % fused:
            continue
        rows = math.prod(part.shape[:dimension]) * fused
        columns = part.size // rows
        for shard in range(shards):
            yield Box((rows, shards, columns), ((0, rows), (shard, shard + 1), (0, columns)))


def _pair_by_name(pairing: Pairing, unmatched: list[Part], many: Side, one: Side) -> None:
    """Pair by names alone if that shows the runs to have begun with different weights."""
    by_name = defaultdict(list)
    for rank, part in many.parts():
        for name in part.names:
            by_name[name].append((rank, part))
    named: dict[int, list[Link]] = {}
    for _, whole in one.parts():
        links = _joined(whole, by_name[whole.names[0]])
        if _covers(whole, links) and not all(_starts_alike(link, many, one) for link in links):
            named[whole.number] = links

    pairing.lost = [
        each for each in unmatched if each.number not in named and each.constant is None
    ]
    if any(whole.number in named for whole in unmatched):
        # Values that did match may only be the same stretch of one random stream.
        pairing.links |= named
        pairing.other_start = set(named)
        links = [link for links in named.values() for link in links]
        pairing.is_guessed = any(link.part.shape != link.whole.shape for link in links)


def _joined(whole: Part, parts: Sequence[tuple[int, Part]]) -> list[Link]:
    """Return how these parts of one name would make up the whole, whatever their values."""
    if all(part.shape == whole.shape for _, part in parts):
        # Plain tensors of one name that differ may be other layers, or other experts.
        if len({part.start for _, part in parts if not part.box}) > 1:
            return []
        boxes = [part.box or Box.whole(whole.size) for _, part in parts]
    else:
        parts = _without_replicas(parts, whole)
        boxes = _side_by_side([part for _, part in parts], whole)
    pairs = zip(parts, boxes, strict=False)
    return [Link(rank, part, Box.whole(part.size), whole, box) for (rank, part), box in pairs]


def _without_replicas(parts: Sequence[tuple[int, Part]], whole: Part) -> Sequence[tuple[int, Part]]:
    if sum(part.size for _, part in parts) == whole.size:
        return parts  # Shards are equal too if their ranks have the same seed.
    firsts: dict[str | None, tuple[int, Part]] = {}
    for rank, part in parts:
        firsts.setdefault(part.start, (rank, part))
    return list(firsts.values())


def _side_by_side(parts: list[Part], whole: Part) -> list[Box]:
    """Return the places of parts that fill a whole along one dimension, or nothing."""
    dimensions = {_split_dimension(part, whole) for part in parts}
    dimension = dimensions.pop()
    if dimensions or dimension is None or sum(part.size for part in parts) != whole.size:
        return []
    boxes, start = [], 0
    for part in parts:
        ranges = [(0, size) for size in whole.shape]
        ranges[dimension] = start, start + part.shape[dimension]
        boxes.append(Box(whole.shape, tuple(ranges)))
        start += part.shape[dimension]
    return boxes
