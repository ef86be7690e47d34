"""Run pytest tests on many torch ranks, and name the rank and the line behind a hang.

PYTEST_DONT_REWRITE: rank processes import this package before they start pytest.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from ._model.errors import (
    DeadlockError,
    DistReproError,
    DivergenceError,
    DivergenceWarning,
    HangError,
    HazardWarning,
    ImbalanceError,
    LatentHangError,
    MismatchError,
    ParityError,
    RaceError,
    RankCrashError,
    StallError,
)

if TYPE_CHECKING:
    from ._model.records import Collective
    from ._plugin.original import Original, OriginalScript
    from ._rank.world import World
    from ._report.trace import Trace

__all__ = [
    "Collective",
    "DeadlockError",
    "DistReproError",
    "DivergenceError",
    "DivergenceWarning",
    "HangError",
    "HazardWarning",
    "ImbalanceError",
    "LatentHangError",
    "MismatchError",
    "Original",
    "OriginalScript",
    "ParityError",
    "RaceError",
    "RankCrashError",
    "StallError",
    "Trace",
    "World",
]

# Every pytest run imports this package, so what only some need waits until it is asked for.
_LAZY = {
    "Original": "._plugin.original",
    "OriginalScript": "._plugin.original",
    "Collective": "._model.records",
    "Trace": "._report.trace",
    "World": "._rank.world",
}

for _name in set(__all__) - set(_LAZY):
    globals()[_name].__module__ = __name__  # Reports then show the name that users import.


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __name__), name)
