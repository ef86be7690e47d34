"""Finds values that are not finite, without waiting for a GPU."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress

import torch

from ..._torch_private import replicas as private
from .digests import FLOATS, HostCopy

_REMEMBERED = 1 << 16  # Reductions.
_SAMPLED_ELEMENTS = 1 << 14  # Of each.


def _summary_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return one number that is finite if the tensor is. A sum would overflow in float16."""
    return tensor.amax() if tensor.dtype is torch.float16 else tensor.sum()


class FiniteCheck:
    """Which tensors are not finite, once the work queued on their devices so far is done."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        names_by_device: dict[torch.device, list[str]] = {}
        for name, tensor in tensors.items():
            if tensor.dtype in FLOATS and private.has_plain_memory(tensor) and tensor.numel():
                names_by_device.setdefault(tensor.device, []).append(name)
        self._copies = []
        for device, names in names_by_device.items():
            summaries = torch.zeros(len(names), dtype=torch.float64, device=device)
            for place, name in enumerate(names):
                summaries[place] = _summary_of(tensors[name])
            self._copies.append((names, HostCopy(summaries)))

    def is_ready(self) -> bool:
        return all(copy.is_ready() for _, copy in self._copies)

    def read(self) -> list[str]:
        """Return the names of those that are not finite. Call this only once it is ready."""
        found = []
        for names, copy in self._copies:
            for name, summary in zip(names, copy.tensor.tolist(), strict=True):
                if not math.isfinite(summary):
                    found.append(name)
        return found


class ReductionLog:
    """Notes whether the gradients that this rank gives to each reduction are finite.

    A reduction spreads one rank's NaN to all, so only its input shows where that came from. A GPU
    writes each answer straight to pinned memory, which is read only if a parameter goes bad.
    """

    def __init__(self) -> None:
        self.count = 0
        self._summaries: torch.Tensor | None = None
        self._is_pinned = False

    def prepare(self) -> None:
        """Make room as a model is wrapped, since pinning memory may wait for calls in flight."""
        on_gpu = torch.cuda.is_initialized()
        if self._summaries is None or (on_gpu and not self._is_pinned):
            with torch.inference_mode(False):
                self._summaries = torch.zeros(_REMEMBERED, dtype=torch.float32, pin_memory=on_gpu)
            self._is_pinned = on_gpu

    def note(self, inputs: list[torch.Tensor]) -> None:
        """Note the tensors that a backward pass is about to reduce."""
        if self._summaries is None:
            return
        no_function_mode, no_dispatch_mode = private.without_modes()
        with no_function_mode, no_dispatch_mode, suppress(RuntimeError):  # It may be out of memory.
            for gradients in inputs:
                self._note(gradients, self._summaries)

    def _note(self, gradients: torch.Tensor, summaries: torch.Tensor) -> None:
        if not (gradients.is_cpu or (gradients.is_cuda and self._is_pinned)):
            return
        if gradients.dtype not in FLOATS or gradients.is_sparse or gradients.requires_grad:
            return
        if not gradients.is_contiguous() or not (size := gradients.numel()):
            return
        if size > _SAMPLED_ELEMENTS:
            gradients = gradients.view(-1)[:: size // _SAMPLED_ELEMENTS + 1]
        summaries[self.count % _REMEMBERED].copy_(_summary_of(gradients), non_blocking=True)
        self.count += 1

    def first_not_finite(self, start: int, end: int) -> int | None:
        """Return the number of the first such reduction in a range that the GPU has finished."""
        if self._summaries is None or self.count - start > _REMEMBERED:
            return None
        summaries = self._summaries.tolist()
        for number in range(start, end):
            if not math.isfinite(summaries[number % _REMEMBERED]):
                return number
        return None
