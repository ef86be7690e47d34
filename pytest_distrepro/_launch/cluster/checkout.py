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
    digest: str | None
    needed: bool  # Otherwise a node may lack it, as it lacks the reproducers written on node 0.


def _digest(path: Path) -> str | None:
    with suppress(OSError):
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return None


def foundations() -> dict[str, object]:
    """What two nodes must have in common before one can read the other's pickles."""
    digests = [_digest(path) for path in sorted(_PACKAGE.rglob("*.py"))]
    return {"Python": sys.version_info[:2], "pytest-distrepro": digests}


class ModuleSurvey:
    """The user's modules that this process has imported, and their neighbours, which a rank may."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._seen: set[str] = set()
        self._folders: set[Path] = set()

    def news(self) -> dict[Path, SourceFile]:
        """What no earlier call has given."""
        # Past any module's own `__getattr__`: a lazy one would import what it stands for.
        files = {_file_of(module) for module in list(sys.modules.values())} - self._seen
        self._seen |= files
        imported = {Path(file) for file in files if file.endswith(".py") and not is_library(file)}
        imported = {p for p in imported if p.is_absolute() and not p.is_relative_to(_PACKAGE)}
        folders = {self._root, *(path.parent for path in imported)}
        nearby = {path for folder in folders for path in self._sources_in(folder)}
        return {
            path: SourceFile(digest, path in imported and path.is_relative_to(self._root))
            for path in sorted(imported | nearby)
            if (digest := _digest(path))
        }

    def _sources_in(self, folder: Path) -> Iterator[Path]:
        if folder not in self._folders:
            self._folders.add(folder)
            yield from folder.glob("*.py")
            yield from (folder / name for name in _SETTINGS)
            for marker in folder.glob("*/__init__.py"):
                if marker.parent != _PACKAGE:
                    yield from self._sources_in(marker.parent)


def _file_of(module: object) -> str:
    with suppress(AttributeError):
        if isinstance(file := object.__getattribute__(module, "__file__"), str):
            return file
    return ""


def differing(sources: Mapping[Path, SourceFile]) -> list[Path]:
    """The files of which this machine has another version."""
    return [
        path
        for path, source in sources.items()
        if (digest := _digest(path)) != source.digest and (digest or source.needed)
    ]


class _Mover(cloudpickle.Pickler):  # type: ignore[misc]
    old: Path
    new: Path

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Path) and value.is_relative_to(self.old):
            return Path, (str(self.new / value.relative_to(self.old)),)
        if type(value) is Frame and value.file.startswith(f"{self.old}/"):
            return Frame, (str(self.new) + value.file.removeprefix(str(self.old)), *value[1:])
        return super().reducer_override(value)


def moved(value: object, old: Path, new: Path) -> bytes:
    """A pickle in which the paths and stack frames under one folder are under another."""
    mover = _Mover(data := io.BytesIO())
    mover.old, mover.new = old, new
    mover.dump(value)
    return data.getvalue()
