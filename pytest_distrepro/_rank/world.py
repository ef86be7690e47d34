"""The object that the `dist_world` fixture gives to a test."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


@dataclass(frozen=True)
class World:
    """One rank's place in its world.

    Put tensors on `device`, so that the test runs on gloo and on NCCL alike.
    """

    rank: int
    size: int
    device: torch.device
    backend: str  # "gloo", "nccl" or "fake".
    shared_dir: Path = field(repr=False)  # One folder for all the ranks of a node.
    _assert_replicated: Callable[[object, Any], None] | None = field(
        default=None, repr=False, compare=False
    )

    @cached_property
    def mesh(self) -> DeviceMesh:
        """Return a one-dimensional mesh of all ranks."""
        return init_device_mesh(self.device.type, (self.size,))

    def assert_replicated(self, value: object, group: dist.ProcessGroup | None = None) -> None:
        """Raise `DivergenceError` on every member unless `value` is the same on all, bit for bit.

        The value is a tensor, a module, or nested dicts and lists of them. Call this on every
        member of `group`, which by default is the whole world. It adds no collective.
        """
        __tracebackhide__ = True
        if self._assert_replicated is None:
            raise RuntimeError("only the World that the dist_world fixture gives has other ranks")
        self._assert_replicated(value, group)
