"""Whose line a frame is. The paths may be this machine's, or a dead job's."""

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
    """With its closing slash. No path starts with that of a package which is not installed."""
    spec = find_spec(package)
    return f"{Path(spec.origin).parent}/" if spec and spec.origin else "\0"


def _is_standard(file: str) -> bool:
    if "-packages/" in file:
        return False
    return file.startswith(_STANDARD_LIBRARY) or bool(_ANY_STANDARD_LIBRARY.search(file))


@cache
def is_machinery(file: str) -> bool:
    """Whether a file is torch's, pytest's, Python's or ours: never the line to look at."""
    if file.startswith((_OUR_PRIVATE_CODE, package_folder("torch"))):
        return True
    return _is_standard(file) or bool(_MACHINERY.search(file))


def is_library(file: str) -> bool:
    """Whether the user cannot edit a file: it is installed, or is no file at all."""
    return "-packages/" in file or file.startswith("<") or _is_standard(file)


def own_frames(stack: Stack) -> Stack:
    """The frames that the user can edit, or else all of them."""
    return tuple(frame for frame in stack if not is_library(frame.file)) or stack
