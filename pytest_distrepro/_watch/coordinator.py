"""The coordinator reads every node's tape, judges every world, and saves what it knows."""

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
_NODE_SEARCH_GAP = 0.25  # Seconds between looks for new nodes.
_LEAST_UNSAVED = 1 << 20  # Bytes of tape that are worth saving the state for, to trim them.
_BACKLOG = 1 << 16  # Bytes. After a read of this many, more are likely to be waiting.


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

    A job's coordinators are numbered by their *epoch*. Before each announcement and each save, a
    coordinator checks that no later one has taken over.

    Orders for its own node do not go through the folder, so a verdict is printed even if nothing
    more can be written there.
    """

    def __init__(self, own: OwnNode, epoch: int) -> None:
        self._own = own
        self._epoch = epoch
        self._folder = own.folder
        self._clock = own.clock
        self._state = self._folder.load_state(SCHEMA.load)
        self._announcer = Announcer(self, self._state, self._folder, epoch, own.settings)
        self._monitors: dict[int, WorldMonitor] = {}  # By world.

        self._inboxes: dict[int, Inbox[NodeMessage]] = {}  # From every node.
        self._outboxes: dict[int, Outbox[Order]] = {}  # To the other nodes.
        self._silent_nodes: set[int] = set()
        self._leaving_since: dict[int, float] = {}
        self._searched_nodes_at = -math.inf

        self._unsaved_bytes = 0  # Read from the tapes since the last save.
        self._state_bytes = 0
        self._last_save_failed = False

        # Catch up first, or answers to the predecessor's requests would be taken for new ones.
        while self._read() > _BACKLOG:
            pass

    def turn(self) -> None:
        """Read what is new, step each world, and save the state if that is due."""
        self.pump()
        self._report_silence()
        has_changed = self._step_worlds()
        has_dismissed = self._dismiss_leaving_nodes()
        # A large state is saved less often, so that saving never writes more than the tapes do.
        is_save_due = self._unsaved_bytes > max(_LEAST_UNSAVED, self._state_bytes)
        if has_changed or has_dismissed or is_save_due:
            self.flush()
            self.save()

    def _step_worlds(self) -> bool:
        """Step the monitor of each world, and return whether there is a change worth saving."""
        has_changed = False
        for number, world in list(self._state.worlds.items()):
            if number not in self._monitors:
                self._monitors[number] = WorldMonitor(world, self, self._own.settings, self._clock)
                has_changed = True  # The world now has our options, which no tape shows.
            if update := self._monitors[number].step():
                self._check_epoch()
                _log.debug("world %d: %s, %d findings", number, update.change, len(update.findings))
                self._announcer.announce(world, update)
                has_changed = True
            if number not in self._state.worlds:
                del self._monitors[number]
        return has_changed

    def resign(self) -> None:
        """Save the state, and tell the other nodes to take over without waiting for silence."""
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

    def flush(self) -> None:
        for node, outbox in self._outboxes.items():
            if not self.is_silent(node):  # A silent node would never trim its tape.
                outbox.flush()

    def is_silent(self, node: int) -> bool:
        return node in self._inboxes and self._inboxes[node].is_silent

    def speaker_among(self, nodes: set[int]) -> int:
        """Return the one node that prints, since a scheduler merges the output of all."""
        able = {node for node in nodes if node in self._inboxes and not self.is_silent(node)}
        if self._own.number in able or not able:
            return self._own.number
        return min(able)

    def _read(self) -> int:
        """Take in the new messages of every node, and return their size in bytes."""
        if self._clock.now() - self._searched_nodes_at > _NODE_SEARCH_GAP:
            self._find_new_nodes()
        size = 0
        for node, inbox in self._inboxes.items():
            before = inbox.bytes_read
            for message in inbox.read():
                self._state.take(node, message, SCHEMA.load)
            size += inbox.bytes_read - before
        self._unsaved_bytes += size
        return size

    def _find_new_nodes(self) -> None:
        self._searched_nodes_at = self._clock.now()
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

        If that fails, watching goes on. The last saved state and the untrimmed tapes still hold
        everything.
        """
        self._check_epoch()
        for node, inbox in self._inboxes.items():
            self._state.nodes[node].bookmark = inbox.bookmark
        self._unsaved_bytes = 0
        try:
            self._state_bytes = self._folder.save_state(self._epoch, self._state)
        except OSError as error:
            if not self._last_save_failed:
                self._own.carry_out(Say(watching.state_not_saved(self._folder.path, error)))
            self._last_save_failed = True
            return
        self._last_save_failed = False
        for inbox in self._inboxes.values():
            inbox.tape.trim()

    def _dismiss_leaving_nodes(self) -> bool:
        """Let the nodes whose command has exited go, and return whether there were any.

        Such a node first waits a while for its worlds to close, so that its exit status can tell of
        their verdicts.
        """
        now = self._clock.now()
        has_dismissed = False
        for node in list(self._inboxes):
            entry = self._state.nodes[node]
            if not entry.leaving:
                continue
            waited = now - self._leaving_since.setdefault(node, now)
            if waited <= LINGER and self._state.worlds_on(node):
                continue
            entry.dismissed = has_dismissed = True
            self.send(node, Dismissed())
            if outbox := self._outboxes.pop(node, None):
                outbox.flush()
            del self._inboxes[node]
        return has_dismissed

    def _report_silence(self) -> None:
        silent = set(filter(self.is_silent, self._inboxes))
        if nodes := silent - self._silent_nodes:
            self._own.carry_out(Say(watching.fallen_silent(self._state.hosts_of(nodes))))
        if nodes := self._silent_nodes - silent:
            self._own.carry_out(Say(watching.heard_again(self._state.hosts_of(nodes))))
        self._silent_nodes = silent
