"""Finds the GPUs and chooses the backend, without importing torch or touching CUDA."""

from __future__ import annotations

import os
import runpy
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ..._model.backends import GLOO, NCCL
from ..._model.errors import InputError
from ..._model.spec import AUTO, WorldSpec

# The UUIDs that each other node can see, while this process leads a job of several nodes.
other_nodes: list[list[str]] = []
# Whether this process's pytest gives worlds virtual GPUs, of which there are as many as needed.
session_is_virtual = False


class Choice(NamedTuple):
    """A spec whose backend is decided, and the reason, for pytest's header."""

    spec: WorldSpec
    why: str


class Gpu(NamedTuple):
    name: str  # As `CUDA_VISIBLE_DEVICES` has it.
    uuid: str  # The same for every process, whatever its container or job shows it.


@cache
def _torch_version() -> dict[str, str | None]:
    """Return the names in torch's `version.py`, which is run alone to spare the import of torch."""
    spec = find_spec("torch")
    assert spec is not None
    assert spec.origin is not None
    return runpy.run_path(str(Path(spec.origin).with_name("version.py")))


def torch_build() -> dict[str, str | None]:
    return {"torch": _torch_version()["__version__"], "cuda": _torch_version()["cuda"]}


def may_have_cards(env: Mapping[str, str]) -> bool:
    """Return whether ranks may see a GPU of any maker. Only NVIDIA's can be looked for."""
    return bool(visible_gpus(env) or _torch_version().get("hip") or _torch_version().get("xpu"))


@cache
def _installed_gpus() -> list[str]:
    """Return the UUIDs of this machine's NVIDIA cards, in the order of the PCI bus."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        done = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True)
    except subprocess.SubprocessError:
        return []
    return done.stdout.split()


def visible_gpus(env: Mapping[str, str] | None = None) -> list[Gpu]:
    """Return the cards that CUDA would show to a process with these variables added to ours."""
    if not torch_build()["cuda"]:
        return []
    installed = [Gpu(str(index), uuid) for index, uuid in enumerate(_installed_gpus())]
    chosen = {**os.environ, **(env or {})}.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not installed:
        return installed
    visible: dict[str, Gpu] = {}
    for name in map(str.strip, chosen.split(",")):
        uuids = [gpu.uuid for gpu in installed if _is_called(gpu, name)]
        if len(uuids) != 1:
            break  # CUDA stops at a name that it does not know, and NCCL cannot use a MIG slice.
        visible.setdefault(uuids[0], Gpu(name, uuids[0]))
    return list(visible.values())


def _is_called(gpu: Gpu, name: str) -> bool:
    """Return whether a name in `CUDA_VISIBLE_DEVICES` is the card's index, or starts its UUID."""
    return name == gpu.name or (name.startswith("GPU-") and gpu.uuid.startswith(name))


def shares(size: int, nodes: int) -> list[range]:
    """Divide a world's ranks among the nodes, in runs that are as even in length as can be.

    Five ranks on two nodes give `[range(0, 3), range(3, 5)]`. A node that would get no rank is left
    out.
    """
    each, extra = divmod(size, nodes)
    starts = [node * each + min(node, extra) for node in range(min(size, nodes) + 1)]
    return list(map(range, starts, starts[1:]))


def nccl_obstacle(
    size: int, share_gpus: bool = False, env: Mapping[str, str] | None = None
) -> str | None:
    """Return why a world of this size cannot run on NCCL here, or None if it can."""
    if not torch_build()["cuda"]:
        return f"torch {torch_build()['torch']} is built without CUDA"
    seen = [[gpu.uuid for gpu in visible_gpus(env)], *other_nodes]
    taken: set[str] = set()  # Two nodes of a job may be one machine.
    for node, ranks in enumerate(shares(size, len(seen))):
        where = f" on node {node}" if other_nodes else ""
        free = [uuid for uuid in seen[node] if uuid not in taken]
        if not seen[node]:
            return f"no GPU can be seen{where}"
        if len(free) < len(ranks) and not share_gpus:
            return f"{len(ranks)} ranks{where} need a GPU each, and have {len(free)}"
        taken.update(free[: len(ranks)])
    return None


def choose(spec: WorldSpec, *, share_gpus: bool = False, virtual: bool = False) -> Choice:
    """Decide a world's backend, and whether its GPUs are its own, shared or virtual.

    "auto" becomes NCCL if each rank can have a GPU, and otherwise gloo. `share_gpus` applies only
    if there are too few, because sharing changes NCCL's transport.
    """
    spec = replace(spec, share_gpus=False, virtual=False)
    if spec.backend != AUTO and not spec.semantics.on_gpu:
        return Choice(replace(spec, weightless=False), "as asked")
    on_nccl = replace(spec, backend=NCCL.name)
    if virtual or spec.weightless:
        _check_virtual()
        why = "on weightless virtual GPUs" if spec.weightless else "on virtual GPUs"
        return Choice(replace(on_nccl, virtual=True), why)
    if spec.backend == AUTO and (obstacle := nccl_obstacle(spec.size, share_gpus, spec.env)):
        return Choice(replace(spec, backend=GLOO.name, gloo_by_default=True), obstacle)
    if share_gpus and nccl_obstacle(spec.size, env=spec.env):
        return Choice(
            replace(on_nccl, share_gpus=True), "ranks share GPUs, and talk through sockets"
        )
    if spec.backend == AUTO:
        return Choice(on_nccl, "each rank can have a GPU")
    return Choice(on_nccl, "as asked")


def _check_virtual() -> None:
    from ... import _virtual  # Not on every pytest run.

    if other_nodes:
        raise InputError("virtual GPUs are all on one machine, so they cannot span several nodes")
    if obstacle := _virtual.obstacle():
        raise InputError(obstacle)


def placed(spec: WorldSpec, *, share_gpus: bool = False, virtual: bool = False) -> WorldSpec:
    """Return the spec that `choose` decides on."""
    return choose(spec, share_gpus=share_gpus, virtual=virtual).spec


def unmet_need(spec: WorldSpec) -> str | None:
    """Return why a world cannot run here on the backend that was chosen for it, or None."""
    if spec.semantics.on_gpu and not spec.virtual:
        return nccl_obstacle(spec.size, spec.share_gpus, spec.env)
    return None
