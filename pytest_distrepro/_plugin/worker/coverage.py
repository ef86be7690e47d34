"""Counts the ranks' lines in pytest-cov's measurement."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..._rank.main import Rank


@dataclass(frozen=True)
class Covered:
    """Wraps a body, and leaves a data file beside the controller's, for pytest-cov to combine."""

    body: Callable[[Rank], None]
    options: dict[str, Any]

    def __call__(self, rank: Rank) -> None:
        from coverage import Coverage

        coverage = Coverage(data_suffix=True, **self.options)
        quiet = ["no-data-collected", "module-not-imported", "module-not-measured"]
        coverage.set_option("run:disable_warnings", quiet)
        coverage.start()
        try:
            self.body(rank)
        finally:
            coverage.stop()
            coverage.save()
