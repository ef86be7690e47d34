"""The fixtures that exist only in ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ..._rank.main import Rank
    from ..._rank.world import World
    from ..._report.trace import Trace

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
