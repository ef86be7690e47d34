"""Reads from the arguments of `init_process_group` which world a process is about to join."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from .spool import Rendezvous

_JOB_NAMES = ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID")


def rendezvous_of(given: Mapping[str, Any]) -> Rendezvous:
    """It asks neither the store nor a name server, so it cannot block."""
    host, place = _address(given)
    job = " ".join(os.environ.get(name, "") for name in _JOB_NAMES)
    is_loopback = host in ("localhost", "::1") or host.startswith("127.")
    return Rendezvous(place, job, _network() if is_loopback else "")


def _address(given: Mapping[str, Any]) -> tuple[str, str]:
    if (store := given.get("store")) is not None:
        store = getattr(store, "underlying_store", store)
        if hasattr(store, "port"):
            return store.host, f"port {store.port}"
        return "", getattr(store, "path", type(store).__name__)
    url = urlparse(given.get("init_method") or "env://")
    if url.scheme == "env":
        return os.environ.get("MASTER_ADDR", ""), f"port {os.environ.get('MASTER_PORT')}"
    if url.scheme == "tcp":
        return url.hostname or "", f"port {url.port}"
    return "", url.netloc + url.path


def _network() -> str:
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/net').readlink()}"
    return socket.gethostname()
