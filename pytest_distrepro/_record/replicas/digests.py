"""Digests of tensors, at the speed of memory and without waiting for a GPU.

A tensor's bytes are laid out in rows of 496 words, and each column is summed as integers, on the
tensor's own device. That is exact, so equal tensors give equal sums whatever the order of the
additions, and a change to any one bit changes a sum. Only the sums and the last, short row reach
the host, which makes a checksum of them.
"""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Sequence

import torch

from ..._model.replicas import DIGEST_SIZE
from ..._torch_private import replicas as private

# Sums run twice as fast over a multiple of 16. The prime keeps the rows of a matrix from lining up,
# so that swapping two moves values between columns.
_COLUMNS = 16 * 31
_WORD = 8
_ROW = _COLUMNS * _WORD
_SAMPLED = 64  # Elements of each gradient.


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _folded(tensor: torch.Tensor) -> list[torch.Tensor]:
    data = bytes_of(tensor)
    rows = data.numel() // _ROW
    if rows < 2:
        return [data]
    if data.storage_offset() % _WORD:
        data = data.clone()
    body, rest = data.tensor_split([rows * _ROW])
    return [body.view(torch.int64).view(rows, _COLUMNS).sum(0).view(torch.uint8), rest]


def sample_of(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Evenly spaced elements of each. Those on another device than the first are left out."""
    plain = [each for each in tensors if private.has_plain_memory(each)]
    samples = [
        each.reshape(-1)[:: each.numel() // _SAMPLED + 1]
        for each in plain
        if each.device == plain[0].device
    ]
    return torch.cat(samples) if samples else torch.empty(0)


class Digests:
    """Of tensors as they are once the work queued on their devices so far is done."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        pieces: dict[torch.device, list[torch.Tensor]] = defaultdict(list)
        self._spans: list[tuple[torch.device, int] | None] = []  # None: it cannot be read.
        for tensor in tensors:
            if private.has_plain_memory(tensor):
                folded = _folded(tensor)
                pieces[tensor.device] += folded
                self._spans.append((tensor.device, sum(piece.numel() for piece in folded)))
            else:
                self._spans.append(None)
        self._on_host = {
            device: torch.cat(some).to("cpu", non_blocking=True) for device, some in pieces.items()
        }
        self._copies = [
            torch.cuda.current_stream(device).record_event()
            for device in pieces
            if device.type == "cuda"
        ]

    def are_ready(self) -> bool:
        return all(copy.query() for copy in self._copies)

    def read(self) -> bytes:
        """`DIGEST_SIZE` bytes for each tensor, once they are ready."""
        unread = {device: data.numpy() for device, data in self._on_host.items()}
        digests = bytearray()
        for span in self._spans:
            checksum = 0
            if span:
                device, size = span
                checksum = zlib.crc32(unread[device][:size].data)
                unread[device] = unread[device][size:]
            digests += checksum.to_bytes(DIGEST_SIZE)
        return bytes(digests)
