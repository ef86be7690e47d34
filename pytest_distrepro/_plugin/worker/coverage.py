"""Counts the ranks' lines in pytest-cov's measurement."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from ..._rank.main import Rank


@dataclass(frozen=True)
class Covered:
    """A body that leaves a data file beside the controller's, where pytest-cov combines them."""

    body: Callable[[Rank], None]
    options: dict[str, Any]

    @classmethod
    def if_measuring(
        cls, config: pytest.Config, body: Callable[[Rank], None]
    ) -> Callable[[Rank], None]:
        measurer = getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None)
        if measurer is None or not measurer.started:
            return body
        top, settings = Path(measurer.topdir), measurer.cov.config
        options = {
            "data_file": str(top / settings.data_file),
            "config_file": settings.config_file or False,
            "branch": settings.branch,
            "source": settings.source
            and [str(top / each) if (top / each).is_dir() else each for each in settings.source],
        }
        return cls(body, options)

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
