"""Finds the calls of NVIDIA's libraries that the installed torch links to.

Each gets a stand-in, which takes effect unless the device's library implements the call. So a call
that a new torch adds is refused by name, and never reaches the real library. `cuda/stand_ins.h`
describes the behaviours.
"""

from __future__ import annotations

import re
import subprocess

from .installation import Torch

# The first pattern that matches a whole name chooses its behaviour. None leaves the call to the
# real library, as does a name that no pattern matches.
_BEHAVIOURS: tuple[tuple[str, str | None], ...] = (
    # These are given no handle of ours, and need no driver.
    (r"ncclGetVersion|ncclGetErrorString|cudaGetErrorName|cublasGetStatus\w+", None),
    (r"nccl[A-Z]\w*", "refuseNcclCall"),
    (r"cuda\w*(Graph|Capture|UserObject)\w*", "refuseGraphCall"),
    (r"cudaIpc\w+", "refuseSharingCall"),
    (r"cuda\w*MemPool\w*|cuda(Malloc|Free)Async", "refusePoolCall"),
    (r"cuda[A-Z]\w*", "refuseRuntimeCall"),
    (r"cublas(Set|Destroy)\w+", "ignoreSetting"),
    (r"cublasLtMatmul|cublas(Gemm|Dot|[SDCZ](gemm|gemv|dot|trsm|getrf))\w*", "dropWork"),
    (r"cublas[SDCZ][a-z]\w*", "endDryRun"),
    (r"(cudnn|cufft|cusolverDn|cusparse)Create", "endDryRun"),
)


def stand_ins(torch: Torch) -> str:
    """Return the C++ source of the stand-ins for this torch."""
    lines = ['#include "cuda/stand_ins.h"']
    for name in sorted(_imported_symbols(torch)):
        if behaviour := _behaviour_of(name):
            lines.append(f"STAND_IN({name}, {behaviour})")
    return "\n".join(lines) + "\n"


def _behaviour_of(name: str) -> str | None:
    for pattern, behaviour in _BEHAVIOURS:
        if re.fullmatch(pattern, name):
            return behaviour
    return None


def _imported_symbols(torch: Torch) -> set[str]:
    libraries = sorted((torch.folder / "lib").glob("*.so"))
    command = ["nm", "--dynamic", "--undefined-only", "--portability", *map(str, libraries)]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    # A line reads "cudaMalloc@libcudart.so.13 U".
    return set(re.findall(r"^(\w+)\S* U\b", listing, re.MULTILINE))
