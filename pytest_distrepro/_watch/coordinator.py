"""Reads every node's tape, steps every world, and saves what it knows."""

from __future__ import annotations

import logging
import math
from typing import Protocol

from .._report.wording import watching
from .._supervise.clock import Clock
from .announcer import Announcer
from .folder import JobFolder
from .format import SCHEMA
from .messages import SILENCE, Dismissed, Inbox, NodeMessage, Order, Outbox, Resigned, Say
from .monitor import WatchSettings, WorldMonitor
from .state import NodeEntry

_log = logging.getLogger(__name__)

LINGER = SILENCE + 3  # Seconds that a node whose command has exited waits for its worlds to close.
_ROLL_CALL = 0.25  # Seconds between looks for new nodes.
_LEAST_UNSAVED = 1 << 20  # Bytes of tape that are worth saving the state for, to trim them.


class LeadershipLost(Exception):
    """Another node took this one for dead, and has become the coordinator."""


class OwnNode(Protocol):
    """The node that the coordinator runs on."""

    number: int
    folder: JobFolder
    settings: WatchSettings
    clock: Clock

    def exchange(self) -> None:
        """Pause, and then relay what the node's ranks have written."""

    def carry_out(self, order: Order) -> None: ...


class Coordinator:
    """Judges all of a job's worlds, starting from the state that its predecessor saved.

    Orders for its own node do not go through the folder, so a verdict is
    printed even if nothing more can be written there.
    """

    def __init__(self, own: OwnNode, epoch: int) -> None:
        self._own, self._epoch = own, epoch
        self._folder, self._clock = own.folder, own.clock
        self._state = self._folder.load_state(SCHEMA.load)
        self._announcer = Announcer(self, self._state, self._folder, epoch, own.settings)
        self._inboxes: dict[int, Inbox[NodeMessage]] = {}
        self._outboxes: dict[int, Outbox[Order]] = {}  # To the other nodes.
        self._monitors: dict[int, WorldMonitor] = {}
        self._silent: set[int] = set()
        self._leaving_since: dict[int, float] = {}
        self._called_roll = -math.inf
        self._unsaved, self._state_bytes = 0, 0
        self._could_save = True
        while self._read():  # Answers to the predecessor's looks are not answers to this one's.
            pass

    def turn(self) -> None:
        self.pump()
        self._report_silence()
        changed = False
        for number, world in list(self._state.worlds.items()):
            if number not in self._monitors:
                self._monitors[number] = WorldMonitor(world, self, self._own.settings, self._clock)
            if update := self._monitors[number].step():
                self._check_epoch()
                _log.debug("world %d: %s, %d findings", number, update.change, len(update.findings))
                self._announcer.announce(world, update)
                changed = True
            if number not in self._state.worlds:
                del self._monitors[number]
        changed |= self._dismiss()
        if changed or self._unsaved > max(_LEAST_UNSAVED, self._state_bytes):
            self.flush()
            self.save()

    def resign(self) -> None:
        self.save()
        for node in self._outboxes:
            self.send(node, Resigned())
        self.flush()

    def pump(self) -> None:
        self.flush()
        self._own.exchange()
        self._read()

    def send(self, node: int, order: Order) -> None:
        if node == self._own.number:
            self._own.carry_out(order)
        elif node in self._outboxes:
            self._outboxes[node].put(order)

    def is_silent(self, node: int) -> bool:
        return node in self._inboxes and self._inboxes[node].silent

    def speaker_among(self, nodes: set[int]) -> int:
        """Return the one node that prints, since a scheduler merges the output of all."""
        able = {node for node in nodes if node in self._inboxes and not self.is_silent(node)}
        if self._own.number in able or not able:
            return self._own.number
        return min(able)

    def flush(self) -> None:
        for node, outbox in self._outboxes.items():
            if not self.is_silent(node):  # It would never trim them.
                outbox.flush()

    def _read(self) -> bool:
        """Return whether there was so much that more may be waiting."""
        if self._clock.now() - self._called_roll > _ROLL_CALL:
            self._call_roll()
        before = self._unsaved
        for node, inbox in self._inboxes.items():
            for message in inbox.read():
                self._state.take(node, message, SCHEMA.load)
            self._unsaved += inbox.bytes_read
            inbox.bytes_read = 0
        return self._unsaved - before > _LEAST_UNSAVED // 16

    def _call_roll(self) -> None:
        self._called_roll = self._clock.now()
        self._check_epoch()
        for node in self._folder.nodes():
            entry = self._state.nodes.setdefault(node, NodeEntry())
            if node in self._inboxes or entry.dismissed:
                continue
            tape = self._folder.reports(node)
            self._inboxes[node] = Inbox(tape, SCHEMA.load, self._clock, entry.bookmark)
            if node != self._own.number:
                self._outboxes[node] = Outbox(self._folder.orders(node, self._epoch), self._clock)

    def _check_epoch(self) -> None:
        if self._folder.epoch() != self._epoch:
            raise LeadershipLost

    def save(self) -> None:
        """Save the state, and trim the tapes that it covers.

        If that fails, watching goes on. The last saved state and the untrimmed
        tapes still hold everything.
        """
        self._check_epoch()
        for node, inbox in self._inboxes.items():
            self._state.nodes[node].bookmark = inbox.bookmark
        self._unsaved = 0
        try:
            self._state_bytes = self._folder.save_state(self._epoch, self._state)
        except OSError as error:
            if self._could_save:
                self._own.carry_out(Say(watching.state_not_saved(self._folder.path, error)))
            self._could_save = False
            return
        self._could_save = True
        for inbox in self._inboxes.values():
            inbox.tape.trim()

    def _dismiss(self) -> bool:
        now, dismissed = self._clock.now(), False
        for node in [node for node in self._inboxes if self._state.nodes[node].leaving]:
            waited = now - self._leaving_since.setdefault(node, now)
            if waited > LINGER or not self._state.worlds_on(node):
                self._state.nodes[node].dismissed = dismissed = True
                self.send(node, Dismissed())
                if outbox := self._outboxes.pop(node, None):
                    outbox.flush()
                del self._inboxes[node]
        return dismissed

    def _report_silence(self) -> None:
        silent = set(filter(self.is_silent, self._inboxes))
        for nodes, text in (
            (silent - self._silent, watching.fallen_silent),
            (self._silent - silent, watching.heard_again),
        ):
            if nodes:
                self._own.carry_out(Say(text(self._state.hosts_of(nodes))))
        self._silent = silent
