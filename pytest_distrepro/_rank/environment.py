"""What this rank has really loaded."""

from __future__ import annotations

import platform

import torch

from .._model.channel import RankStart


def describe(start: RankStart) -> dict[str, str]:
    """Called once the rank has joined its world, and again when its body is over."""
    return {"python": platform.python_version(), "torch": str(torch.__version__)}
