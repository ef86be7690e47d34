"""A folder of arrays that several processes write, with each distinct array stored once."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import numpy

from .._model.training import Array


@dataclass(frozen=True)
class ArrayFolder:
    """A file is named after its content, so replicas and unchanged weights take no more room.

    The folder lasts for one comparison, and so has no version.
    """

    path: Path

    def save(self, array: Array) -> str:
        """Store a flat array, and return its name."""
        data = numpy.ascontiguousarray(array).data
        name = f"{hashlib.sha1(data, usedforsecurity=False).hexdigest()}.{array.dtype.name}"
        if not (self.path / name).exists():
            draft = self.path / f"{os.getpid()}.draft"
            draft.write_bytes(data)
            draft.replace(self.path / name)
        return name

    def load(self, name: str) -> Array:
        """Return an array that is read from its file only as far as it is used."""
        file, dtype = self.path / name, name.rpartition(".")[2]
        if not file.stat().st_size:  # An empty file cannot be mapped.
            return numpy.empty(0, dtype)
        return numpy.asarray(numpy.memmap(file, dtype, mode="r"))

    def remove(self, names: set[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)
