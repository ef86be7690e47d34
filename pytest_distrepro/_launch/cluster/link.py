"""The connection between node 0 and another node. Only lengths of time matter: no clock is sent."""

from __future__ import annotations

import math
import pickle
import socket
import sys
import threading
from contextlib import suppress
from typing import Any

import psutil

from .rendezvous import NodeError, is_loopback

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
_LONGEST_SILENCE = 86_400  # Seconds. The kernel's timer takes 31 bits of milliseconds.


class Link:
    def __init__(self, connection: socket.socket, name: str, patience: float) -> None:
        self.name, self.patience = name, patience  # The other end's name.
        self.here: str = connection.getsockname()[0]
        self.there: str = connection.getpeername()[0]
        self.lost: NodeError | None = None
        self._connection, self._reader = connection, connection.makefile("rb")
        self._sending = threading.Lock()
        connection.settimeout(patience)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The kernel notices a dead machine, and still waits for one that sits in a debugger.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if sys.platform == "linux":
            for option, value in {
                socket.TCP_KEEPIDLE: 1,
                socket.TCP_KEEPINTVL: 1,
                socket.TCP_USER_TIMEOUT: math.ceil(min(patience, _LONGEST_SILENCE) * 1000),
            }.items():
                connection.setsockopt(socket.IPPROTO_TCP, option, value)

    def send(self, message: object) -> None:
        with self._sending:
            try:
                self._connection.sendall(pickle.dumps(message))
            except OSError as error:
                raise self._loss(error) from None

    def receive(self) -> Any:
        if self.lost:
            raise self.lost
        try:
            return pickle.load(self._reader)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise self._loss(error) from None

    def wait_without_limit(self) -> None:
        self._connection.settimeout(None)

    def _loss(self, error: Exception) -> NodeError:
        silent = isinstance(error, TimeoutError)
        how = f"no answer in {self.patience:g} s" if silent else "its connection closed"
        return self.cut(f"lost {self.name}: {how}. See that node's output and its launcher's")

    def cut(self, reason: str) -> NodeError:
        """Any thread may call it. The first reason stands."""
        self.lost = self.lost or NodeError(reason)
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        return self.lost

    def close(self) -> None:
        self._reader.close()
        self._connection.close()


def interfaces_for(address: str) -> dict[str, str]:
    """For ranks on the machine with that address. gloo's own guess is often loopback."""
    if is_loopback(address):
        return {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return {"GLOO_SOCKET_IFNAME": name}
    return {}
