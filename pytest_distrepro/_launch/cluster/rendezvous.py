"""Finds this process's place in a torchrun or Slurm job, and connects it to the others.

The nodes meet once, in the launcher's store, where node 0 posts a port and a random key. From then
on each talks to node 0 over a connection of its own, whose loss both ends notice.
"""

from __future__ import annotations

import re
import secrets
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from ..._model.errors import InputError
from ..._model.text import shortened
from .link import NodeError, NodeLink, is_loopback

_GREETING = 5  # Seconds for a caller to show the key.
_SLURM_PORTS = range(20000, 30000)  # Below those that Linux hands out at random.


class Seat(NamedTuple):
    """This process's place in a job of several nodes, and where the job's store is."""

    node: int
    nodes: int
    address: str  # Of node 0.
    port: int  # Of the store.
    store_is_up: bool  # torchrun's agent serves one. Otherwise node 0 does.


def find_seat(variables: Mapping[str, str]) -> Seat:
    """Read this process's place from the variables that torchrun or Slurm has set."""

    def number(name: str, fallback: str | None = None) -> int:
        if name not in variables and fallback and fallback in variables:
            name = fallback
        text = variables.get(name, "")
        if not text.isdecimal():
            raise InputError(f"several nodes need {name} to be a whole number, not {text!r}")
        return int(text)

    address = variables.get("MASTER_ADDR", "")
    if "TORCHELASTIC_RUN_ID" in variables:
        if (each := number("LOCAL_WORLD_SIZE")) > 1:
            raise InputError(
                f"use torchrun --nproc-per-node=1, not {each}: one process starts a node's ranks"
            )
        store_is_up = variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        return Seat(
            number("RANK"), number("WORLD_SIZE"), address, number("MASTER_PORT"), store_is_up
        )
    if "SLURM_PROCID" not in variables:
        raise InputError(
            "several nodes need a launcher, and none started this process."
            " Use torchrun --nnodes=N --nproc-per-node=1, or srun --ntasks-per-node=1"
        )
    hosts = variables.get("SLURM_STEP_NODELIST") or variables.get("SLURM_JOB_NODELIST", "")
    address = address or first_host(hosts)
    if not address:
        raise InputError("Slurm gives no list of nodes: set MASTER_ADDR to the first node")
    if "MASTER_PORT" in variables:
        port = number("MASTER_PORT")
    else:  # Another for each step of each job, since jobs can share a node.
        step = number("SLURM_STEP_ID") if "SLURM_STEP_ID" in variables else 0
        port = _SLURM_PORTS[(number("SLURM_JOB_ID") * 37 + step) % len(_SLURM_PORTS)]
    nodes = number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    return Seat(number("SLURM_PROCID"), nodes, address, port, store_is_up=False)


def first_host(hosts: str) -> str:
    """Return the first name in a Slurm host list such as 'gpu[007-010,012],login1'."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).partition(",")[0]


def listen(address: str) -> socket.socket:
    """Listen on a free port, for callers who know this machine by that address.

    A host's own name may resolve to loopback here, so any name but a loopback address gets a socket
    on every interface.
    """
    families = {family for family, *_ in socket.getaddrinfo(address, None)}
    family = socket.AF_INET if socket.AF_INET in families else socket.AF_INET6
    where = address if is_loopback(address) else ""
    return socket.create_server((where, 0), family=family, backlog=1024)


def connect(seat: Seat, time_to_join: float, patience: float) -> list[NodeLink]:
    """Return this node's links: node 0 has one to each other node, and those have one to it."""
    from torch.distributed import DistError, TCPStore

    try:
        serves = seat.node == 0 and not seat.store_is_up
        limit = timedelta(seconds=time_to_join)
        store = TCPStore(seat.address, seat.port, None, serves, limit, wait_for_workers=False)
        # An agent's store outlives a run, and may hold the invitations to earlier ones.
        run_number = store.add(f"distrepro/runs/{seat.node}", 1)
        name = f"distrepro/invitation/{run_number}"
        if seat.node:
            port, key = store.get(name).split()
            connection = socket.create_connection((seat.address, int(port)), time_to_join)
            link = NodeLink(connection, "node 0", patience)
            link.authenticate(key, time_to_join, is_caller=True)
            link.send(seat.node)
            return [link]
        with listen(seat.address) as listener:
            secret = secrets.token_hex()
            store.set(name, f"{listener.getsockname()[1]} {secret}")
            return _admit(listener, secret.encode(), seat.nodes, time_to_join, patience)
    except (DistError, OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise NodeError(
            f"node {seat.node} could not meet the others at {seat.address}:{seat.port}: {reason}"
        ) from None


def _admit(
    listener: socket.socket, key: bytes, nodes: int, time_to_join: float, patience: float
) -> list[NodeLink]:
    """Accept connections until every node has come. A caller that lacks the key is ignored."""
    joined: dict[int, NodeLink] = {}
    give_up = time.monotonic() + time_to_join
    while absent := [str(node) for node in range(1, nodes) if node not in joined]:
        if (left := give_up - time.monotonic()) <= 0:
            raise NodeError(
                f"node {shortened(absent)} of {nodes} did not join in {time_to_join:g} s."
                " Every node must run the same command"
            )
        listener.settimeout(left)
        with suppress(OSError, NodeError):
            link = NodeLink(listener.accept()[0], "a caller", patience)
            link.authenticate(key, _GREETING, is_caller=False)
            node = link.receive()
            link.name = f"node {node}"
            joined[node] = link
    return [joined[node] for node in range(1, nodes)]
