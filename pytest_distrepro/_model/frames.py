"""Tells the user's lines in a stack from those of libraries.

The paths may be this machine's, or come from the log of a job that ran elsewhere.
"""

from __future__ import annotations

import re
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from .records import Stack

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_OUR_PRIVATE_CODE = f"{Path(__file__).parents[1]}/_"
_ANY_STANDARD_LIBRARY = re.compile(r"/lib(64)?/python3[.\dt]*/")
_MACHINERY = re.compile(
    r"-packages/(torch|_pytest|pluggy|hypothesis)/"
    r"|/pytorch[^/]*/torch/|/torch/distributed/(distributed_c10d|c10d_logger)\.py$"  # From source.
    r"|/torchinductor_|/_hypothesis_|/bin/(pytest|distrepro)$|^<(frozen |eval_with_key>)"
    r"|^\?\?|\.(cpp|c|h)$"  # A dump's native frames.
)


@cache
def package_folder(package: str) -> str:
    """Return the prefix of the paths of a package's files, without importing it."""
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        return "\0"  # It is not installed, and no path starts with this.
    return f"{Path(spec.origin).parent}/"


def _is_standard(file: str) -> bool:
    if "-packages/" in file:
        return False
    return file.startswith(_STANDARD_LIBRARY) or bool(_ANY_STANDARD_LIBRARY.search(file))


@cache
def is_machinery(file: str) -> bool:
    """Return whether a file is torch's, pytest's, Python's or ours, and so never the cause."""
    if file.startswith((_OUR_PRIVATE_CODE, package_folder("torch"))):
        return True
    return _is_standard(file) or bool(_MACHINERY.search(file))


def is_library(file: str) -> bool:
    """Return whether the user cannot edit a file: it is installed, or is no file at all."""
    return "-packages/" in file or file.startswith("<") or _is_standard(file)


def own_frames(stack: Stack) -> Stack:
    """Return the frames that the user can edit, or else all of them."""
    return tuple(frame for frame in stack if not is_library(frame.file)) or stack
