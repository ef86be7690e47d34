"""The fixtures. `dist_world` and `collectives` run in ranks, `dist_run` in the controller."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .._launch.results import CallResults
    from .._rank.main import Rank
    from .._rank.world import World
    from .._report.trace import Trace

RANK = pytest.StashKey["Rank"]()


def _this_rank(request: pytest.FixtureRequest) -> Rank:
    if RANK not in request.config.stash:
        pytest.fail(
            f"the {request.fixturename} fixture exists only in ranks:"
            " mark this test with @pytest.mark.dist",
            pytrace=False,
        )
    return request.config.stash[RANK]


# In a rank the session is one test long, and the widest scope lets every other fixture use these.
@pytest.fixture(scope="session")
def dist_world(request: pytest.FixtureRequest) -> World:
    """This rank's place in the world: rank, size, device, backend, mesh and shared_dir."""
    return _this_rank(request).world


@pytest.fixture(scope="session")
def collectives(request: pytest.FixtureRequest) -> Trace:
    """This rank's live trace of collectives and transfers, since the test began."""
    return _this_rank(request).trace


# It keeps nothing between calls, so Hypothesis need not object to its scope.
@pytest.fixture(scope="session")
def dist_run(request: pytest.FixtureRequest) -> Callable[..., CallResults]:
    """dist_run(fn, *args, ranks=4) runs fn(*args) on a fresh world: see .values and .traces."""
    if RANK in request.config.stash:
        pytest.fail("dist_run starts its own world: remove this test's dist marker", pytrace=False)
    from .controller.hooks import CONTROLLER

    controller = request.config.stash[CONTROLLER]

    def dist_run(function: Callable[..., Any], /, *args: Any, **arguments: Any) -> CallResults:
        __tracebackhide__ = True
        return controller.current_worlds().call(function, args, arguments)

    return dist_run


@pytest.fixture
def _dist_ranks(request: pytest.FixtureRequest) -> object:
    """Carries the world size of a test that has several."""
    return request.param
