"""Tells the ranks how pytest-cov is measuring, if it is."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pytest


def coverage_options(config: pytest.Config) -> dict[str, Any] | None:
    """Return the arguments for a rank's own `Coverage`, or None if pytest-cov is not measuring."""
    measurer = getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None)
    if measurer is None or not measurer.started:
        return None
    top, settings = Path(measurer.topdir), measurer.cov.config

    def anchored(source: str) -> str:
        """Make a source that is a folder absolute. Any other source is the name of a module."""
        return str(top / source) if (top / source).is_dir() else source

    return {
        "data_file": str(top / settings.data_file),
        "config_file": settings.config_file or False,
        "branch": settings.branch,
        "source": settings.source and list(map(anchored, settings.source)),
    }
