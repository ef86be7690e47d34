"""The connection between node 0 and another node. The nodes' clocks need not agree."""

from __future__ import annotations

import ipaddress
import math
import os
import socket
import struct
import sys
import threading
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

import psutil

from ..._model.errors import InputError

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
_LONGEST_SILENCE = 86_400  # Seconds. The kernel's timer takes 31 bits of milliseconds.


class NodeError(InputError):
    """The job's nodes cannot go on together, so the run must end."""


class NodeLink:
    """A `multiprocessing` connection that gives up on a silent peer, and says which node it lost.

    `patience` is how many seconds of silence it allows. Once it is lost, every use raises
    `NodeError`.
    """

    def __init__(self, connection: socket.socket, name: str, patience: float) -> None:
        self.name = name  # Of the other end.
        self.patience = patience
        self.here: str = connection.getsockname()[0]
        self.there: str = connection.getpeername()[0]
        self.lost: NodeError | None = None
        self._socket = connection
        self._messages = Connection(os.dup(connection.fileno()))
        self._sending = threading.Lock()
        connection.setblocking(True)
        self.limit_waits(patience)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The kernel notices a dead machine, and still waits for one that sits in a debugger.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if sys.platform == "linux":
            milliseconds = math.ceil(min(patience, _LONGEST_SILENCE) * 1000)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)

    def limit_waits(self, seconds: float) -> None:
        """Limit how long a send or a receive may block. 0 means no limit.

        The limit is set in the kernel, because a `Connection` reads the bare descriptor.
        """
        microseconds = int(min(seconds, _LONGEST_SILENCE) * 1e6)
        timeval = struct.pack("ll", *divmod(microseconds, 10**6))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, timeval)

    def authenticate(self, key: bytes, seconds: float, *, is_caller: bool) -> None:
        """Have each end prove that it has the key, before either unpickles anything."""
        steps = [deliver_challenge, answer_challenge]
        if is_caller:
            steps.reverse()
        self.limit_waits(seconds)
        try:
            for step in steps:
                step(self._messages, key)
        except (OSError, EOFError, AssertionError, AuthenticationError):
            self.close()
            raise NodeError(f"{self.name} did not show this job's key") from None
        self.limit_waits(self.patience)

    def send(self, message: object) -> None:
        with self._sending:
            try:
                self._messages.send(message)
            except OSError as error:
                raise self._loss(error) from None

    def receive(self) -> Any:
        if self.lost:
            raise self.lost
        try:
            return self._messages.recv()
        except (OSError, EOFError) as error:
            raise self._loss(error) from None

    def _loss(self, error: Exception) -> NodeError:
        how = "its connection closed"
        if isinstance(error, TimeoutError | BlockingIOError):
            how = f"no answer in {self.patience:g} s"
        return self.cut(f"lost {self.name}: {how}. See that node's output and its launcher's")

    def cut(self, reason: str) -> NodeError:
        """Give up the connection, from any thread, and return an error with the first reason."""
        self.lost = self.lost or NodeError(reason)
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        return self.lost

    def close(self) -> None:
        self._messages.close()
        self._socket.close()


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def interfaces_for(address: str) -> dict[str, str]:
    """Return the variables that make ranks use the network interface which has this address.

    Left to guess, gloo often picks loopback.
    """
    if is_loopback(address):
        return {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return {"GLOO_SOCKET_IFNAME": name}
    return {}
