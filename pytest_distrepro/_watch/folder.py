"""The folder that a job's nodes share.

It needs no locks. Wherever only one node may do something, the nodes race to create a directory.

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
from pathlib import Path

from .._attach.tape import private
from .._model.errors import InputError
from .._model.run import Run
from .._model.verdicts import Verdict
from .._report.artifacts import NotKeptError, keep_artifacts
from .._storage.schemas import Loader
from .._supervise.clock import Clock
from .format import MARKER, VERSION, loader
from .messages import SILENCE
from .state import JobState

_MARKER_NAME = "distrepro-watch-"


def _numbers(folder: Path, prefix: str) -> list[int]:
    """Return, in order, each N for which the folder has an entry that is named `prefix` and N."""
    numbers = []
    for name in os.listdir(folder):  # noqa: PTH208
        ending = name.removeprefix(prefix)
        if name.startswith(prefix) and ending.isdecimal():
            numbers.append(int(ending))
    return sorted(numbers)


def _claim(folder: Path) -> bool:
    """Create a directory, and return whether this process was the first to do so."""
    try:
        folder.mkdir(mode=0o700)
    except FileExistsError:
        return False
    return True


@dataclass(frozen=True)
class JobFolder:
    """One `job-N` folder. The module's docstring lists what it holds."""

    path: Path

    @classmethod
    def find(cls, path: Path) -> JobFolder | None:
        """Return the job at a path, or the latest one below it, or None if there is neither."""
        latest = [path / f"job-{number}" for number in _numbers(path, "job-")[-1:]]
        for folder in filter(Path.is_dir, (path, *latest)):
            if versions := _numbers(folder, _MARKER_NAME):
                if versions[-1] > VERSION:
                    raise InputError(f"{folder} needs a newer pytest-distrepro")
                return cls(folder)
        return None

    @classmethod
    def current(cls, root: Path, clock: Clock) -> JobFolder:
        """Return the job that is under way in `root`, or else make a new one."""
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        number = max(_numbers(root, "job-"), default=0)
        if not number or not cls(root / f"job-{number}").can_be_joined(clock):
            number += 1
        path = root / f"job-{number}"
        _claim(path)
        # Every node writes the same bytes. None truncates the file, since others may be reading it.
        marker = private(path / f"{_MARKER_NAME}{VERSION}", os.O_WRONLY | os.O_CREAT)
        with os.fdopen(marker, "wb") as file:
            file.write(MARKER)
        return cls(path)

    def loader(self) -> Loader:
        """Return the function that loads this folder's pickles, whichever release wrote them."""
        version = max(_numbers(self.path, _MARKER_NAME))
        return loader(version, self._marker(version))

    def _marker(self, version: int) -> bytes:
        return (self.path / f"{_MARKER_NAME}{version}").read_bytes()

    def can_be_joined(self, clock: Clock) -> bool:
        """Return whether this job is starting or running, so that a new node belongs to it.

        A job that was killed looks like one that runs, except that its nodes have no heartbeat.
        """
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
        unheard = {node: self._end_of_tape(node) for node in nodes}
        deadline = clock.now() + SILENCE
        while unheard and clock.now() < deadline:
            clock.sleep(0.1)
            for node, before in list(unheard.items()):
                if self._end_of_tape(node) != before or self.has_left(node):
                    del unheard[node]
                    yield node

    def _end_of_tape(self, node: int) -> tuple[int, int] | None:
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
        """Claim the next free number for a new node, and return it."""
        node = len(self.nodes())
        while not _claim(self._node_folder(node)):
            node += 1
        return node

    def _node_folder(self, node: int) -> Path:
        return self.path / f"node-{node}"

    def reports(self, node: int) -> Path:
        return self._node_folder(node) / "reports"

    def orders(self, node: int, epoch: int) -> Path:
        return self._node_folder(node) / f"orders-{epoch}"

    def leave(self, node: int) -> None:
        with suppress(OSError):  # On a full disk the node is taken for dead, which harms nobody.
            (self._node_folder(node) / "left").touch(mode=0o600)

    def has_left(self, node: int) -> bool:
        """Look in a listing, because NFS remembers for a while that a name was not there."""
        return "left" in os.listdir(self._node_folder(node))  # noqa: PTH208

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

    def load_state(self, load: Loader) -> JobState:
        """Return the saved state, or that of a job which has only just begun."""
        saved = self.saved_state()
        if not saved:
            return JobState()
        state = load(saved)
        if not isinstance(state, JobState):
            raise pickle.UnpicklingError(f"{self.path / 'state'} is not a job's state")
        return state

    def saved_state(self) -> bytes | None:
        try:
            return (self.path / "state").read_bytes()
        except FileNotFoundError:
            return None

    def worlds(self) -> list[int]:
        """Return the numbers of the worlds whose evidence has been kept."""
        return _numbers(self.path, "world_")

    def world(self, number: int) -> Path:
        return self.path / f"world_{number}"

    def keep_world(self, epoch: int, number: int, run: Run, verdicts: Sequence[Verdict]) -> Path:
        """Store a world's report and records, and return where.

        They are written aside and then moved into place, so that nobody reads half of them.
        """
        whole = keep_artifacts(self.path / f"judge-{epoch}", f"world {number}", run, verdicts)
        self.drop_world(number)
        try:
            return whole.rename(self.world(number))
        except OSError as error:
            raise NotKeptError(f"the evidence stays in {whole}: {error.strerror}") from None

    def drop_world(self, number: int) -> None:
        shutil.rmtree(self.world(number), ignore_errors=True)
