"""Virtual GPUs: a CUDA runtime and an NCCL that run on the CPU, under torch's real CUDA build.

`device/`, `cuda/`, `nccl/` and `races/` make a library that is preloaded into a process. `kernels/`
makes a second, which gives torch's operators their values; `startup/` loads that with torch.
"""

from __future__ import annotations

import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from .._model.errors import InputError
from .._model.spec import DEFAULT_GPU_MEMORY
from .._record.gpu.virtual_cards import KERNELS_VARIABLE, WEIGHTLESS_VARIABLE
from . import build
from .installation import REMEDY, Torch, find_torch

CARDS_VARIABLE = "DISTREPRO_VIRTUAL_GPUS"
MEMORY_VARIABLE = "DISTREPRO_VIRTUAL_GPU_BYTES"
MOST_CARDS = 127  # torch keeps a device's index in a signed byte.

_STARTUP = Path(__file__).parent / "startup"
_SELF_TEST_SECONDS = 300  # It takes about ten, most of them to import torch.

_noted_versions: set[str] = set()


def obstacle() -> str | None:
    """Say why virtual GPUs cannot run here, and what to do about it."""
    if sys.platform != "linux":
        return "Virtual GPUs need Linux: run them in a Linux container or virtual machine."
    torch = find_torch()
    return torch.obstacle() or build.obstacle(torch)


def variables(
    cards: int,
    given: Mapping[str, str],
    say: Callable[[str], None],
    *,
    weightless: bool = False,
    gpu_memory: float = DEFAULT_GPU_MEMORY,
) -> dict[str, str]:
    """Return what to add to the environment `given`, so that a process and its children see cards.

    The libraries are built first if need be, and `say` is told of that. `gpu_memory` is in GiB.
    """
    if not 1 <= cards <= MOST_CARDS:
        raise InputError(f"There can be from 1 to {MOST_CARDS} virtual GPUs, not {cards}.")
    if reason := obstacle():
        raise InputError(reason)
    torch = find_torch()

    def check(folder: Path) -> None:
        if not torch.has_been_tried:
            run_self_test(torch, folder)

    folder = build.ensure(torch, say, check)
    if not torch.has_been_tried and torch.version not in _noted_versions:
        _noted_versions.add(torch.version)
        say(
            f"Virtual GPUs have not been tried on torch {torch.version} for CUDA {torch.cuda}, "
            "but they have passed a short self-test on it."
        )
    added = _variables_for(torch, folder, cards, given)
    added[MEMORY_VARIABLE] = str(int(gpu_memory * 2**30))
    added[WEIGHTLESS_VARIABLE] = str(int(weightless))
    return added


def run_self_test(torch: Torch, folder: Path) -> None:
    """Run `self_test.py` on the libraries in `folder`, and raise an InputError if it fails."""
    # The result is kept for later runs, so the settings of this one must play no part in it.
    settings = ("CUDA_", "NCCL_", "TORCH_", "PYTORCH_", "DISTREPRO_")
    given = {name: value for name, value in os.environ.items() if not name.startswith(settings)}
    given["OMP_NUM_THREADS"] = "1"
    environment = given | _variables_for(torch, folder, 2, given)
    command = [sys.executable, "-P", "-m", f"{__name__}.self_test"]

    log = folder / "self_test.log"
    with log.open("w") as output:
        test = subprocess.Popen(
            command, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        if test.wait(_SELF_TEST_SECONDS) == 0:
            return
        lines = log.read_text(errors="replace").splitlines()
        fault = lines[-1] if lines else f"it ended with status {test.returncode}"
    except subprocess.TimeoutExpired:
        fault = f"it had not ended after {_SELF_TEST_SECONDS} s"
    finally:
        if test.returncode is None:
            os.killpg(test.pid, signal.SIGKILL)
            test.wait()
    raise InputError(
        f"Virtual GPUs fail their self-test on torch {torch.version} ({fault}): see {log}. "
        f"For a torch that they have been tried on, run `{REMEDY}`."
    )


def _variables_for(
    torch: Torch, folder: Path, cards: int, given: Mapping[str, str]
) -> dict[str, str]:
    # LD_PRELOAD cannot hold a space. A bare name is looked up in LD_LIBRARY_PATH, which can.
    preloaded = build.DEVICE_LIBRARY if " " in str(folder) else str(folder / build.DEVICE_LIBRARY)
    added = {
        CARDS_VARIABLE: str(cards),
        KERNELS_VARIABLE: str(folder / build.KERNELS_LIBRARY),
        "DISTREPRO_VIRTUAL_TORCH": torch.version,
        # Last, because a sanitizer or an allocator has to be first.
        "LD_PRELOAD": _joined(*re.split("[ :]", given.get("LD_PRELOAD", "")), preloaded),
        "LD_LIBRARY_PATH": _prepended(folder, given.get("LD_LIBRARY_PATH")),
        "PYTHONPATH": _prepended(_STARTUP, given.get("PYTHONPATH")),
        "TORCH_DISABLE_NATIVE_JIT": "1",  # Or torch would hand some operators to Triton.
        "TRITON_INTERPRET": "1",
        "USE_HUB_KERNELS": "NO",  # Or transformers might download device code.
    }
    if "CUDA_VISIBLE_DEVICES" in given:  # It chose among the real cards.
        added["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(cards)))
    return added


def _joined(*libraries: str) -> str:
    return ":".join(dict.fromkeys(filter(None, libraries)))


def _prepended(folder: Path, search_path: str | None) -> str:
    others = search_path.split(os.pathsep) if search_path else []
    return os.pathsep.join(dict.fromkeys([str(folder), *others]))
