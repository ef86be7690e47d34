"""One node's loop: it relays for its ranks, and obeys the coordinator or takes its place."""

from __future__ import annotations

import logging
import math
import socket
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from .._model.channel import Look
from .._model.findings import Kind
from .._supervise.clock import Clock
from .coordinator import LINGER, Coordinator, LeadershipLost
from .folder import JobFolder
from .format import SCHEMA
from .messages import (
    SILENCE,
    AskForStacks,
    Dismissed,
    Found,
    Hello,
    Inbox,
    Leaving,
    NodeMessage,
    Order,
    Outbox,
    Resigned,
    Retracted,
    Say,
    Signalled,
    Stop,
    Tell,
)
from .monitor import WatchSettings

_log = logging.getLogger(__name__)

# All in seconds.
_PAUSE, _BRISK_PAUSE = 0.1, 0.015  # Each turn costs a file server a few requests for each node.
_BRISK = 0.3  # How long turns stay short after a look.
_EPOCH_CHECK = 0.5
_LAUNCHERS_CHANCE = 10.0
LONGEST_FAREWELL = 2 * SILENCE + LINGER + 10  # To find the job, take it over, and be dismissed.


@dataclass
class Shared:
    """What the thread that runs the command and the thread that watches it share."""

    say: Callable[[str], None]
    dump_stacks: Callable[[int], None]  # Takes a process id.
    signalled: threading.Event = field(default_factory=threading.Event)
    exited: threading.Event = field(default_factory=threading.Event)
    stop: threading.Event = field(default_factory=threading.Event)
    findings: list[dict[str, Any]] = field(default_factory=list)

    def add_findings(self, world: int, new: list[dict[str, Any]]) -> None:
        """A later report of a world's divergences replaces the earlier one."""
        standing = self.findings
        if any(map(_is_divergence, new)):
            standing = [f for f in standing if f["world"] != world or not _is_divergence(f)]
        self.findings = standing + new


def _is_divergence(finding: dict[str, Any]) -> bool:
    return bool(finding["kind"] == Kind.REPLICA_DIVERGENCE)


class Relay(Protocol):
    """A node's way to its own ranks."""

    def collect(self) -> Iterable[NodeMessage]: ...

    def is_alive(self, process: int) -> bool: ...

    def tell(self, process: int, look: Look) -> None: ...

    def expect_stacks(self, process: int) -> int | None: ...


class Node:
    def __init__(
        self, root: Path, relay: Relay, link: Shared, settings: WatchSettings, clock: Clock
    ) -> None:
        self.settings, self.clock = settings, clock
        self.folder = JobFolder.current(root, clock)
        self.number = self.folder.add_node()
        self.coordinator: Coordinator | None = None  # Only if it runs on this node.
        self.is_dismissed = False
        self._relay, self._link = relay, link
        self._outbox: Outbox[NodeMessage] = Outbox(self.folder.reports(self.number), clock)
        self._outbox.put(Hello(socket.gethostname()))
        self._epoch = 0
        self._inbox: Inbox[Order] | None = None  # None unless another node is the coordinator.
        self._checked_epoch = self._looked = -math.inf
        self._is_leaving = False
        self._overdue: list[tuple[float, tuple[int, ...]]] = []  # For --stop: when, and who.

    def run(self) -> None:
        while not self.is_dismissed:
            self.turn()

    def turn(self) -> None:
        try:
            self._follow_the_coordinator()
            if self.coordinator:
                self.coordinator.turn()
            else:
                self.exchange()
            if self.is_dismissed and self.coordinator:
                self.coordinator.resign()
        except LeadershipLost:
            self.coordinator, self._checked_epoch = None, -math.inf
        if self.is_dismissed:
            self.folder.leave(self.number)

    def _follow_the_coordinator(self) -> None:
        now = self.clock.now()
        is_vacant = not self.coordinator and (self._inbox is None or self._inbox.silent)
        if not is_vacant and now - self._checked_epoch < _EPOCH_CHECK:
            return
        self._checked_epoch = now
        epoch = self.folder.epoch()
        is_elected = is_vacant and epoch == self._epoch and self.folder.claim_epoch(epoch + 1)
        epoch += is_elected
        if epoch == self._epoch:
            return
        self._obey()  # The last coordinator's last orders.
        self._epoch, self.coordinator, self._inbox = epoch, None, None
        if is_elected:
            _log.debug("node %d coordinates epoch %d of %s", self.number, epoch, self.folder.path)
            self.coordinator = Coordinator(self, epoch)
        else:
            self._inbox = Inbox(self.folder.orders(self.number, epoch), SCHEMA.load, self.clock)

    def exchange(self) -> None:
        self._obey()
        if self._is_leaving or self.clock.now() - self._looked < _BRISK:
            self.clock.sleep(_BRISK_PAUSE)
        else:
            self.clock.sleep(_PAUSE, unless=self._link.exited)
        has_exited = self._link.exited.is_set()
        messages = list(self._relay.collect())
        if self._link.signalled.is_set():  # It goes before the deaths that it has caused.
            self._link.signalled.clear()
            self._outbox.put(Signalled())
        self._outbox.put(*messages)
        if has_exited and not self._is_leaving:
            self._is_leaving = True
            self._outbox.put(Leaving())
        self._outbox.flush()
        self._stop_if_overdue()

    def _stop_if_overdue(self) -> None:
        while self._overdue and self._overdue[0][0] < self.clock.now():
            if any(map(self._relay.is_alive, self._overdue.pop(0)[1])):
                self._link.stop.set()

    def _obey(self) -> None:
        if inbox := self._inbox:
            for order in inbox.read():
                self.carry_out(order)
            inbox.tape.trim()

    def carry_out(self, order: Order) -> None:
        link = self._link
        match order:
            case Tell(process, look):
                self._looked = self.clock.now()
                self._relay.tell(process, look)
            case AskForStacks(process):
                if pid := self._relay.expect_stacks(process):
                    link.dump_stacks(pid)
            case Say(text):
                link.say(text)
            case Found(world, findings):
                link.add_findings(world, findings)
            case Retracted(world, is_divergence):
                for finding in link.findings:
                    if finding["world"] == world and _is_divergence(finding) == is_divergence:
                        finding.update(severity="warning", withdrawn=True)
            case Stop(None):
                link.stop.set()
            case Stop(tuple(processes)):
                self._overdue.append((self.clock.now() + _LAUNCHERS_CHANCE, processes))
            case Dismissed():
                self.is_dismissed = True
            case Resigned():
                self._inbox = None
