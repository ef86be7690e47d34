"""What the controller sends to be run: first in a template, then in each of its ranks."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import pytest

from .. import compat, parameters
from .example import pinned_example
from .fixtures import RANK
from .session import TemplateSession

if TYPE_CHECKING:
    from ..._rank.main import Rank


@dataclass(frozen=True)
class PytestHost:
    """Starts a template's pytest, with the user's arguments and the plugins that they named."""

    args: tuple[str, ...]
    plugins: tuple[str, ...]

    def __call__(self, serve: Callable[[], NoReturn]) -> None:
        TemplateSession.current = session = TemplateSession(serve)
        pytest.main(list(self.args), [*self.plugins, session])


@dataclass(frozen=True)
class Collect:
    """A preload that imports and collects one test module."""

    path: Path

    def __call__(self) -> None:
        TemplateSession.current.collect(self.path)


@dataclass(frozen=True)
class ItemBody:
    """A body that runs one item, and tells the controller what pytest made of it.

    `fingerprints` are those of the item's parameters in the controller. `example` is a pickle of
    what Hypothesis has drawn there.
    """

    path: Path
    nodeid: str
    fingerprints: dict[str, bytes]
    example: bytes | None

    def __call__(self, rank: Rank) -> None:
        from ..._rank.joining import ASKS_FOR_DEVICE_ID  # It imports torch, which only ranks have.

        if (item := self._find(rank)) is None:
            return
        config = item.config
        config.stash[RANK] = rank
        rank.recorder.sites.outermost = compat.TEST_CALLER
        own_folder = rank.world.shared_dir.with_name(f"rank{rank.world.rank}")
        own_folder.mkdir(parents=True, exist_ok=True)
        compat.move_temporary_paths(config, own_folder)
        if rank.start.spec.init and rank.start.spec.semantics.on_gpu:
            # pytest puts the user's filters before the rank's own.
            item.add_marker(pytest.mark.filterwarnings(f"ignore:{ASKS_FOR_DEVICE_ID}"))
        example: AbstractContextManager[None] = nullcontext()
        if self.example is not None:
            example = pinned_example(item, pickle.loads(self.example), rank)
        with example, TemplateSession.current.relay.passing_on(item, rank):
            config.hook.pytest_runtest_protocol(item=item, nextitem=None)

    def _find(self, rank: Rank) -> pytest.Item | None:
        """Return this process's copy of the item. If it has none that is equal, fail the rank."""
        items = TemplateSession.current.items
        item = items.get((self.path, self.nodeid))
        if item is None:  # xdist's loadgroup mode adds "@group" to a worker's ids.
            item = items.get((self.path, self.nodeid.rpartition("@")[0]))
        if item is None:
            problem = f"the ranks did not collect {self.nodeid}: its parameters differ"
        else:
            ours = parameters.fingerprints(item)
            differing = [name for name in ours if ours[name] != self.fingerprints.get(name)]
            if not differing:
                return item
            problem = f"the parameter {differing[0]!r} differs"
        rank.note("misuse", f"{problem} between processes. {parameters.ADVICE}.")
        rank.fail(LookupError(problem), "start-up")
        return None
