"""Notices when the program writes to an asynchronous call's input before it waits for the call.

torch counts a tensor's in-place operations in a version counter, which the tensor shares with its
views. The counter is read as the call is issued, and again at the wait. The recorder must not keep
a tensor alive, so it holds an empty tensor that shares the counter.

Views of one buffer all share one counter. A write to one bucket would then look like a write to
the bucket that is in flight, so only a tensor that has a buffer to itself is followed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .._model.records import Collective
from .._torch_private import recording as private

_MOST_CALLS = 2048  # In flight and followed at one time.
# For an average, gloo itself divides the tensor in place.
_PLAIN_REDUCE_OPS = (None, "sum", "product", "min", "max")


class InputVersions:
    """The version that the input of each call in flight had, by the call's index."""

    def __init__(self) -> None:
        self._calls: dict[int, tuple[torch.Tensor, int]] = {}

    def note(self, index: int, record: Collective, arguments: Sequence[Any]) -> None:
        """Remember the version of the input among the arguments of a `ProcessGroup` method."""
        if record.through_host or record.parts or record.reduce_op not in _PLAIN_REDUCE_OPS:
            return  # gloo writes to the tensor through torch, which counts that too.
        tensors = list(_tensors_in(arguments))
        if not tensors or len(self._calls) >= _MOST_CALLS:
            return
        # Outputs come before inputs in every method.
        if (counter := private.version_counter(tensors[-1], tensors[:-1])) is not None:
            self._calls[index] = counter, private.version_of(counter)

    def was_written(self, index: int) -> bool:
        """Return whether the input has changed since the call, and stop following the call."""
        if index not in self._calls:
            return False
        counter, version = self._calls.pop(index)
        return private.version_of(counter) != version


def _tensors_in(values: Sequence[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)
