"""The bodies that need no pytest: a function, a script or a module.

A *body* is what a rank runs. It is pickled in the launcher, and called in each rank with the
`Rank`. This module is imported on both sides, so it does not import torch.
"""

from __future__ import annotations

import io
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any

import cloudpickle

from .._model.errors import InputError

if TYPE_CHECKING:
    from .main import Rank


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file name of a local function, which reports need and cloudpickle may drop."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickled(value: object, what: str) -> bytes:
    """Pickle a value of the user's, or raise an `InputError` that calls it `what`."""
    data = io.BytesIO()
    try:
        _Pickler(data).dump(value)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{what} cannot be sent between processes: {error}") from None
    return data.getvalue()


@dataclass(frozen=True)
class Call:
    """A body that calls a function, and sends back what it returns."""

    call: bytes  # Unpickled in the rank, where tensors among the arguments belong.
    path: tuple[str, ...]  # The caller's `sys.path`, which may have grown since the template began.

    @classmethod
    def of(cls, function: Callable[..., Any], *args: Any) -> Call:
        return cls(pickled((function, args), "the function and its arguments"), tuple(sys.path))

    def __call__(self, rank: Rank) -> None:
        sys.path += [folder for folder in self.path if folder not in sys.path]
        function, args = pickle.loads(self.call)
        rank.recorder.sites.outermost = Call.__call__.__code__
        rank.note("value", pickled(function(*args), "the function's result"))


@dataclass(frozen=True)
class Script:
    """A body that runs a file, or a folder with a `__main__.py`, as `python` would."""

    path: Path
    arguments: tuple[str, ...]

    def __call__(self, rank: Rank) -> None:
        from .scripts import run_as_main, run_path

        run_as_main(rank, partial(run_path, self.path), self.command)

    @property
    def command(self) -> list[str]:
        return [str(self.path), *self.arguments]


@dataclass(frozen=True)
class Module:
    """A body that runs a module as `python -m` would."""

    name: str
    arguments: tuple[str, ...]

    def __call__(self, rank: Rank) -> None:
        from .scripts import run_as_main, run_module

        run_as_main(rank, partial(run_module, self.name), ["-m", *self.arguments])

    @property
    def command(self) -> list[str]:
        return ["-m", self.name, *self.arguments]


Program = Script | Module


def program_named(name: str, arguments: Sequence[str], *, is_module: bool) -> Program:
    """Return the body for a script or module on the command line, after checking that it exists."""
    if is_module:
        package = name.partition(".")[0]  # To look any deeper would import it.
        if not package or not (PathFinder.find_spec(package, [""]) or find_spec(package)):
            raise InputError(f"no such module: {name}")
        return Module(name, tuple(arguments))
    path = Path(name)
    if not path.is_file() and not (path / "__main__.py").is_file():
        raise InputError(f"no such script: {name}")
    return Script(path, tuple(arguments))


@dataclass(frozen=True)
class InFolder:
    """A body that runs a program from another working folder."""

    folder: Path
    program: Program

    def __call__(self, rank: Rank) -> None:
        os.chdir(self.folder)
        self.program(rank)
