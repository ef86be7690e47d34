"""Compiles the two libraries on first use, into the user's cache."""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from .._model.errors import InputError
from .installation import Torch

DEVICE_LIBRARY = "libvirtualgpu.so"
KERNELS_LIBRARY = "libvirtualkernels.so"

_SOURCES = Path(__file__).parent
_FLAGS = ("-std=c++20", "-O2", "-fPIC", "-pthread", "-DNDEBUG", "-Wall", "-Wextra", "-Werror")
_DRIVER = "libcuda.so.1"
_ALIASES = (_DRIVER, "libcuda.so", "libnvidia-ml.so.1", "libnvidia-ml.so")


def obstacle(torch: Torch) -> str | None:
    folder = _cache_folder(torch)
    if ":" in str(folder):
        return (
            f"Libraries cannot be loaded from {folder}: set XDG_CACHE_HOME to a path with no colon."
        )
    if not os.access(folder, os.R_OK) and not shutil.which(_compiler()[0]):
        return (
            f"Virtual GPUs are compiled on first use, and there is no `{_compiler()[0]}`: "
            "install g++ 12 or later, or name a compiler in CXX."
        )
    return None


def ensure(torch: Torch, say: Callable[[str], None]) -> Path:
    """The folder with the libraries. It appears whole, or not at all."""
    folder = _cache_folder(torch)
    try:
        if folder.is_dir():
            return folder
        with FileLock(f"{folder}.lock"):
            if not folder.is_dir():
                say(f"Building virtual GPUs for torch {torch.version}, once, in {folder}")
                workshop = Path(f"{folder}.building")
                shutil.rmtree(workshop, ignore_errors=True)
                workshop.mkdir()
                _build(torch, workshop)
                workshop.rename(folder)
    except OSError as error:
        raise InputError(
            f"Virtual GPUs cannot be built in {folder.parent} ({error.strerror}): "
            "set XDG_CACHE_HOME to a folder that you can write to."
        ) from None
    return folder


def _cache_folder(torch: Torch) -> Path:
    # A home folder may be shared by machines of different kinds.
    digest = hashlib.sha256(repr((platform.machine(), platform.libc_ver())).encode())
    for source in [Path(__file__), _SOURCES / "exports.map", *_files("**/*.h", "**/*.cpp")]:
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    return cache / "pytest-distrepro" / f"virtual-{torch.version}-{digest.hexdigest()[:12]}"


def _files(*patterns: str) -> list[Path]:
    return [file for pattern in patterns for file in sorted(_SOURCES.glob(pattern))]


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "")) or ["c++"]


def _build(torch: Torch, folder: Path) -> None:
    device = [f"-Wl,-soname,{_DRIVER}", f"-Wl,--version-script={_SOURCES / 'exports.map'}", "-ldl"]
    kernels = ["-O1", "-fvisibility=hidden", f"-L{torch.folder / 'lib'}"]
    kernels += ["-lc10", "-lc10_cuda", "-ltorch_cpu"]
    device_sources = _files("device/*.cpp", "cuda/*.cpp", "nccl/**/*.cpp", "races/*.cpp")
    with ThreadPoolExecutor() as pool:
        builds = [
            pool.submit(_compile, torch, folder / DEVICE_LIBRARY, device_sources, device),
            pool.submit(
                _compile, torch, folder / KERNELS_LIBRARY, _files("kernels/*.cpp"), kernels
            ),
        ]
    for finished in builds:
        finished.result()
    for alias in _ALIASES:
        (folder / alias).symlink_to(DEVICE_LIBRARY)


def _compile(torch: Torch, library: Path, sources: list[Path], flags: list[str]) -> None:
    """As one unit, because nearly all the time would otherwise go to rereading headers."""
    unit = "".join(f'#include "{source.relative_to(_SOURCES)}"\n' for source in sources)
    command = [*_compiler(), *_FLAGS, f"-I{_SOURCES}"]
    command += [f"-isystem{folder}" for folder in [_SOURCES / "headers", *torch.header_folders()]]
    command += ["-shared", "-o", str(library), "-x", "c++", "-", *flags]
    command += shlex.split(os.environ.get("CXXFLAGS", ""))
    log = library.with_suffix(".log")
    with log.open("w") as output:
        compiled = subprocess.run(command, input=unit.encode(), stdout=output, stderr=output)
    if compiled.returncode:
        raise InputError(
            f"`{_compiler()[0]}` could not build virtual GPUs: see {log}, "
            "and name g++ 12 or later in CXX."
        )
