"""The fixture that starts a world from an ordinary test."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

from .hooks import CONTROLLER

if TYPE_CHECKING:
    from ..._launch.results import CallResults


# It keeps nothing between calls, so Hypothesis need not object to its scope.
@pytest.fixture(scope="session")
def dist_run(request: pytest.FixtureRequest) -> Callable[..., CallResults]:
    """dist_run(fn, *args, ranks=4) runs fn(*args) on a fresh world: see .values and .traces."""
    if CONTROLLER not in request.config.stash:
        pytest.fail("dist_run starts its own world: remove this test's dist marker", pytrace=False)
    controller = request.config.stash[CONTROLLER]

    def dist_run(function: Callable[..., Any], /, *args: Any, **arguments: Any) -> CallResults:
        __tracebackhide__ = True
        return controller.current_worlds().call(function, args, arguments)

    return dist_run
