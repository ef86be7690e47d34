"""The debugging variables that change what blocks on NCCL, and what can be seen of it."""

from __future__ import annotations

import os
from typing import NamedTuple

from ..._model import backends

_TRUE = frozenset({"1", "y", "yes", "t", "true"})


class GroupSettings(NamedTuple):
    """What torch reads from the environment as it makes an NCCL group."""

    wait_blocks: bool = False  # `Work.wait()` holds the host until the call has ended.
    records_starts: bool = False  # It records an event before each call, and not only after it.


def group_settings(backend: str) -> GroupSettings:
    """Return the settings of a group that has just been made with this NCCL backend."""
    records_starts = backends.named(backend).records_starts or _is_on("NCCL_ENABLE_TIMING")
    return GroupSettings(_is_on("NCCL_BLOCKING_WAIT"), records_starts)


def launches_block() -> bool:
    """Return whether CUDA makes each launch wait for its kernel."""
    return os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"


def _is_on(old_name: str) -> bool:
    """Return whether torch reads a variable as true.

    It prefers the name that starts with `TORCH_`, and still takes the old one without it.
    """
    value = os.environ.get(f"TORCH_{old_name}", os.environ.get(old_name, ""))
    return value.lower() in _TRUE
