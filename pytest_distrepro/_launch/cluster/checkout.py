"""Tells whether two nodes have the same code, and translates paths between their copies of it."""

from __future__ import annotations

import hashlib
import io
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from ..._model.frames import is_library
from ..._model.records import Frame

_PACKAGE = Path(__file__).parents[2]
_SETTINGS = ("pyproject.toml", "pytest.toml", "pytest.ini", "tox.ini", "setup.cfg")


class SourceFile(NamedTuple):
    """What another node is told of one of node 0's files."""

    digest: str | None
    needed: bool  # Otherwise a node may lack it, as it lacks the reproducers written on node 0.


def _digest(path: Path) -> str | None:
    with suppress(OSError):
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return None


def foundations() -> dict[str, object]:
    """Return what two nodes must have in common before one can read the other's pickles."""
    digests = [_digest(path) for path in sorted(_PACKAGE.rglob("*.py"))]
    return {"Python": sys.version_info[:2], "pytest-distrepro": digests}


class ModuleSurvey:
    """Lists the user's source files that the nodes must agree on.

    Those are the modules that this process has imported, and the files beside them, which a rank
    may import later.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._seen: set[str] = set()
        self._folders: set[Path] = set()

    def new_files(self) -> dict[Path, SourceFile]:
        """Return the files that no earlier call has returned."""
        files = {_file_of(module) for module in list(sys.modules.values())} - self._seen
        self._seen |= files
        imported = set(filter(_is_users_source, map(Path, files)))
        nearby = set(self._sources_in(self._root))
        for path in imported:
            nearby.update(self._sources_in(path.parent))

        sources = {}
        for path in sorted(imported | nearby):
            if digest := _digest(path):
                is_needed = path in imported and path.is_relative_to(self._root)
                sources[path] = SourceFile(digest, is_needed)
        return sources

    def _sources_in(self, folder: Path) -> Iterator[Path]:
        """Yield the Python and settings files of a folder and its packages, but only once."""
        if folder not in self._folders:
            self._folders.add(folder)
            yield from folder.glob("*.py")
            yield from (folder / name for name in _SETTINGS)
            for marker in folder.glob("*/__init__.py"):
                if marker.parent != _PACKAGE:
                    yield from self._sources_in(marker.parent)


def _is_users_source(path: Path) -> bool:
    is_source = path.suffix == ".py" and path.is_absolute()
    return is_source and not is_library(str(path)) and not path.is_relative_to(_PACKAGE)


def _file_of(module: object) -> str:
    """Return a module's file without calling its `__getattr__`, which may import something."""
    with suppress(AttributeError):
        if isinstance(file := object.__getattribute__(module, "__file__"), str):
            return file
    return ""


def differing(sources: Mapping[Path, SourceFile]) -> list[Path]:
    """Return the files of which this machine has another version, or lacks one that is needed."""
    paths = []
    for path, source in sources.items():
        digest = _digest(path)
        if digest != source.digest and (digest or source.needed):
            paths.append(path)
    return paths


class _Mover(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that moves paths and stack frames from the folder `old` to the folder `new`."""

    old: Path
    new: Path

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Path) and value.is_relative_to(self.old):
            return Path, (str(self.new / value.relative_to(self.old)),)
        if type(value) is Frame and value.file.startswith(f"{self.old}/"):
            return Frame, (str(self.new) + value.file.removeprefix(str(self.old)), *value[1:])
        return super().reducer_override(value)


def moved(value: object, old: Path, new: Path) -> bytes:
    """Return a pickle in which the paths and stack frames under one folder are under another."""
    data = io.BytesIO()
    mover = _Mover(data)
    mover.old, mover.new = old, new
    mover.dump(value)
    return data.getvalue()
