"""The folder that a job's nodes share. Creating a directory is their only way to take turns.

job-N/                  one for each job that has been given this --dir
    distrepro-watch-V   the marker: V is the format's version, and it holds the pickles' layouts
    node-K/
        reports.P       the node's tape, which the coordinator trims once it has saved its state
        orders-E.P      a tape from the coordinator of epoch E, which the node trims
        left            the node has ended well
    judge-E/            whoever made the highest of these is the coordinator
    state               the coordinator's `JobState`, with how far it has read each tape
    world_W/            a world's report and `run.json`, as in any artifact
"""

from __future__ import annotations

import os
import pickle
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from .._attach.tape import private
from .._model.errors import InputError
from .._model.run import Run
from .._model.verdicts import Verdict
from .._report.artifacts import NotKeptError, keep_artifacts
from .._storage.schemas import Load
from .._supervise.clock import Clock
from .format import MARKER, VERSION, loader
from .messages import SILENCE
from .state import JobState

_MARKER_NAME = "distrepro-watch-"


def _numbers(folder: Path, prefix: str) -> list[int]:
    endings = (name.removeprefix(prefix) for name in os.listdir(folder) if name.startswith(prefix))  # noqa: PTH208
    return sorted(int(ending) for ending in endings if ending.isdecimal())


def _claim(folder: Path) -> bool:
    try:
        folder.mkdir(mode=0o700)
    except FileExistsError:
        return False
    return True


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @classmethod
    def find(cls, path: Path) -> JobFolder | None:
        """The job at a path, or the latest one below it."""
        latest = [path / f"job-{number}" for number in _numbers(path, "job-")[-1:]]
        for folder in filter(Path.is_dir, (path, *latest)):
            if versions := _numbers(folder, _MARKER_NAME):
                if versions[-1] > VERSION:
                    raise InputError(f"{folder} needs a newer pytest-distrepro")
                return cls(folder)
        return None

    @classmethod
    def current(cls, root: Path, clock: Clock) -> JobFolder:
        """The job that is under way in `root`, or else a new one."""
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        number = max(_numbers(root, "job-"), default=0)
        if not number or not cls(root / f"job-{number}").can_be_joined(clock):
            number += 1
        _claim(path := root / f"job-{number}")
        # Every node writes the same bytes. None truncates the file, since others may be reading it.
        marker = private(path / f"{_MARKER_NAME}{VERSION}", os.O_WRONLY | os.O_CREAT)
        with os.fdopen(marker, "wb") as file:
            file.write(MARKER)
        return cls(path)

    def loader(self) -> Load:
        """Return the function that loads this folder's pickles, whichever release wrote them."""
        version = max(_numbers(self.path, _MARKER_NAME))
        return loader(version, self._marker(version))

    def _marker(self, version: int) -> bytes:
        return (self.path / f"{_MARKER_NAME}{version}").read_bytes()

    def can_be_joined(self, clock: Clock) -> bool:
        """A job that was killed looks like one that runs, but for its nodes' heartbeats."""
        if not self.path.is_dir():
            return False
        for version in _numbers(self.path, _MARKER_NAME):
            if version != VERSION or not MARKER.startswith(self._marker(version)):
                return False  # Another release's nodes could not read our messages.
        if not self.nodes():  # Its first node is arriving, unless the folder is someone else's.
            return all(
                file.name.startswith((_MARKER_NAME, "node-")) for file in self.path.iterdir()
            )
        # Only a few nodes are listened to: each that arrives does this, and there may be thousands.
        present = [node for node in self.nodes() if not self.has_left(node)]
        heartbeats = self.heartbeats({*present[:2], *present[-2:]}, clock)
        return any(not self.has_left(node) for node in heartbeats)

    def heartbeats(self, nodes: Iterable[int], clock: Clock) -> Iterator[int]:
        """Yield each of these nodes once it has written to its tape, or has left.

        A node that does neither for `SILENCE` seconds is never yielded.
        """
        unheard = {node: self._written(node) for node in nodes}
        give_up = clock.now() + SILENCE
        while unheard and clock.now() < give_up:
            clock.sleep(0.1)
            for node, before in list(unheard.items()):
                if self._written(node) != before or self.has_left(node):
                    del unheard[node]
                    yield node

    def _written(self, node: int) -> tuple[int, int] | None:
        """Return the number and the size of the last segment of a node's tape."""
        stem = self.reports(node)
        for part in _numbers(stem.parent, f"{stem.name}.")[-1:]:
            # It may just have been trimmed. It is opened because NFS's stat is stale.
            with suppress(FileNotFoundError), Path(f"{stem}.{part}").open("rb") as file:
                return part, file.seek(0, os.SEEK_END)
        return None

    def nodes(self) -> list[int]:
        return _numbers(self.path, "node-")

    def add_node(self) -> int:
        return next(node for node in count(len(self.nodes())) if _claim(self._of(node)))

    def _of(self, node: int) -> Path:
        return self.path / f"node-{node}"

    def reports(self, node: int) -> Path:
        return self._of(node) / "reports"

    def orders(self, node: int, epoch: int) -> Path:
        return self._of(node) / f"orders-{epoch}"

    def leave(self, node: int) -> None:
        with suppress(OSError):  # On a full disk the node is taken for dead, which harms nobody.
            (self._of(node) / "left").touch(mode=0o600)

    def has_left(self, node: int) -> bool:
        """By a listing, because NFS remembers that a name was not there."""
        return "left" in os.listdir(self._of(node))  # noqa: PTH208

    def epoch(self) -> int:
        """Return how many coordinators the job has had."""
        return max(_numbers(self.path, "judge-"), default=0)

    def claim_epoch(self, epoch: int) -> bool:
        return _claim(self.path / f"judge-{epoch}")

    def save_state(self, epoch: int, state: JobState) -> int:
        """Replace the saved state at once, or not at all. Return its size in bytes."""
        unfinished = self.path / f"judge-{epoch}" / "state"
        try:
            size = unfinished.write_bytes(pickle.dumps(state, protocol=5))
            unfinished.replace(self.path / "state")
        finally:
            unfinished.unlink(missing_ok=True)
        return size

    def load_state(self, load: Load) -> JobState:
        saved = self.saved_state()
        state = load(saved) if saved else JobState()
        if not isinstance(state, JobState):
            raise pickle.UnpicklingError(f"{self.path / 'state'} is not a job's state")
        return state

    def saved_state(self) -> bytes | None:
        try:
            return (self.path / "state").read_bytes()
        except FileNotFoundError:
            return None

    def worlds(self) -> list[int]:
        """Those that have been kept."""
        return _numbers(self.path, "world_")

    def world(self, number: int) -> Path:
        return self.path / f"world_{number}"

    def keep_world(self, epoch: int, number: int, run: Run, verdicts: Sequence[Verdict]) -> Path:
        """Written aside, so that nobody reads half of it."""
        whole = keep_artifacts(self.path / f"judge-{epoch}", f"world {number}", run, verdicts)
        self.drop_world(number)
        try:
            return whole.rename(self.world(number))
        except OSError as error:
            raise NotKeptError(f"the evidence stays in {whole}: {error.strerror}") from None

    def drop_world(self, number: int) -> None:
        shutil.rmtree(self.world(number), ignore_errors=True)
