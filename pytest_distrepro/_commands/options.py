"""Options that several subcommands take."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from .._model.errors import InputError
from .._model.findings import OPTIONAL
from .._model.spec import DEFAULT_GPU_MEMORY, DEFAULT_TIMEOUT, checked_gpu_memory


def add_timeout(add_argument: Callable[..., object]) -> None:
    add_argument(
        "--timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="report a stall after this long without progress (default: %(default)g)",
    )


def add_env(add_argument: Callable[..., object]) -> None:
    add_argument(
        "--env",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a variable for the ranks, which a reproducer keeps (repeatable)",
    )


def env_from(texts: Sequence[str]) -> dict[str, str]:
    """Return the variables that were given with `--env`."""
    if malformed := [text for text in texts if "=" not in text]:
        raise InputError(f"--env must look like NCCL_NET=Socket, not {malformed[0]!r}")
    return dict(text.split("=", 1) for text in texts)


def add_ignore(add_argument: Callable[..., object]) -> None:
    add_argument(
        "--ignore",
        action="append",
        default=[],
        choices=sorted(map(str, OPTIONAL)),
        metavar="KIND",
        help="switch off the check for a kind of finding (repeatable)",
    )


def add_strict(add_argument: Callable[..., object]) -> None:
    add_argument(
        "--strict",
        action="store_true",
        help="fail on a suspicion too, which is otherwise a warning",
    )


def add_virtual_gpus(add_argument: Callable[..., object]) -> None:
    add_argument(
        "--virtual-gpus",
        action="store_true",
        help="give each rank a virtual GPU, and use NCCL: no real card is needed",
    )


def add_card_options(add_argument: Callable[..., object]) -> None:
    add_argument(
        "--weightless",
        action="store_true",
        help="use virtual GPUs that skip large kernels, so that a model of any size fits",
    )
    add_argument(
        "--gpu-memory",
        type=float,
        metavar="GIB",
        help=f"the size of a virtual card (default: {DEFAULT_GPU_MEMORY:g})",
    )


def gpu_memory_from(given: float | None, *, is_virtual: bool) -> float:
    """Return the size of a virtual card, from what was given with `--gpu-memory`."""
    if given is None:
        return DEFAULT_GPU_MEMORY
    if not is_virtual:
        raise InputError("--gpu-memory is the size of a virtual card: add --virtual-gpus")
    return checked_gpu_memory(given, "--gpu-memory")


def check_folder(folder: Path) -> None:
    """Refuse a folder that cannot be made, before any work is done whose result is to go there."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not nearest.is_dir():
        raise InputError(f"cannot write into {folder}: {nearest} is a file")
