"""Finds a shard's elements among the one rank's weights, by nothing but their starting values.

This follows shards that a program has flattened, fused or transposed by hand. Say that the one
rank's weights, laid end to end, are the *pool*, and a rank holds the shard:

    pool    a b c d 0 0 e f g h i j
    shard       c d 0 0 e f     i j

A few values in a row that occur only once in the pool are an *anchor*: they can only have come from
there. From each anchor the match is extended both ways for as long as the values agree. That also
pairs the zeros, which could not be told apart by themselves.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

import numpy

from ..._model.training import Array, Box, Region, Scatter

MOST_ELEMENTS = 1 << 28  # In a pool, which is held in memory.
_WIDTHS = (4, 1)  # Of anchors. Single values find what has been transposed.
_MOST_ANCHORS = 1 << 21
_CHUNK = 1 << 21  # Elements that are worked on at a time.
_MIXER = numpy.uint64(0x9E3779B97F4A7C15)
_NOWHERE = -1


class Pool:
    def __init__(self, arrays: Sequence[Array]) -> None:
        self._values = numpy.concatenate(arrays, dtype=numpy.float32)
        self._starts = numpy.cumsum([0, *map(len, arrays)])
        self._sparseness = numpy.uint64(len(self._values) // _MOST_ANCHORS + 1)
        self._anchors = cache(self._find_anchors)

    def find(self, shard: Array) -> Iterator[tuple[int, Region, Region]]:
        """Yield the place of each array that the shard has elements of, and where in both.

        Yield nothing if most of the shard is not there, since the rest then matches by chance.
        """
        places = numpy.full(len(shard), _NOWHERE, numpy.int32)
        for start in range(0, len(shard), _CHUNK):
            chunk = shard[start : start + _CHUNK].astype(numpy.float32)
            found = places[start : start + _CHUNK]
            for width in _WIDTHS:
                if (found == _NOWHERE).mean() > 0.1:
                    numpy.copyto(found, self._places_of(chunk, width), where=found == _NOWHERE)
        sources = numpy.flatnonzero(places != _NOWHERE)
        if 2 * len(sources) < len(shard):
            return
        owners = numpy.searchsorted(self._starts, places[sources], side="right") - 1
        for owner in numpy.unique(owners):
            own = sources[owners == owner]
            start, stop = self._starts[owner : owner + 2]
            targets = places[own] - start
            yield int(owner), _region(own, len(shard)), _region(targets, int(stop - start))

    def _find_anchors(self, width: int) -> tuple[Array, Array]:
        """Return the sorted keys of the pool's anchors, and their places.

        A large pool keeps only some, chosen by their keys so that a shard has the same ones.
        """
        all_keys, all_places = [], []
        for start in range(0, len(self._values), _CHUNK):
            keys = _keys(self._values[start : start + _CHUNK + width - 1], width)
            chosen = numpy.flatnonzero((keys >> numpy.uint64(32)) % self._sparseness == 0)
            all_keys.append(keys[chosen])
            all_places.append(chosen + start)
        keys, firsts, counts = numpy.unique(
            numpy.concatenate(all_keys), return_index=True, return_counts=True
        )
        return keys[counts == 1], numpy.concatenate(all_places)[firsts[counts == 1]]

    def _places_of(self, chunk: Array, width: int) -> Array:
        """Return the place in the pool of each element that anchors of this width lead to."""
        known, known_places = self._anchors(width)
        keys = _keys(chunk, width)
        nowhere = numpy.full(len(chunk), _NOWHERE)
        if not len(known) or not len(keys):
            return nowhere
        nearest = numpy.minimum(numpy.searchsorted(known, keys), len(known) - 1)
        anchors = numpy.flatnonzero(known[nearest] == keys)
        if not len(anchors):
            return nowhere
        shifts = known_places[nearest[anchors]] - anchors
        following = numpy.searchsorted(anchors, numpy.arange(len(chunk)))
        forward = self._extended(chunk, anchors, shifts, following - 1)
        backward = self._extended(chunk, anchors, shifts, following)
        # At the end of a run, the next value may agree by chance. Then the two directions differ.
        is_disputed = (forward != backward) & (forward != _NOWHERE) & (backward != _NOWHERE)
        return numpy.where(is_disputed, _NOWHERE, numpy.maximum(forward, backward))

    def _extended(self, chunk: Array, anchors: Array, shifts: Array, chosen: Array) -> Array:
        """Return each element's place by the anchor chosen for it, if all between them agree."""
        own = numpy.arange(len(chunk))
        has_anchor = (chosen >= 0) & (chosen < len(anchors))
        chosen = chosen.clip(0, len(anchors) - 1)
        places = own + shifts[chosen]
        agrees = has_anchor & (places >= 0) & (places < len(self._values))
        agrees &= self._values[places.clip(0, len(self._values) - 1)] == chunk
        breaks = numpy.concatenate([[0], numpy.cumsum(~agrees)])
        anchor = anchors[chosen]
        first, last = numpy.minimum(own, anchor + 1), numpy.maximum(own, anchor)
        return numpy.where(agrees & (breaks[last + 1] == breaks[first]), places, _NOWHERE)


def _keys(values: Array, width: int) -> Array:
    """Return a hash of each `width` values in a row."""
    bits = values.view(numpy.uint32)
    count = max(len(bits) - width + 1, 0)
    keys = numpy.zeros(count, numpy.uint64)
    for offset in range(width):
        keys += bits[offset : offset + count] + _MIXER  # So that zeros are not always chosen.
        keys *= _MIXER
        keys ^= keys >> numpy.uint64(29)
    return keys


def _region(indices: Array, total: int) -> Region:
    if (numpy.diff(indices) == 1).all():
        return Box.between(int(indices[0]), int(indices[-1]) + 1, total)
    return Scatter(indices.astype(numpy.int32))
