"""The command-line options, each of which has a twin in the ini file."""

from __future__ import annotations

import random
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pytest

from .._model.errors import InputError
from .._model.spec import (
    AUTO,
    DEFAULT_EXPLORE_RUNS,
    DEFAULT_GPU_MEMORY,
    DEFAULT_TIMEOUT,
    REAL_BACKENDS,
    checked_amount,
    checked_backend,
    checked_env,
    checked_gpu_memory,
    checked_runs,
    checked_size,
)
from .._trials.repeats import BASELINE, MOST_REPEATS
from .compat import raw_ini

T = TypeVar("T")

TEMPLATE_PLUGIN = "distrepro-template"  # Present only in the pytest that ranks are forked from.
DEFAULT_RANKS = 2

_OPTIONS = {
    "ranks": ("N[,N...]", f"world size of the tests that pin none (default: {DEFAULT_RANKS})"),
    "backend": ("auto|gloo|nccl", "auto is NCCL when each rank can have a GPU (default: auto)"),
    "timeout": (
        "SECONDS",
        f"report a stall after this long without progress ({DEFAULT_TIMEOUT:g})",
    ),
    "report": ("FILE", "write a report: a page if FILE ends in .html, else JSON (repeatable)"),
    "artifacts": ("DIR", "keep each failed test's traces, stacks, output and environment"),
    "seed": ("N", "seed of each rank's random generators, and of the jitter (default: random)"),
    "jitter": ("MS", "inject seeded delays of up to this long around each collective"),
    "repeat": ("N", "run each test N times, and report how often it hangs or fails"),
    "arm": ('"NAME:VAR=value ..."', "also run each test under these variables (repeatable)"),
    "gpu-memory": ("GIB", f"the size of a virtual card (default: {DEFAULT_GPU_MEMORY:g})"),
    "explore-runs": ("N", f"the most reruns to explore one test (default: {DEFAULT_EXPLORE_RUNS})"),
    "emit": ("DIR", "write a reproducer test for each failure"),
}
_REPEATABLE = {"report", "arm"}
_FLAGS = {
    "multinode": "spread the ranks over the nodes of the torchrun or Slurm job that runs pytest",
    "share-gpus": "run several NCCL ranks on one GPU",
    "virtual-gpus": "give each rank a virtual GPU, and use NCCL: no real card is needed",
    "weightless": "use virtual GPUs that skip large kernels, so that a model of any size fits",
    "reuse": "let a passing test hand its ranks on to the next: faster, but state can leak",
    "explore": "rerun with one rank's answers changed, to find hangs that have not happened yet",
    "parity": "also run each test that trains on one rank, and compare the training",
    "strict": "fail on a suspicion too, which is otherwise a warning",
}


class Arm(NamedTuple):
    """One `--dist-arm`: a named set of variables under which each test is also run."""

    name: str
    env: dict[str, str]


class Settings(NamedTuple):
    """The checked value of every option, from the command line, the ini file or the default."""

    sizes: tuple[int, ...] | None  # None unless given.
    backend: str
    timeout: float
    reports: tuple[Path, ...]
    artifacts: Path | None
    seed: int
    jitter: float
    repeat: int
    arms: tuple[Arm, ...]
    emit: Path | None
    multinode: bool
    share_gpus: bool
    virtual_gpus: bool
    weightless: bool
    gpu_memory: float
    reuse: bool
    strict: bool
    explore: bool
    explore_runs: int
    parity: bool


SETTINGS = pytest.StashKey[Settings]()


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("distrepro", "tests on many torch ranks")
    for name, (metavar, text) in _OPTIONS.items():
        if name in _REPEATABLE:
            group.addoption(f"--dist-{name}", metavar=metavar, help=text, action="append")
            parser.addini(f"dist_{name}", text, type="linelist", default=None)
        else:
            group.addoption(f"--dist-{name}", metavar=metavar, help=text)
            parser.addini(f"dist_{name.replace('-', '_')}", text, default=None)
    for name, text in _FLAGS.items():
        group.addoption(f"--dist-{name}", help=text, action="store_true")
        parser.addini(f"dist_{name.replace('-', '_')}", text, type="bool")


def read_settings(config: pytest.Config) -> Settings:
    try:
        return _read_settings(config)
    except InputError as error:
        raise pytest.UsageError(str(error)) from None


def _read_settings(config: pytest.Config) -> Settings:
    def read(name: str, parse: Callable[[Any, str], T], default: T) -> T:
        """Parse one option. `parse` is also told where the value came from, to name in an error."""
        if (value := config.getoption(f"dist_{name}")) is not None:
            return parse(value, f"--dist-{name.replace('_', '-')}")
        value = _ini(config, f"dist_{name}")
        if value is None:
            return default
        return parse(value, f"dist_{name}")

    def path(text: str, source: str) -> Path:
        """Resolve a path from the current folder or, if it is in the ini file, from the root."""
        base = config.invocation_params.dir if source.startswith("--") else config.rootpath
        return base / Path(text).expanduser()

    def reports(texts: list[str], source: str) -> tuple[Path, ...]:
        return tuple(_report_file(path(text, source), source) for text in texts)

    def flag(name: str) -> bool:
        try:
            return bool(config.getoption(f"dist_{name}") or config.getini(f"dist_{name}"))
        except (TypeError, ValueError):
            raise InputError(f"dist_{name} must be true or false") from None

    def folder(text: str, source: str) -> Path:
        return _folder(path(text, source), source)

    worker = getattr(config, "workerinput", {})
    return Settings(
        sizes=read("ranks", _sizes, None),
        backend=read("backend", _real_backend, AUTO),
        timeout=read("timeout", _seconds, DEFAULT_TIMEOUT),
        reports=read("report", reports, ()),
        artifacts=read("artifacts", folder, None),
        seed=read("seed", _whole, worker.get("dist_seed", random.SystemRandom().randrange(10**6))),
        jitter=read("jitter", _milliseconds, 0.0),
        repeat=read("repeat", _repeats, 1),
        arms=read("arm", _arms, ()),
        emit=read("emit", folder, None),
        multinode=flag("multinode"),
        share_gpus=flag("share_gpus"),
        virtual_gpus=flag("virtual_gpus") or flag("weightless"),
        weightless=flag("weightless"),
        gpu_memory=read("gpu_memory", _gibibytes, DEFAULT_GPU_MEMORY),
        reuse=flag("reuse"),
        strict=flag("strict"),
        explore=flag("explore"),
        explore_runs=read("explore_runs", _runs, DEFAULT_EXPLORE_RUNS),
        parity=flag("parity"),
    )


def _ini(config: pytest.Config, name: str) -> Any:
    try:
        return config.getini(name)
    except (TypeError, pytest.UsageError):  # A number in native TOML, where text was declared.
        value = raw_ini(config, name)
        if name.removeprefix("dist_") in _REPEATABLE:
            return [str(value)]
        if isinstance(value, list):
            return ",".join(map(str, value))
        return str(value)


def _number(text: str) -> object:
    """Return the number that the text spells, or else the text, for the caller to refuse."""
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            pass
    return text


def _real_backend(text: str, source: str) -> str:
    return checked_backend(text, source, REAL_BACKENDS)


def _seconds(text: str, source: str) -> float:
    return checked_amount(_number(text), source, "seconds")


def _gibibytes(text: str, source: str) -> float:
    return checked_gpu_memory(_number(text), source)


def _milliseconds(text: str, source: str) -> float:
    return checked_amount(_number(text), source, "milliseconds", allow_zero=True)


def _whole(text: str, source: str) -> int:
    number = _number(text)
    if not isinstance(number, int):
        raise InputError(f"{source} must be a whole number, not {text!r}")
    return number


def _repeats(text: str, source: str) -> int:
    count = _whole(text, source)
    if not 1 <= count <= MOST_REPEATS:
        raise InputError(f"{source} must be from 1 to {MOST_REPEATS}, not {count}")
    return count


def _runs(text: str, source: str) -> int:
    return checked_runs(_number(text), source)


def _arms(texts: list[str], source: str) -> tuple[Arm, ...]:
    arms: dict[str, Arm] = {}
    for text in texts:
        name, _, rest = map(str.strip, text.partition(":"))
        try:
            pairs = [word.partition("=") for word in shlex.split(rest)]
        except ValueError as error:
            raise InputError(f"{source}: {error} in {text!r}") from None
        if not name or "=" in name or not pairs or not all(equals for _, equals, _ in pairs):
            raise InputError(f'{source} must look like "socket:NCCL_NET=Socket", not {text!r}')
        if name in (*arms, BASELINE):
            raise InputError(f"{source}: the name {name!r} is taken")
        arms[name] = Arm(name, checked_env({variable: value for variable, _, value in pairs}))
    return tuple(arms.values())


def _sizes(text: str, source: str) -> tuple[int, ...]:
    parts = str(text).replace(",", " ").split() or [""]
    sizes = [checked_size(_number(part), source) for part in parts]
    return tuple(dict.fromkeys(sizes))


def _folder(path: Path, source: str) -> Path:
    """Return the path, after checking that a folder is there or can be made there."""
    nearest = next(each for each in (path, *path.parents) if each.exists())
    if not nearest.is_dir():
        raise InputError(f"{source} needs a folder, and {nearest} is a file")
    return path


def _report_file(path: Path, source: str) -> Path:
    _folder(path.parent, source)
    if path.is_dir():
        raise InputError(f"{source} needs a file name, and {path} is a folder")
    if path.suffix == ".py":  # As after `--dist-report test_a.py`, with the name forgotten.
        raise InputError(f"{source} would overwrite Python source: {path}")
    return path
