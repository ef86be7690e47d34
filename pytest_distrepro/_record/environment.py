"""Describes the libraries, devices and variables that this process really uses.

The description is a table of facts, such as "nccl": "2.30.7". Reports show it, and show where ranks
differ. It is read from the process itself, since a job often loads another NCCL than was meant.
"""

from __future__ import annotations

import ctypes
import os
import platform
import re
import socket
import sys
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import torch

from .._model.backends import Backend
from .._model.text import shown_value

_RELEVANT = (
    *("NCCL_", "TORCH_NCCL_", "TORCH_FR_", "TORCH_DISTRIBUTED_", "GLOO_", "TORCH_GLOO_"),
    *("FI_", "OFI_NCCL_", "UCX_", "CUDA_", "CUBLAS_", "PYTORCH_ALLOC_", "PYTORCH_CUDA_"),
    *("LD_LIBRARY_PATH", "LD_PRELOAD", "LOADEDMODULES", "OMP_NUM_THREADS", "TORCH_DIST_"),
)
_LIBRARY = re.compile(r"/libnccl(-[0-9a-f]{8})?\.so")  # A wheel may add a hash to the name.
_PLUGIN = re.compile(r"/libnccl[-_](net|ofi(?!.*tuner))")
_LOG_END = 500_000  # Bytes kept from each end of NCCL's log: set-up is first, trouble last.
_NETWORK = re.compile(r"NCCL INFO Using network (.+)")
_TRANSPORT = re.compile(r"NCCL INFO .*\] via ((?:P2P|SHM|NET|COLLNET)/[^/\n]+)(?:.*(/GDRDMA))?")
_PLUGIN_RELEASE = re.compile(r"NCCL INFO NET/\w+ (?:Initializing|Using) (\S*nccl\S* \S+)")
_PLUGIN_INTERFACE = re.compile(r"NCCL INFO NET/Plugin:? Loaded net plugin (.+)")

_plugins: set[str] = set()  # All that this process has ever been seen to have loaded.


@dataclass(frozen=True)
class Hints:
    """What a launcher knows of a process that it started. Others are described without them."""

    backend: Backend | None = None
    gpu: int = 0
    variables: Collection[str] = ()  # These are reported besides those that always matter.
    own_folder: Path | None = None  # Variables that point into it differ each time.
    stdout: Path | None = None

    @property
    def on_gpu(self) -> bool:
        return self.backend.on_gpu if self.backend else torch.cuda.is_initialized()


def describe(hints: Hints) -> dict[str, str]:
    """Return the facts as they are now.

    This neither starts CUDA nor waits for the GPU, so a hung rank can be asked.
    """
    facts = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if torch.version.cuda:
        facts["cuda"] = torch.version.cuda
    if hints.on_gpu:
        facts |= _gpu(hints.gpu) | log_facts(_text(_log_file() or hints.stdout))
    facts |= _libraries(on_nccl=hints.on_gpu)
    if "network" in facts:  # NCCL has looked for a plugin by now.
        facts.setdefault("plugin", "none")
    return facts | _variables(hints)


def nccl_log() -> str:
    """Return NCCL's log, which is empty unless NCCL logs to a file."""
    return _text(_log_file())


def _variables(hints: Hints) -> dict[str, str]:
    facts = {}
    for name in sorted(os.environ):
        if name.startswith(_RELEVANT) or name in hints.variables:
            value = os.environ.get(name, "")  # Another thread may have just removed it.
            if not (hints.own_folder and value.startswith(str(hints.own_folder))):
                facts[f"env {name}"] = shown_value(name, value)
    return facts


def _gpu(index: int) -> dict[str, str]:
    facts = {}
    if torch.cuda.is_initialized():
        # The program may have hidden all cards but its own, which is then the first.
        facts["gpu"] = _gpu_name(index if index < torch.cuda.device_count() else 0)
    if driver := re.search(r"\s(\d+\.\d+[.\d]*)\s", _text(Path("/proc/driver/nvidia/version"))):
        facts["driver"] = driver[1]
    return facts


@cache
def _gpu_name(index: int) -> str:
    return torch.cuda.get_device_name(index)


def note_plugins() -> None:
    """Remember which network plugins NCCL has loaded.

    NCCL unloads them with its last communicator, so this is also called before a group ends.
    """
    chosen = os.environ.get("NCCL_NET_PLUGIN", "")  # A suffix for "libnccl-net-", or any file.
    _plugins.update(filter(_PLUGIN.search, _mapped_files("libnccl")))
    if ".so" in chosen:
        _plugins.update(_mapped_files(Path(chosen).resolve().name))


def _libraries(*, on_nccl: bool) -> dict[str, str]:
    note_plugins()
    libraries = [path for path in _mapped_files("libnccl") if _LIBRARY.search(path)]
    facts = {
        "nccl": ", ".join(filter(None, map(_nccl_version, libraries))),
        "nccl library": ", ".join(libraries),
        "plugin": ", ".join(sorted(_plugins)),
    }
    if on_nccl and not libraries and torch.distributed.is_nccl_available():
        version = ".".join(map(str, torch.cuda.nccl.version()[:3]))
        facts |= {"nccl": version, "nccl library": "linked into torch"}
    if facts["nccl library"]:
        facts["nccl in LD_LIBRARY_PATH"] = _nccl_in_library_path()
    return {key: value for key, value in facts.items() if value}


def _nccl_in_library_path() -> str:
    """Return the NCCL that the user probably meant to load, or "" if the path has none."""
    for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":"):
        library = Path(folder, "libnccl.so.2")
        if folder and os.path.exists(library):  # noqa: PTH110  A folder may be unreadable.
            return os.path.realpath(library)
    return ""


def _mapped_files(word: str) -> list[str]:
    """Return the loaded files whose paths hold this word."""
    if sys.platform != "linux":
        return []
    status = Path("/proc/self/status").read_bytes()
    code_size = status.partition(b"VmLib:")[2].partition(b"\n")[0]
    return _files_mapped_at(code_size, word)


@lru_cache(maxsize=2)
def _files_mapped_at(code_size: bytes, word: str) -> list[str]:
    """List the maps, which is slow. `code_size` only keys the cache: a new library changes it."""
    maps = Path("/proc/self/maps").read_text(errors="replace")
    if word not in maps:
        return []
    return sorted({line.split(maxsplit=5)[-1] for line in maps.splitlines() if word in line})


@cache
def _nccl_version(path: str) -> str:
    """Ask the library for its version. torch reports the one that it was compiled against."""
    code = ctypes.c_int()
    try:
        ctypes.CDLL(path, os.RTLD_NOLOAD).ncclGetVersion(ctypes.byref(code))
    except (OSError, AttributeError):
        return ""
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def _log_file() -> Path | None:
    if not (name := os.environ.get("NCCL_DEBUG_FILE")):
        return None
    host = socket.gethostname().partition(".")[0]
    return Path(name.replace("%h", host).replace("%p", str(os.getpid())))


def _text(path: Path | None) -> str:
    """Return both ends of a regular file. Anything else gives "", since a pipe would block."""
    if path is None or not os.access(path, os.R_OK) or not path.is_file():
        return ""
    with path.open("rb") as file:
        data = file.read(_LOG_END)
        if (skipped := path.stat().st_size - 2 * _LOG_END) > 0:
            file.seek(skipped, os.SEEK_CUR)
            data += b"\n[%d bytes left out]\n" % skipped
        return (data + file.read(_LOG_END)).decode(errors="replace")


def log_facts(log: str) -> dict[str, str]:
    """Return the network, transports and plugin that NCCL's log says that it chose."""
    found = {
        "network": _NETWORK.findall(log),
        "transport": [kind.strip() + rdma for kind, rdma in _TRANSPORT.findall(log)],
        "plugin version": _PLUGIN_RELEASE.findall(log) or _PLUGIN_INTERFACE.findall(log),
    }
    return {key: ", ".join(sorted(set(values))) for key, values in found.items() if values}
