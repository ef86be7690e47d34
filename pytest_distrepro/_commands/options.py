"""Options that several subcommands take."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from .._model.errors import InputError
from .._model.spec import DEFAULT_TIMEOUT


def add_timeout(add_argument: Callable[..., object]) -> None:
    add_argument(
        "--timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="report a stall after this long without progress (default: %(default)g)",
    )


def add_strict(add_argument: Callable[..., object]) -> None:
    add_argument("--strict", action="store_true", help="make every warning finding an error")


def add_virtual_gpus(add_argument: Callable[..., object]) -> None:
    add_argument(
        "--virtual-gpus",
        action="store_true",
        help="give each rank a virtual GPU, and use NCCL: no real card is needed",
    )


def check_folder(folder: Path) -> None:
    """Before any work is done whose result is to go there."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not nearest.is_dir():
        raise InputError(f"cannot write into {folder}: {nearest} is a file")
