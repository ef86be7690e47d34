"""Remembers where the values in each storage came from.

A lineage is kept on the storage object itself, so it keeps no tensor alive, and views need no
bookkeeping. Each range of bytes has its own, since programs reduce flat buffers piece by piece.
"""

from __future__ import annotations

import ctypes
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

import torch

from ..._model.reads import Source
from .edits import Form

_MOST_SOURCES = 4
_HASHED_BYTES = 64 * 1024  # Of a large tensor, this much from each end is hashed.
_PARTS = "_distrepro_parts"


class Lineage(NamedTuple):
    """What is known of some values.

    The `origin` is a hash of how they were computed. A collective gives all its members the same
    one, and so does a random draw from generators in the same state.
    """

    origin: int
    sources: tuple[Source, ...] = ()  # The newest comes last.
    # They are whole numbers or truth values, or follow from such alone, as `mask.float().sum()`.
    is_discrete: bool = False
    # The form of their source, if they are its own whole numbers, and have only been moved about.
    copied_from: Form | None = None
    # They came in a transfer, so the sender may know them too. They can be no source.
    is_received: bool = False
    # They become a source when they are first used. A collective may still be writing them now.
    is_pending: bool = False

    @property
    def is_own(self) -> bool:
        """Return whether these values follow from this rank's data, and not only from others'."""
        return not all(source.is_exchanged for source in self.sources)


class _Part(NamedTuple):
    start: int
    end: int
    lineage: Lineage


def newest_sources(lineages: Iterable[Lineage]) -> tuple[Source, ...]:
    """Return the last few sources of these values, with one visit for each site."""
    sources: dict[tuple[int, bool], Source] = {}
    for lineage in lineages:
        for source in lineage.sources:
            sources[source.point.site, source.is_exchanged] = source
    return tuple(sources.values())[-_MOST_SOURCES:]


def lineage_of(tensor: torch.Tensor) -> Lineage | None:
    """Return the lineage of a tensor's values, or None if no operator was seen to write them."""
    parts: list[_Part] = vars(tensor.untyped_storage()).get(_PARTS, [])
    start, end = _extent(tensor)
    if len(parts) > 1:
        parts = parts[_overlap(parts, start, end)]
    if not parts:
        return None
    lineage = parts[0].lineage
    if len(parts) > 1:
        lineage = _joined([part.lineage for part in parts])
    if end - start < tensor.untyped_storage().nbytes():
        lineage = lineage._replace(origin=hash((lineage.origin, start, end)))
    return lineage


def set_lineage(tensor: torch.Tensor, lineage: Lineage) -> None:
    """Give all bytes from a tensor's first to its last a new lineage."""
    parts: list[_Part] = vars(tensor.untyped_storage()).setdefault(_PARTS, [])
    start, end = _extent(tensor)
    if start == end and parts:
        return
    overlap = _overlap(parts, start, end)
    old, new = parts[overlap], [_Part(start, end, lineage)]
    if old and old[0].start < start:
        new.insert(0, old[0]._replace(end=start))
    if old and old[-1].end > end:
        new.append(old[-1]._replace(start=end))
    parts[overlap] = new


def whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    """Return a flat view of all that a tensor is a part of."""
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.as_strided((length,), (1,), 0)


def has_gaps(tensor: torch.Tensor) -> bool:
    start, end = _extent(tensor)
    return tensor.nbytes < end - start


def hash_of_values(tensor: torch.Tensor) -> int:
    """Hash a tensor's storage, to stand as the origin of values that came from outside torch."""
    storage = tensor.untyped_storage().cpu()
    size: int = storage.nbytes()
    digest = size
    for start in {0, max(0, size - _HASHED_BYTES)} if storage.data_ptr() else ():
        digest ^= zlib.crc32(ctypes.string_at(storage.data_ptr() + start, min(size, _HASHED_BYTES)))
    return digest


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the offsets of a tensor's first byte, and of the one after its last."""
    length = tensor.numel()
    if length and not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        length = 1 + sum((size - 1) * stride for size, stride in steps)
    start = int(tensor.storage_offset())
    return start * tensor.element_size(), (start + length) * tensor.element_size()


def _overlap(parts: list[_Part], start: int, end: int) -> slice:
    first = bisect_right(parts, start, key=attrgetter("end"))
    return slice(first, max(first, bisect_left(parts, end, key=attrgetter("start"))))


def _joined(lineages: Sequence[Lineage]) -> Lineage:
    sourced = [lineage for lineage in lineages if lineage.sources]
    return Lineage(
        hash(tuple(lineage.origin for lineage in lineages)),
        newest_sources(sourced),
        is_discrete=all(lineage.is_discrete for lineage in sourced),
        copied_from=sourced[-1].copied_from if sourced else None,
        is_received=any(lineage.is_received for lineage in lineages),
        is_pending=any(lineage.is_pending for lineage in lineages),
    )
