"""The nodes of a torchrun or Slurm job. Node 0 leads: it calls the others' `Machine`s."""

from __future__ import annotations

import logging
import os
import pickle
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..._model.errors import InputError
from ..._model.text import shortened
from ..devices import choice as devices
from ..machine import Machine
from . import checkout
from .link import NodeError, NodeLink, interfaces_for, is_loopback
from .rendezvous import Seat, connect

_log = logging.getLogger(__name__)

# All in seconds.
_LEAST_PATIENCE = 10.0  # A test's short timeout is no reason to give up on a busy node.
_LEAST_JOIN = 30.0  # The nodes import torch first, some from a cold file system.
_HEARTBEAT = 0.5

# Messages between nodes are built-in types until both are known to run the same code.
_BUSY = "busy"


class Refusal(NamedTuple):
    """A node's answer to a call that raised an `InputError`."""

    message: str


class Peer:
    """Another node, as node 0 sees it.

    `ask` sends it a call and does not wait, so that all nodes can work at once. It answers its
    calls in order.
    """

    def __init__(self, link: NodeLink, hello: dict[str, Any], root: Path) -> None:
        self.link = link
        self.host = hello["host"]
        self.root = Path(hello["root"])
        self._our_root = root
        self._owed = 0  # How many calls it has yet to answer.

    def pack(self, value: object) -> bytes:
        """Pickle a value, with the paths in our checkout turned into those of the peer's."""
        return checkout.moved(value, self._our_root, self.root)

    def ask(self, method: str, *arguments: object) -> None:
        """Have the peer call a method of its `Machine`."""
        self.link.send((method, self.pack(arguments)))
        self._owed += 1

    def answer(self) -> Any:
        """Wait for the answer to the latest call. The answers to earlier ones are dropped."""
        while self._owed:
            if (answer := self.link.receive()) != _BUSY:
                self._owed -= 1
        if isinstance(answer, Refusal):
            raise InputError(f"on {self.link.name}: {answer.message}")
        return answer


class Cluster:
    """All the nodes of a job, as node 0 sees them. With no peers it is a single machine."""

    def __init__(self, root: Path, address: str = "127.0.0.1", peers: Sequence[Peer] = ()) -> None:
        self.root, self.address, self.peers = root, address, peers
        hosts = [socket.gethostname(), *(peer.host for peer in peers)]
        if len(set(hosts)) < len(hosts):
            hosts = [f"{host} (node {node})" for node, host in enumerate(hosts)]
        self.hosts = hosts
        self._survey = checkout.ModuleSurvey(root)
        self._disagreement: NodeError | None = None

    @property
    def failure(self) -> NodeError | None:
        """Return why no further world can run, or None if the nodes are sound."""
        if self._disagreement:
            return self._disagreement
        for peer in self.peers:
            if peer.link.lost:
                return peer.link.lost
        return None

    @property
    def own_address(self) -> str:
        """Return the address at which the other nodes reach this one.

        A node on this same machine may have come in over loopback, which is of no use to the rest.
        So any other address is preferred.
        """
        addresses = [peer.link.here for peer in self.peers]
        return min(addresses, key=is_loopback, default=self.address)

    def check_code(self) -> None:
        """Raise `NodeError` if a node is lost, or has another version of a file imported here."""
        if self.peers and (sources := self._survey.new_files()):
            for peer in self.peers:
                peer.ask("differing", sources)
            for peer in self.peers:
                if paths := peer.answer():
                    names = [str(path).removeprefix(f"{peer.root}/") for path in paths]
                    self._disagreement = NodeError(
                        f"the nodes have different code: {peer.link.name} has another version of"
                        f" {shortened(names)}, or none. Give every node the same checkout"
                    )
        if self.failure:
            raise self.failure

    def finish(self, status: int) -> None:
        """Tell the other nodes to exit with this status."""
        devices.other_nodes.clear()
        _dismiss([peer.link for peer in self.peers], status, self.failure)


def _dismiss(links: Sequence[NodeLink], status: int, failure: NodeError | None) -> None:
    for link in links:
        with suppress(NodeError):
            link.send(("finish", (int(status), str(failure or ""))))
    for link in links:
        with suppress(NodeError):
            while True:  # Until it hangs up: the launcher may end every node once this one exits.
                link.receive()
        link.close()


def _links(seat: Seat, timeout: float) -> list[NodeLink]:
    """Meet the other nodes, and return this node's links to them."""
    agent = os.getppid()
    if seat.nodes == 1:
        return []
    links = connect(seat, max(timeout, _LEAST_JOIN), max(timeout, _LEAST_PATIENCE))
    _log.debug("node %d of %d has met the others", seat.node, seat.nodes)

    def watch_agent() -> None:
        """Cut the links if torchrun ends, since its workers outlive an agent that is killed."""
        while os.getppid() == agent:
            time.sleep(_HEARTBEAT)
        for link in links:
            link.cut(f"lost node {seat.node} ({socket.gethostname()}): its torchrun has ended")

    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=watch_agent, name="distrepro agent", daemon=True).start()
    return links


def lead(seat: Seat, root: Path, timeout: float, refusal_status: int) -> Cluster:
    """Wait for the other nodes, on node 0, and check that they run the same Python and package.

    If they cannot be used, they are told to exit with `refusal_status`.
    """
    links = _links(seat, timeout)
    ours = checkout.foundations()
    try:
        hellos = [link.receive() for link in links]
        for link, hello in zip(links, hellos, strict=True):
            link.name += f" ({hello['host']})"
            for name, value in ours.items():
                if hello.get(name) != value:
                    problem = f"{link.name} has another {name}"
                    raise NodeError(f"the nodes have different code: {problem}")
    except NodeError as error:
        _dismiss(links, refusal_status, error)
        raise
    devices.other_nodes[:] = [hello["gpus"] for hello in hellos]
    peers = [Peer(link, hello, root) for link, hello in zip(links, hellos, strict=True)]
    return Cluster(root, seat.address, peers)


def follow(seat: Seat, root: Path, timeout: float, machine: Machine) -> tuple[int, str]:
    """Run this node's share of each world, on any node but the first, until node 0 has finished.

    Return the run's exit status, and a line about it for the user.
    """
    try:
        (link,) = _links(seat, timeout)
        link.name += f" ({seat.address})"
        gpus = [gpu.uuid for gpu in devices.visible_gpus()]
        hello = {"host": socket.gethostname(), "root": str(root), "gpus": gpus}
        link.send(hello | checkout.foundations())
        machine.warm_up()
        status, reason = _serve(link, machine)
    except NodeError as error:
        return 1, str(error)
    finally:
        machine.close()
    link.close()
    return status, reason or f"the run ended with status {status}. Node 0 has the report"


def _serve(link: NodeLink, machine: Machine) -> tuple[int, str]:
    """Answer node 0's calls until it finishes. Return its exit status and its reason."""
    busy = threading.Event()

    def send_heartbeats() -> None:
        """Show that this node is alive during a slow call, such as an import."""
        with suppress(NodeError):
            while True:
                time.sleep(_HEARTBEAT)
                if busy.is_set():
                    link.send(_BUSY)

    def start(body: bytes, port: int) -> None:
        machine.start(body, (link.there, port), interfaces_for(link.here))

    own: dict[str, Any] = {"start": start, "differing": checkout.differing}
    threading.Thread(target=send_heartbeats, name="distrepro heartbeat", daemon=True).start()
    link.limit_waits(0)
    while True:
        method, arguments = link.receive()
        if method == "finish":
            return arguments  # type: ignore[no-any-return]
        busy.set()
        try:
            function = own.get(method) or getattr(machine, method)
            answer = function(*pickle.loads(arguments))
        except (InputError, OSError) as error:
            answer = Refusal(str(error))
        busy.clear()
        link.send(answer)
