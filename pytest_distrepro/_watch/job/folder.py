"""The folder that a job's nodes share. Creating a directory is their only way to take turns.

job-N/                  one for each job that has been given this --dir
    distrepro-watch-1   says what this is, and its format's version
    node-K/
        reports.P       the node's tape, which the judge trims once it has saved its state
        orders-T.P      a tape from judge T, which the node trims
        left            the node has ended well
    judge-T/            whoever made the highest of these is the judge
    state               the judge's roster, with how far it has read each tape
    world_W/            a world's report and `run.json`, as in any artifact
"""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from ..._model.errors import InputError
from ..._model.run import Run
from ..._model.verdicts import Verdict
from ..._report.artifacts import keep_artifacts
from .messages import SILENCE

_FORMAT, _VERSION = "distrepro-watch-", 1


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
            versions = _numbers(folder, _FORMAT)
            if versions == [_VERSION]:
                return cls(folder)
            if versions:
                raise InputError(f"{folder} needs a newer pytest-distrepro")
        return None

    @classmethod
    def current(cls, root: Path) -> JobFolder:
        """The job that is under way in `root`, or else a new one."""
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        number = max(_numbers(root, "job-"), default=0)
        if not number or not cls(root / f"job-{number}").is_under_way():
            number += 1
        _claim(path := root / f"job-{number}")
        (path / f"{_FORMAT}{_VERSION}").touch(mode=0o600)
        return cls(path)

    def is_under_way(self) -> bool:
        """A job that was killed looks like one that runs, but for its nodes' heartbeats."""
        if not self.path.is_dir():
            return False
        if not self.nodes():  # Its first node is arriving, unless the folder is someone else's.
            return all(file.name.startswith((_FORMAT, "node-")) for file in self.path.iterdir())
        before, give_up = self._written(), time.monotonic() + SILENCE
        while not self.is_over and time.monotonic() < give_up:
            time.sleep(0.1)
            if self._written() != before:
                return True
        return False

    def _written(self) -> dict[Path, int]:
        """Of a few nodes: every node that arrives does this, and there may be thousands."""
        present = [node for node in self.nodes() if not self.has_left(node)]
        sizes = {}
        for node in {*present[:2], *present[-2:]}:
            stem = self.reports(node)
            for part in _numbers(stem.parent, f"{stem.name}.")[-1:]:
                with (path := Path(f"{stem}.{part}")).open("rb") as file:  # NFS's stat is stale.
                    sizes[path] = file.seek(0, os.SEEK_END)
        return sizes

    def nodes(self) -> list[int]:
        return _numbers(self.path, "node-")

    def add_node(self) -> int:
        return next(node for node in count(len(self.nodes())) if _claim(self._of(node)))

    def _of(self, node: int) -> Path:
        return self.path / f"node-{node}"

    def reports(self, node: int) -> Path:
        return self._of(node) / "reports"

    def orders(self, node: int, term: int) -> Path:
        return self._of(node) / f"orders-{term}"

    def leave(self, node: int) -> None:
        (self._of(node) / "left").touch(mode=0o600)

    def has_left(self, node: int) -> bool:
        return (self._of(node) / "left").exists()

    @property
    def is_over(self) -> bool:
        return all(map(self.has_left, self.nodes()))

    def term(self) -> int:
        """The number of the judge in office; 0 before the first."""
        return max(_numbers(self.path, "judge-"), default=0)

    def claim_term(self, term: int) -> bool:
        return _claim(self.path / f"judge-{term}")

    def save_state(self, term: int, state: bytes) -> None:
        (unfinished := self.path / f"judge-{term}" / "state").write_bytes(state)
        unfinished.replace(self.path / "state")

    def state(self) -> bytes | None:
        try:
            return (self.path / "state").read_bytes()
        except FileNotFoundError:
            return None

    def worlds(self) -> list[int]:
        """Those that have been kept."""
        return _numbers(self.path, "world_")

    def world(self, number: int) -> Path:
        return self.path / f"world_{number}"

    def keep_world(self, term: int, number: int, run: Run, verdicts: Sequence[Verdict]) -> None:
        """Written aside, so that nobody reads half of it."""
        whole = keep_artifacts(self.path / f"judge-{term}", f"world {number}", run, verdicts)
        self.drop_world(number)
        whole.rename(self.world(number))

    def drop_world(self, number: int) -> None:
        shutil.rmtree(self.world(number), ignore_errors=True)
