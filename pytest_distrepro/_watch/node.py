"""One node's loop. It relays for its ranks, and obeys the coordinator or takes its place."""

from __future__ import annotations

import logging
import math
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from .._model.channel import StateRequest
from .._model.findings import WARNINGS, Kind
from .._supervise.clock import Clock
from .coordinator import LINGER, Coordinator, LeadershipLost
from .folder import JobFolder
from .format import SCHEMA
from .messages import (
    SILENCE,
    AskForStacks,
    AskForState,
    CardPeaks,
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
)
from .monitor import WatchSettings

_log = logging.getLogger(__name__)

# All in seconds.
_PAUSE = 0.1  # Between turns, each of which costs a file server a few requests.
_SHORT_PAUSE = 0.015  # While somebody is waiting for this node.
_SHORT_PAUSES_LAST = 0.3  # After a request for a rank's state.
_EPOCH_CHECK_GAP = 0.5
_LAUNCHERS_CHANCE = 10.0  # To end or restart the ranks of a failed world, before --stop does.
# The most that a node needs after its command: to find the job, take it over, and be dismissed.
LONGEST_EXIT = 2 * SILENCE + LINGER + 10


@dataclass
class CommandLink:
    """What the thread that runs the user's command shares with the thread that watches it."""

    say: Callable[[str], None]
    dump_stacks: Callable[[int], None]  # Takes a process id.
    # The command's thread sets these two.
    signalled: threading.Event = field(default_factory=threading.Event)
    exited: threading.Event = field(default_factory=threading.Event)
    # The watching thread sets the rest.
    stop_for: str | None = None  # The headline of a finding for which the command must be ended.
    findings: list[dict[str, Any]] = field(default_factory=list)  # As in the JSON.
    peak_gpu_bytes: list[int | None] = field(default_factory=list)  # Of the last world to close.

    def add_findings(self, world: int, new: list[dict[str, Any]]) -> None:
        """Add a world's findings, in place of what was reported of the same kinds while it ran."""
        replaced = WARNINGS.intersection(finding["kind"] for finding in new)
        kept = []
        for finding in self.findings:
            if finding["world"] != world or finding["kind"] not in replaced:
                kept.append(finding)
        self.findings = kept + new

    def withdraw_findings(self, world: int, kinds: frozenset[Kind]) -> None:
        for finding in self.findings:
            if finding["world"] == world and finding["kind"] in kinds:
                finding.update(severity="warning", withdrawn=True)


class RankRelay(Protocol):
    """How a node reaches its own ranks. `SpoolRelay` describes the methods."""

    def collect(self) -> Iterable[NodeMessage]: ...

    def is_alive(self, process: int) -> bool: ...

    def ask_for_state(self, process: int, request: StateRequest) -> None: ...

    def expect_stacks(self, process: int) -> int | None: ...


class Node:
    """One node's part in watching a job, from joining the shared folder to being dismissed.

    If the job has no coordinator, or that has fallen silent, every node tries to create the
    directory of the next epoch. The one that succeeds becomes the coordinator, and the others
    read their orders from it.
    """

    def __init__(
        self, root: Path, relay: RankRelay, link: CommandLink, settings: WatchSettings, clock: Clock
    ) -> None:
        self.settings = settings
        self.clock = clock
        self.folder = JobFolder.current(root, clock)
        self.number = self.folder.add_node()
        self.coordinator: Coordinator | None = None  # Only if it runs on this node.
        self.is_dismissed = False

        self._relay = relay
        self._link = link
        self._outbox: Outbox[NodeMessage] = Outbox(self.folder.reports(self.number), clock)
        self._outbox.put(Hello(socket.gethostname()))
        self._inbox: Inbox[Order] | None = None  # Only if another node is the coordinator.
        self._epoch = 0
        self._checked_epoch_at = -math.inf
        self._asked_for_state_at = -math.inf
        self._is_leaving = False
        self._delayed_stops: deque[tuple[float, Stop]] = deque()  # Each with when it is due.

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
            self.coordinator = None
            self._checked_epoch_at = -math.inf
        if self.is_dismissed:
            self.folder.leave(self.number)

    def _follow_the_coordinator(self) -> None:
        """Turn to a new coordinator if there is one, or try to become it if none can be heard."""
        now = self.clock.now()
        is_vacant = not self.coordinator and (self._inbox is None or self._inbox.is_silent)
        if not is_vacant and now - self._checked_epoch_at < _EPOCH_CHECK_GAP:
            return
        self._checked_epoch_at = now

        epoch = self.folder.epoch()
        if epoch != self._epoch:
            self._begin_epoch(epoch)
            self._inbox = Inbox(self.folder.orders(self.number, epoch), SCHEMA.load, self.clock)
        elif is_vacant and self.folder.claim_epoch(epoch + 1):
            self._begin_epoch(epoch + 1)
            _log.debug("node %d coordinates epoch %d", self.number, self._epoch)
            self.coordinator = Coordinator(self, self._epoch)

    def _begin_epoch(self, epoch: int) -> None:
        self._obey()  # The previous coordinator's last orders may hold a verdict.
        self._epoch = epoch
        self.coordinator = None
        self._inbox = None

    def exchange(self) -> None:
        """Carry out new orders, pause, and then relay what the node's ranks have written."""
        self._obey()
        self._pause()
        # This is read first, so that `Leaving` comes after all that the ranks ever wrote.
        has_exited = self._link.exited.is_set()
        messages = list(self._relay.collect())
        if self._link.signalled.is_set():  # A signal must go before the deaths that it has caused.
            self._link.signalled.clear()
            self._outbox.put(Signalled())
        self._outbox.put(*messages)
        if has_exited and not self._is_leaving:
            self._is_leaving = True
            self._outbox.put(Leaving())
        self._outbox.flush()
        self._stop_if_due()

    def _pause(self) -> None:
        if self._is_leaving or self.clock.now() - self._asked_for_state_at < _SHORT_PAUSES_LAST:
            self.clock.sleep(_SHORT_PAUSE)
        else:
            self.clock.sleep(_PAUSE, unless=self._link.exited)

    def _stop_if_due(self) -> None:
        while self._delayed_stops and self._delayed_stops[0][0] < self.clock.now():
            _, stop = self._delayed_stops.popleft()
            if any(map(self._relay.is_alive, stop.unless_gone or ())):
                self._link.stop_for = stop.headline

    def _obey(self) -> None:
        if inbox := self._inbox:
            for order in inbox.read():
                self.carry_out(order)
            inbox.tape.trim()

    def carry_out(self, order: Order) -> None:
        match order:
            case AskForState(process, request):
                self._asked_for_state_at = self.clock.now()
                self._relay.ask_for_state(process, request)
            case AskForStacks(process):
                if pid := self._relay.expect_stacks(process):
                    self._link.dump_stacks(pid)
            case Say(text):
                self._link.say(text)
            case Found(world, findings):
                self._link.add_findings(world, findings)
            case Retracted(world, kinds):
                self._link.withdraw_findings(world, kinds)
            case CardPeaks(by_rank):
                self._link.peak_gpu_bytes = by_rank
            case Stop(headline, unless_gone=None):
                self._link.stop_for = headline
            case Stop():
                self._delayed_stops.append((self.clock.now() + _LAUNCHERS_CHANCE, order))
            case Dismissed():
                self.is_dismissed = True
            case Resigned():
                self._inbox = None
