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
    """Return where a process will meet its world, from the arguments by their names.

    The store itself is never asked. Its host is looked up, as torch is about to do too.
    """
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
    """Return a store's prefix. torch does not show it, so `startup/sitecustomize.py` notes it."""
    prefixes: Mapping[Any, str] = getattr(type(store), "_distrepro_prefixes", {})
    for each, prefix in prefixes.items():
        if each is store:
            return prefix
    return ""


def _address(given: Mapping[str, Any]) -> tuple[str, str]:
    """Return the store's host, if it has one, and its port or its file."""
    if (store := given.get("store")) is not None:
        return _address_of_store(store)
    url = urlparse(given.get("init_method") or "env://")
    if url.scheme == "env":
        return os.environ.get("MASTER_ADDR", ""), f"port {os.environ.get('MASTER_PORT')}"
    if url.scheme == "tcp":
        return url.hostname or "", f"port {url.port}"
    if url.scheme == "file":
        return "", os.path.realpath(url.path)
    return "", url.netloc + url.path


def _address_of_store(store: Any) -> tuple[str, str]:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if hasattr(store, "port"):
        return store.host, f"port {store.port}"
    if hasattr(store, "path"):
        return "", os.path.realpath(store.path)
    return "", type(store).__name__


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
    """Return a name for this network namespace on this host, which no other has."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/net').readlink()}"
    return socket.gethostname()
