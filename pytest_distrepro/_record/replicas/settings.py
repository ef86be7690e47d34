"""Reads an optimizer's settings. Those that are tensors are left out, as that would sync a GPU."""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple


class OptimizerSettings(NamedTuple):
    rates: str  # The distinct learning rates, to be shown.
    has_rate: bool  # One of them is not zero.
    digest: int  # Of all the settings.


def settings_of(optimizer: Any) -> OptimizerSettings:
    groups = []
    for group in optimizer.param_groups:
        groups.append({name: value for name, value in group.items() if _is_plain(value)})
    rates = [group["lr"] for group in groups if isinstance(group.get("lr"), int | float)]
    shown = ", ".join(dict.fromkeys(f"{rate:.6g}" for rate in rates))
    return OptimizerSettings(shown, any(rates), zlib.crc32(repr(groups).encode()))


def _is_plain(setting: object) -> bool:
    if isinstance(setting, tuple):
        return all(map(_is_plain, setting))
    return isinstance(setting, int | float)
