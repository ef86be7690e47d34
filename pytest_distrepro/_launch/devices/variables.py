"""The variables that put each NCCL rank on its GPU, and NCCL's log where it can be found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from .choice import Gpu

# NCCL refuses two ranks on one GPU of one host. So each poses as a host, reached through sockets.
_SHARING = {
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NET": "Socket",
}


def gpu_variables(local_rank: int, gpus: Sequence[Gpu], given: Mapping[str, str]) -> dict[str, str]:
    """Show a rank only its world's GPUs, with `LOCAL_RANK` as the index of its own."""
    variables = {
        "CUDA_VISIBLE_DEVICES": ",".join(gpu.name for gpu in gpus),
        "LOCAL_RANK": str(local_rank % len(gpus)),
    }
    if "CUDA_VISIBLE_DEVICES" not in given:  # Then the numbers are nvidia-smi's.
        variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    return variables


def sharing_variables(rank: int, asked: Mapping[str, str]) -> dict[str, str]:
    """Let a rank share its GPU with others. What the test has `asked` for is never overridden."""
    settings = {name: asked.get(name, value) for name, value in _SHARING.items()}
    return {**settings, "NCCL_HOSTID": f"distrepro-rank-{rank}"}


def log_variables(file: Path, given: Mapping[str, str], asked: Mapping[str, str]) -> dict[str, str]:
    """Send NCCL's log to `file`, unless the user has said where it goes.

    `given` are all of the rank's variables, and `asked` are those that the test itself has set.
    """
    verbose = given.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE")
    if verbose or "NCCL_DEBUG_FILE" in given or "NCCL_DEBUG" in asked:
        return {}  # The user has said where the log goes, if only to standard output.
    return {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(file)}
