"""Compiles the two libraries on first use, into the user's cache.

The cache has a folder of libraries for each combination of torch, sources, compiler and flags. They
are linked from objects, which all folders share. An object is named by its preprocessed source, so
a new torch or an edit recompiles only the units that it changes.
"""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from .._model.errors import InputError
from . import linked_calls
from .installation import REMEDY, Torch

DEVICE_LIBRARY = "libvirtualgpu.so"
KERNELS_LIBRARY = "libvirtualkernels.so"
LOG = "build.log"

_SOURCES = Path(__file__).parent
_FLAGS = ("-std=c++20", "-O2", "-fPIC", "-pthread", "-DNDEBUG", "-Wall", "-Wextra")
_KERNEL_FLAGS = ("-O1", "-fvisibility=hidden")
_DRIVER = "libcuda.so.1"
_ALIASES = (_DRIVER, "libcuda.so", "libnvidia-ml.so.1", "libnvidia-ml.so")


def obstacle(torch: Torch) -> str | None:
    """Say why nothing can be built on this machine, and what to do about it."""
    folder = _cache_folder(torch)
    if ":" in str(folder):
        return (
            f"Libraries cannot be loaded from {folder}: set XDG_CACHE_HOME to a path with no colon."
        )
    if not shutil.which(_compiler()[0]):
        return (
            f"Virtual GPUs are compiled on first use, and there is no `{_compiler()[0]}`: "
            "install g++ 12 or later, or name a compiler in CXX."
        )
    if not shutil.which("nm"):
        return "Virtual GPUs are built with `nm`, and there is none: install binutils."
    return None


def ensure(torch: Torch, say: Callable[[str], None], check: Callable[[Path], None]) -> Path:
    """Return the folder with the libraries, building them if need be.

    A new build is handed to `check`, which may raise. The folder appears whole and checked, or not
    at all.
    """
    folder = _cache_folder(torch)
    try:
        if folder.is_dir():
            return folder
        with FileLock(f"{folder}.lock"):
            if not folder.is_dir():
                say(f"Building virtual GPUs for torch {torch.version}, once, in {folder}")
                unfinished = Path(f"{folder}.building")
                shutil.rmtree(unfinished, ignore_errors=True)
                unfinished.mkdir()
                Build(torch, unfinished).run()
                check(unfinished)
                unfinished.rename(folder)
    except OSError as error:
        raise InputError(
            f"Virtual GPUs cannot be built in {folder.parent} ({error.strerror}): "
            "set XDG_CACHE_HOME to a folder that you can write to."
        ) from None
    return folder


def cache_root() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache.absolute() / "pytest-distrepro"


def _cache_folder(torch: Torch) -> Path:
    digest = hashlib.sha256(f"{_toolchain()} {torch.cuda}".encode())
    for source in _files("build.py", "linked_calls.py", "exports.map", "**/*.h", "**/*.cpp"):
        digest.update(source.read_bytes())
    return cache_root() / f"virtual-{torch.version}-{digest.hexdigest()[:12]}"


def _toolchain() -> str:
    """Describe all that decides what a given source compiles to."""
    program = Path(shutil.which(_compiler()[0]) or os.devnull).resolve()
    # Machines of several kinds may share one home folder.
    machine = platform.machine(), platform.libc_ver()
    return repr((machine, _compiler(), str(program), program.stat().st_size, _users_flags()))


def _compiler() -> list[str]:
    return _words_of("CXX") or ["c++"]


def _users_flags() -> list[str]:
    return _words_of("CXXFLAGS")


def _words_of(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise InputError(f"{variable} cannot be split into words: {error}.") from None


def _files(*patterns: str) -> list[Path]:
    return [file for pattern in patterns for file in sorted(_SOURCES.glob(pattern))]


def _unit_of(*patterns: str) -> str:
    """Join files into one unit, because most of the time would otherwise go to their headers."""
    return "".join(f'#include "{file.relative_to(_SOURCES)}"\n' for file in _files(*patterns))


def device_units() -> list[str]:
    """Return the sources of the device's library, which needs none of torch's."""
    return [
        _unit_of("device/*.cpp", "races/*.cpp"),
        _unit_of("cuda/*.cpp"),
        _unit_of("nccl/**/*.cpp"),
    ]


@dataclass(frozen=True)
class Build:
    """Compiles for one torch. The libraries and the compiler's log go into `folder`."""

    torch: Torch
    folder: Path

    def run(self) -> None:
        units = [*device_units(), linked_calls.stand_ins(self.torch)]
        with ThreadPoolExecutor() as pool:
            kernels = pool.submit(self.compile, _unit_of("kernels/*.cpp"), *_KERNEL_FLAGS)
            device_objects = list(pool.map(self.compile, units))

        exports = f"-Wl,--version-script={_SOURCES / 'exports.map'}"
        self._link(DEVICE_LIBRARY, *device_objects, f"-Wl,-soname,{_DRIVER}", exports, "-ldl")
        torch_libraries = f"-L{self.torch.folder / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu"
        self._link(KERNELS_LIBRARY, kernels.result(), *torch_libraries)
        for alias in _ALIASES:
            (self.folder / alias).symlink_to(DEVICE_LIBRARY)

    def compile(self, unit: str, *flags: str) -> str:
        """Return the path of the unit's object, which is compiled unless the cache has it."""
        system_headers = [_SOURCES / "headers", *self.torch.header_folders()]
        arguments = [*flags, f"-I{_SOURCES}", *(f"-isystem{each}" for each in system_headers)]
        arguments += ["-x", "c++", "-"]

        # Where the packages are installed makes no difference to the code.
        preprocessed = self.run_compiler([*arguments, "-E"], unit)
        for place in (_SOURCES, self.torch.folder.parent):
            preprocessed = preprocessed.replace(os.fsencode(place), b"")
        settings = f"{_toolchain()} {_FLAGS} {flags}".encode()
        name = hashlib.sha256(settings + preprocessed).hexdigest()[:24]

        compiled = self.folder.parent / "objects" / f"{name}.o"
        with FileLock(compiled.with_suffix(".lock")):
            if not compiled.exists():
                unfinished = compiled.with_suffix(".building")
                self.run_compiler([*arguments, "-c", "-o", str(unfinished)], unit)
                unfinished.rename(compiled)
        return str(compiled)

    def _link(self, library: str, *inputs: str) -> None:
        self.run_compiler(["-shared", "-o", str(self.folder / library), *inputs])

    def run_compiler(self, arguments: list[str], source: str = "") -> bytes:
        """Return what the compiler prints. Its warnings and errors go to the log."""
        command = [*_compiler(), *_FLAGS, *arguments, *_users_flags()]
        with (self.folder / LOG).open("ab") as log:
            ran = subprocess.run(command, input=source.encode(), stdout=subprocess.PIPE, stderr=log)
        if ran.returncode == 0:
            return ran.stdout
        advice = "Name g++ 12 or later in CXX"
        if not self.torch.has_been_tried:
            advice = f"They have not been tried on this torch. Run `{REMEDY}`"
        raise InputError(
            f"`{_compiler()[0]}` could not build virtual GPUs for torch {self.torch.version}: "
            f"see {self.folder / LOG}. {advice}."
        )
