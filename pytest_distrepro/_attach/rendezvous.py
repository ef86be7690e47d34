"""Reads from the arguments of `init_process_group` which world a process is about to join."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import psutil

from .spool import Rendezvous

_JOB_NAMES = ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID")


def rendezvous_of(given: Mapping[str, Any]) -> Rendezvous:
    """It never asks the store. It looks up the store's host, as torch is about to do too."""
    host, place = _address(given)
    job = " ".join(os.environ.get(name, "") for name in _JOB_NAMES)
    rendezvous = Rendezvous(place, job, prefix=_prefix(given.get("store")))
    addresses = _resolved(host)
    if any(ip_address(each).is_loopback or ip_address(each).is_unspecified for each in addresses):
        return rendezvous._replace(network=_network())
    if addresses and addresses & (own := _own_addresses()):
        # The other nodes may reach this host through another of its interfaces.
        return rendezvous._replace(network=_network(), addresses=own)
    return rendezvous._replace(addresses=addresses)


def _prefix(store: Any) -> str:
    """torch does not show a store's prefix, so `startup/sitecustomize.py` notes it."""
    prefixes: Mapping[Any, str] = getattr(type(store), "_distrepro_prefixes", {})
    return next((prefix for each, prefix in prefixes.items() if each is store), "")


def _address(given: Mapping[str, Any]) -> tuple[str, str]:
    if (store := given.get("store")) is not None:
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        if hasattr(store, "port"):
            return store.host, f"port {store.port}"
        return "", os.path.realpath(store.path) if hasattr(store, "path") else type(store).__name__
    url = urlparse(given.get("init_method") or "env://")
    if url.scheme == "env":
        return os.environ.get("MASTER_ADDR", ""), f"port {os.environ.get('MASTER_PORT')}"
    if url.scheme == "tcp":
        return url.hostname or "", f"port {url.port}"
    return "", os.path.realpath(url.path) if url.scheme == "file" else url.netloc + url.path


def _resolved(host: str) -> frozenset[str]:
    """Return a host's addresses, or none if its name is not known yet."""
    with suppress(OSError, UnicodeError):
        if host:
            found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            return frozenset(str(address[0]) for *_, address in found)
    return frozenset()


def _own_addresses() -> frozenset[str]:
    addresses = set()
    for interface in psutil.net_if_addrs().values():
        for each in interface:
            if each.family in (socket.AF_INET, socket.AF_INET6):
                addresses.add(each.address.partition("%")[0])
    return frozenset(addresses)


def _network() -> str:
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/net').readlink()}"
    return socket.gethostname()
