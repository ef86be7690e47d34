"""Chooses the backend, without importing torch or touching CUDA."""

from __future__ import annotations

import os
import runpy
import shutil
import subprocess
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple


class Choice(NamedTuple):
    backend: str
    why: str


@cache
def torch_build() -> dict[str, str | None]:
    spec = find_spec("torch")
    assert spec is not None
    assert spec.origin is not None
    names = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return {"torch": names["__version__"], "cuda": names["cuda"]}


@cache
def _installed_gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False)
    return done.stdout.split() if done.returncode == 0 else []


def visible_gpus() -> list[str]:
    """As `CUDA_VISIBLE_DEVICES` would name them."""
    installed = _installed_gpus()
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not installed:
        return installed
    return [name for name in chosen.split(",") if name and not name.startswith("-")]


def nccl_obstacle(size: int) -> str | None:
    """Why a world of this size cannot run on NCCL here, if it cannot."""
    if not torch_build()["cuda"]:
        return f"torch {torch_build()['torch']} is built without CUDA"
    if (gpus := len(visible_gpus())) < size:
        return f"{size} ranks need a GPU each, and {gpus or 'none'} can be seen"
    return None


def choose(requested: str, size: int) -> Choice:
    if requested != "auto":
        return Choice(requested, "as asked")
    if obstacle := nccl_obstacle(size):
        return Choice("gloo", obstacle)
    return Choice("nccl", "each rank can have a GPU")
