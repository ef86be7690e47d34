"""Sorts the variables of the author's shell by what a reproducer does with them.

A colleague's shell has none of them. So a reproducer carries those that steer the program, and is
confirmed with only those that describe the machine.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from .._model.frames import is_library
from .._model.spec import RANK_VARIABLES, WorldSpec
from .._model.text import shown_value

# These say where things are on this machine, and a colleague's machine has its own.
_MACHINE_NAMES = frozenset(
    {"PATH", "HOME", "USER", "LOGNAME", "LANG", "TMPDIR", "VIRTUAL_ENV", "CC", "CXX", "CXXFLAGS"}
    | {"CUDA_HOME", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HF_HOME", "HF_HUB_CACHE"}
    | {"HF_HUB_OFFLINE", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONHASHSEED"}
)
_MACHINE_PREFIXES = (
    *("LC_", "LD_", "DYLD_", "XDG_", "CONDA_", "NVIDIA_"),
    *("NCCL_", "GLOO_", "FI_", "OFI_NCCL_", "UCX_"),
)
# Libraries read these to choose what code they run.
_STEERING_PREFIXES = (
    *("TRITON_", "TORCH_COMPILE_", "TORCHDYNAMO_", "TORCH_DISTRIBUTED_", "CUDA_LAUNCH_BLOCKING"),
    *("TORCH_NCCL_BLOCKING_WAIT", "CUBLAS_", "PYTORCH_ALLOC_", "PYTORCH_CUDA_ALLOC_"),
    *("ACCELERATE_", "FSDP_"),
)
_SETTING = re.compile(r"[\w.,:+-]{1,64}")  # This leaves out paths and addresses.
_SWITCH = re.compile(r"\d{1,3}|true|false|yes|no|on|off", re.IGNORECASE)  # Too short for a secret.


def with_inherited(spec: WorldSpec, sources: Iterable[Path]) -> WorldSpec:
    """Return the world with the shell's variables that steer the program added to its `env`.

    Those are the libraries' known settings, and switches whose names the source files quote.
    """
    text = "".join(path.read_text("utf-8", "replace") for path in sources if path.is_file())
    quoted = set(re.findall(r"""(?<=["'])\w+(?=["'])""", text)) - RANK_VARIABLES
    inherited = {}
    for name, value in sorted(os.environ.items()):
        is_setting = name.startswith(_STEERING_PREFIXES) and _SETTING.fullmatch(value)
        is_switch = name in quoted and _SWITCH.fullmatch(value) and not _describes_machine(name)
        if (is_setting or is_switch) and not is_secret(name, value):
            inherited[name] = value
    return replace(spec, env={**inherited, **spec.env})


def is_secret(name: str, value: str) -> bool:
    return shown_value(name, value) != value


def python_path_within(project: Path) -> list[Path]:
    """Return the project's own folders in `PYTHONPATH`, which a reproducer has to carry."""
    entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    own = []
    for entry in entries:
        folder = Path(entry).resolve()
        if folder.is_relative_to(project.resolve()) and not is_library(f"{folder}/"):
            own.append(folder)
    return own


def clean_environment(project: Path, secrets: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of a colleague who has set only the secrets that the file asks for."""
    variables = {name: value for name, value in os.environ.items() if _describes_machine(name)}
    own = python_path_within(project)
    entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    if installed := [entry for entry in entries if Path(entry).resolve() not in own]:
        variables["PYTHONPATH"] = os.pathsep.join(installed)
    return {**variables, **secrets}


def _describes_machine(name: str) -> bool:
    return name in _MACHINE_NAMES or name.startswith(_MACHINE_PREFIXES)
