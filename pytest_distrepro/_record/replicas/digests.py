"""Digests of tensors, at the speed of memory, in a few megabytes, and without waiting for a GPU.

A tensor's bytes are laid out in rows of 496 words, and each column is summed as integers, on the
tensor's own device. That is exact, so equal tensors give equal sums whatever the order of the
additions. The sums are then mixed into one word for each tensor, and only that reaches the host.

Nothing here allocates in proportion to a model. A tensor that cannot be read where it lies is
copied a piece at a time, and many tensors are summed a batch at a time.
"""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from ..._model.replicas import DIGEST_SIZE, UNREAD
from ..._torch_private import replicas as private

# Sums run twice as fast over a multiple of 16. The prime keeps the rows of a matrix from lining up,
# so that swapping two moves values between columns.
_COLUMNS = 16 * 31
_WORD = 8
_ROW = _COLUMNS * _WORD
# From 256 rows on, CUDA sums columns through a buffer that can be twice the size of its input.
_ROWS_AT_ONCE = 128
_PIECE = 1 << 20  # The most bytes that are copied at a time.
_BATCH = 64  # How many tensors' sums are held at a time.
_MIXER = 0x2545F4914F6CDD1D  # Any large odd number with irregular bits will do.

_SAMPLED_TENSORS = 256
_SAMPLED_ELEMENTS = 64  # Of each.
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class HostCopy:
    """A small tensor on its way from its device to the host."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor.to("cpu", non_blocking=True)
        self._arrival = None
        if tensor.is_cuda:
            self._arrival = torch.cuda.current_stream(tensor.device).record_event()

    def is_ready(self) -> bool:
        return self._arrival is None or self._arrival.query()


class Digests:
    """The digests of tensors as they are once the work queued on their devices so far is done."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._count = len(tensors)
        places_by_device: dict[torch.device, list[int]] = defaultdict(list)
        for place, tensor in enumerate(tensors):
            if private.has_plain_memory(tensor):
                places_by_device[tensor.device].append(place)
        self._copies: list[tuple[list[int], HostCopy]] = []
        for places in places_by_device.values():
            words = _words_of([tensors[place] for place in places])
            self._copies.append((places, HostCopy(words)))

    def are_ready(self) -> bool:
        return all(copy.is_ready() for _, copy in self._copies)

    def read(self) -> bytes:
        """Return `DIGEST_SIZE` bytes for each tensor. Call this only once they are ready."""
        digests = [UNREAD] * self._count
        for places, copy in self._copies:
            for place, word in zip(places, copy.tensor.tolist(), strict=True):
                checksum = zlib.crc32(word.to_bytes(_WORD, signed=True))
                digests[place] = checksum.to_bytes(DIGEST_SIZE)
        return b"".join(digests)


def pieces_of(tensor: torch.Tensor, most_bytes: int = _PIECE) -> Iterator[torch.Tensor]:
    """Yield views of at most so many bytes, which cover the tensor's elements in their order."""
    if tensor.nbytes <= most_bytes:
        yield tensor
        return
    slices_that_fit = most_bytes // (tensor.nbytes // len(tensor))
    if slices_that_fit:
        for start in range(0, len(tensor), slices_that_fit):
            yield tensor[start : start + slices_that_fit]
    else:
        for index in range(len(tensor)):
            yield from pieces_of(tensor[index], most_bytes)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's bytes. They are a copy unless its elements already lie in order."""
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def sample_of(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return a few elements of each of a few tensors, from the first one's device."""
    stride = len(tensors) // _SAMPLED_TENSORS + 1
    readable = []
    for tensor in tensors[::stride]:
        if private.has_plain_memory(tensor) and tensor.dtype in FLOATS:
            readable.append(tensor)
    samples = []
    for tensor in readable:
        if tensor.device != readable[0].device:
            continue
        if tensor.is_contiguous():
            samples.append(tensor.view(-1)[:: tensor.numel() // _SAMPLED_ELEMENTS + 1])
        else:
            first_piece = next(pieces_of(tensor, _SAMPLED_ELEMENTS * tensor.itemsize))
            samples.append(first_piece.reshape(-1))
    return torch.cat(samples) if samples else torch.empty(0)


def _words_of(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return one word for each of these tensors, which are all on one device."""
    device = tensors[0].device
    weights = _weights(device)
    words = torch.zeros(len(tensors), dtype=torch.int64, device=device)
    for start in range(0, len(tensors), _BATCH):
        batch = tensors[start : start + _BATCH]
        # Each tensor has a row for the sums of its whole rows, and one for what is left over.
        sums, rests = torch.zeros(2, len(batch), _COLUMNS, dtype=torch.int64, device=device)
        for tensor, its_sums, its_rest in zip(batch, sums, rests.view(torch.uint8), strict=True):
            if _lies_in_order(tensor):
                _add_in_place(tensor, its_sums, its_rest)
            else:
                _add_by_pieces(tensor, its_sums)
        # Half words are weighed, or changes to the top bits of two columns would cancel.
        halves = sums.add_(rests).view(torch.int32)
        torch.sum(halves * weights, dim=1, out=words[start : start + _BATCH])
    return words


def _weights(device: torch.device) -> torch.Tensor:
    """Return an irregular odd number for each half of each column."""
    weights = torch.arange(1, 2 * _COLUMNS + 1, device=device).mul_(_MIXER)
    return weights.bitwise_xor_(weights >> 29).mul_(_MIXER).bitwise_or_(1)


def _lies_in_order(tensor: torch.Tensor) -> bool:
    """Return whether the tensor's memory can be read as a sequence of words."""
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return False
    is_aligned = tensor.data_ptr() % _WORD == tensor.storage_offset() * tensor.itemsize % _WORD == 0
    return bool(is_aligned) or tensor.nbytes < _ROW


def _add_in_place(tensor: torch.Tensor, sums: torch.Tensor, rest: torch.Tensor) -> None:
    data = bytes_of(tensor)
    left_over = tensor.nbytes % _ROW
    if whole := tensor.nbytes - left_over:
        _add_rows(data[:whole], sums)
        data = data[whole:]
    if left_over:
        rest[:left_over].copy_(data)


def _add_by_pieces(tensor: torch.Tensor, sums: torch.Tensor) -> None:
    """Copy each piece into rows of zeros, at the column where it would lie in the whole."""
    start = 0
    for piece in pieces_of(tensor):
        end = start + piece.nbytes
        rows = torch.zeros((end // _ROW + 1) * _ROW, dtype=torch.uint8, device=tensor.device)
        rows[start:end].view(piece.dtype).view(piece.shape).copy_(piece)
        _add_rows(rows, sums)
        start = end % _ROW


def _add_rows(data: torch.Tensor, sums: torch.Tensor) -> None:
    """Add whole rows of bytes to the sums of the columns."""
    rows = data.view(torch.int64).view(-1, _COLUMNS)
    for start in range(0, len(rows), _ROWS_AT_ONCE**2):
        part = rows[start : start + _ROWS_AT_ONCE**2]
        in_blocks = len(part) - len(part) % _ROWS_AT_ONCE
        if in_blocks:
            blocks = part[:in_blocks].view(-1, _ROWS_AT_ONCE, _COLUMNS)
            sums.add_(blocks.sum(1).sum(0))
        if in_blocks < len(part):
            sums.add_(part[in_blocks:].sum(0))
