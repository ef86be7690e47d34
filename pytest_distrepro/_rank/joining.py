"""Brings a rank into its world, as torchrun and the first lines of a script would."""

from __future__ import annotations

import os
import warnings

import torch
import torch.distributed as dist

from .._model.spec import WorldSpec

# At a barrier torch gives this advice about a call of `init_process_group` that is not the user's.
ASKS_FOR_DEVICE_ID = r"barrier\(\). using the device under current context"
_NCCL_VARIABLES = {
    # The supervisor ends a hung world, once it has the evidence. torch would abort the ranks first.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_FR_BUFFER_SIZE": "2000",
    "TORCH_NCCL_ENABLE_TIMING": "1",  # So the flight recorder knows which calls have started.
}


def _address() -> tuple[str, int]:
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def serve_store(listener: int) -> dist.TCPStore:
    """Start the store on a socket that the launcher has bound, so that no port is raced for.

    As under torchrun, the store is up before any rank calls `init_process_group`.
    """
    return dist.TCPStore(*_address(), None, True, wait_for_workers=False, master_listen_fd=listener)


def join(spec: WorldSpec, device: torch.device) -> None:
    """Make the default group or, if the body is to make it, wait for the other ranks to start."""
    if spec.semantics.on_gpu:  # Only the test's own `env` overrides these.
        for name, value in _NCCL_VARIABLES.items():
            os.environ[name] = spec.env.get(name, value)
    if not spec.init:
        _wait_for_peers(spec.size)
    elif spec.semantics.on_gpu:
        torch.cuda.set_device(device)
        warnings.filterwarnings("ignore", ASKS_FOR_DEVICE_ID)
        dist.init_process_group(spec.backend)
    else:
        dist.init_process_group(spec.backend)


def _wait_for_peers(size: int) -> None:
    """Wait until every rank has started, so that start-up does not use up the body's timeout."""
    store = dist.TCPStore(*_address())
    if store.add("distrepro/started", 1) == size:
        store.set("distrepro/go", "")
    store.wait(["distrepro/go"])


def leave(served: dist.TCPStore | None, number: int) -> None:
    """Destroy every group and empty the store, since torch would use the same keys again.

    `served` is the store, on the rank that serves it. `number` must differ on each call.
    """
    if dist.is_initialized():
        dist.destroy_process_group()
    emptied = f"distrepro/emptied {number}"
    if served is None:
        dist.TCPStore(*_address()).wait([emptied])
        return
    for key in served.list_keys():
        served.delete_key(key)
    served.set(emptied, "")
