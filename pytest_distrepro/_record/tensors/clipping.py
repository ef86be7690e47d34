"""Notes by how much each gradient is clipped, so that it can also be compared as it was before."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from ..._torch_private.replicas import unobserved
from ..._torch_private.training import CLIPPING, local_values


class Clipping:
    """The factor is measured on this rank's shard, as a DTensor's norm would need a collective."""

    def __init__(self) -> None:
        self.factors: dict[int, float] = {}  # By the parameter's id, until its step takes it.

    @contextmanager
    def hooked(self) -> Iterator[None]:
        clip = getattr(*CLIPPING[0])

        def clip_and_note(parameters: Any, *args: Any, **kwargs: Any) -> None:
            parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
            clipped = [parameter for parameter in parameters if parameter.grad is not None]
            before = list(map(_length_of_gradient, clipped))
            clip(parameters, *args, **kwargs)
            for parameter, length in zip(clipped, before, strict=True):
                after = _length_of_gradient(parameter)
                self.factors[id(parameter)] = length / after if 0 < after < math.inf else 1

        with ExitStack() as stack:
            for owner, name in CLIPPING:
                stack.enter_context(patch.object(owner, name, clip_and_note))
            yield


def _length_of_gradient(parameter: Any) -> float:
    with unobserved():
        values = local_values(parameter.grad).detach().to_dense()
        return float(torch.linalg.vector_norm(values.abs(), dtype=torch.float64))
