"""The pytest entry point. It loads on every pytest run, so it imports next to nothing."""

from __future__ import annotations

import pytest

from ._plugin import options
from ._plugin.controller import hooks
from ._plugin.controller.fixtures import dist_run
from ._plugin.marker import _dist_ranks, parametrize_sizes
from ._plugin.worker.fixtures import collectives, dist_world

__all__ = ["_dist_ranks", "collectives", "dist_run", "dist_world"]


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    """Read the options. In the pytest that the user started, register the controller's hooks."""
    config.addinivalue_line(
        "markers",
        "dist(ranks, min_ranks, backend, timeout, env, init, faults, checks, seed, jitter,"
        " strict, weightless, explore, parity): run the test on several torch ranks, and check that"
        " their collectives agree.",
    )
    config.stash[options.SETTINGS] = options.read_settings(config)
    if not config.pluginmanager.has_plugin(options.TEMPLATE_PLUGIN):
        hooks.register(config)


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    parametrize_sizes(metafunc)
