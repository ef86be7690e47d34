"""The findings of an exploration. No rule yields them, since each rests on several runs."""

from __future__ import annotations

from dataclasses import dataclass

from .._model.findings import Finding, Kind
from .._model.reads import Applied, Read, Source


@dataclass(frozen=True, kw_only=True)
class LatentHang(Finding):
    """The program passes, and hung in two reruns in which one answer was changed."""

    kind: Kind = Kind.LATENT_HANG
    read: Read
    source: Source
    ranks: tuple[int, ...]  # The ranks that got the other answer.
    applied: Applied
    hang: Finding  # What the rules found in the second rerun.


@dataclass(frozen=True, kw_only=True)
class NotExplored(Finding):
    """The program passes, and failed in the run that was to log its reads."""

    kind: Kind = Kind.NOT_CHECKED
    reason: str
