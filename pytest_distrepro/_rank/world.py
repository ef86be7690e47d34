"""What the `dist_world` fixture gives."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    backend: str  # "gloo", "nccl" or "fake".
    shared_dir: Path = field(repr=False)  # One folder for all the ranks of a node.

    @cached_property
    def mesh(self) -> DeviceMesh:
        """A one-dimensional mesh of all ranks."""
        return init_device_mesh(self.device.type, (self.size,))
