"""What a launcher and its templates say to each other. The package's docstring has the order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from ..._model.channel import RankStart

if TYPE_CHECKING:
    from ..._rank.main import Rank

# Runs in a new template. It sets up what its jobs need, such as a pytest session, then calls its
# argument, which never returns.
Host = Callable[[Callable[[], NoReturn]], None]
Preload = Callable[[], None]


def plain_host(serve: Callable[[], NoReturn]) -> None:
    """Serve scripts and searches, which nearly always train."""
    from .warming import import_for_training

    import_for_training()
    serve()


@dataclass(frozen=True)
class Job:
    """A program to run on a world."""

    body: Callable[[Rank], None]  # Runs in each rank.
    preload: Preload | None = None  # Runs once in a template: imports. Equal ones do the same.
    shared_dir: Path | None = None  # By default, a folder that goes when the world does.
    # The timeout ends with `destroy_process_group`. Not for a test, which must always end.
    may_outlive_world: bool = False


class Setup(NamedTuple):
    """The first message to a template."""

    path: list[str]
    host: bytes  # Unpickled once `path` is in place.


class Load(NamedTuple):
    """Asks a template to run a pickled preload. It answers `Loaded` or `LoadFailed`."""

    preload: bytes


class Loaded(NamedTuple):
    unsafe: str | None  # Why ranks cannot be forked from the template now, if so.
    modules: int  # How many it has imported by now.


class LoadFailed(NamedTuple):
    message: str


class Start(NamedTuple):
    """Asks a template for one rank. For rank 0, the store's socket is sent right after it."""

    start: RankStart
    listener_follows: bool


class DumpStacks(NamedTuple):
    rank: int


class Exited(NamedTuple):
    """Tells the launcher that a rank has ended by itself. A negative code is a signal."""

    rank: int
    code: int


class End(NamedTuple):
    """Asks a template to kill the ranks and their children. It is echoed once they are gone."""
