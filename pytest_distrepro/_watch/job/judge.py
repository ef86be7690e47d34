"""Reads every node's tape, steps every world, and tells the nodes what has been found."""

from __future__ import annotations

import logging
import math
import pickle
import time
from collections.abc import Callable

from ..._model.findings import STALLS
from ..._model.run import Ending
from ..._model.verdicts import Verdict
from ..._report import wording
from ..._report.json_report import verdict_data
from ..._report.wording import watching
from .folder import JobFolder
from .hearing import Hearing, News, Turn, WatchSettings
from .messages import (
    SILENCE,
    Dismissed,
    Found,
    Inbox,
    Order,
    Outbox,
    Report,
    Resigned,
    Resumed,
    Say,
    Stop,
    load,
)
from .roster import JobRoster, NodeEntry, WatchedWorld

_log = logging.getLogger(__name__)

LINGER = SILENCE + 3  # Seconds that a node whose command has exited waits for its worlds to close.
_NOTABLY_IDLE = 3.0  # Seconds. Whoever ends such a job probably took it for hung.
_ROLL_CALL = 0.25  # Seconds between looks for new nodes.
_LEAST_UNSAVED = 1 << 20  # Bytes of tape that are worth saving the state for, to trim them.
_MOST_SOUND_WORLDS = 20  # A test suite has thousands.


class Deposed(Exception):
    """Another node took this one for dead, and has become the judge."""


def saved_roster(folder: JobFolder) -> JobRoster:
    state = folder.state()
    roster: JobRoster = load(state) if state else JobRoster()
    return roster


class Judge:
    def __init__(
        self,
        folder: JobFolder,
        term: int,
        node: int,
        settings: WatchSettings,
        exchange: Callable[[], None],
        keeps: bool,
    ) -> None:
        """`exchange` gives its own node a turn. `keeps` is whether the folder outlasts the job."""
        self._folder, self._term, self._node = folder, term, node
        self._settings, self._exchange, self._keeps = settings, exchange, keeps
        self._roster = saved_roster(folder)
        self._inboxes: dict[int, Inbox[Report]] = {}
        self._outboxes: dict[int, Outbox[Order]] = {}
        self._hearings: dict[int, Hearing] = {}
        self._silent: set[int] = set()
        self._leaving_since: dict[int, float] = {}
        self._called_roll = -math.inf
        self._unsaved, self._state_bytes = 0, 0
        while self._read():  # Answers to the last judge's looks are not answers to this one's.
            pass

    def turn(self) -> None:
        self.pump()
        self._report_silence()
        changed = False
        for number, world in list(self._roster.worlds.items()):
            if number not in self._hearings:
                self._hearings[number] = Hearing(world, self, self._settings)
            if news := self._hearings[number].step():
                self._check_term()
                self._announce(world, news)
                changed = True
        changed |= self._dismiss()
        if changed or self._unsaved > max(_LEAST_UNSAVED, self._state_bytes):
            self._flush()
            self._save()

    def resign(self) -> None:
        self._save()
        for node in self._outboxes:
            self.send(node, Resigned())
        self._flush()

    def pump(self) -> None:
        self._flush()
        self._exchange()
        self._read()

    def send(self, node: int, order: Order) -> None:
        if node in self._outboxes:
            self._outboxes[node].put(order)

    def is_silent(self, node: int) -> bool:
        return node in self._inboxes and self._inboxes[node].silent

    def _flush(self) -> None:
        for node, outbox in self._outboxes.items():
            if not self.is_silent(node):  # It would never trim them.
                outbox.flush()

    def _read(self) -> bool:
        """Return whether there was anything."""
        if time.monotonic() - self._called_roll > _ROLL_CALL:
            self._call_roll()
        before = self._unsaved
        for node, inbox in self._inboxes.items():
            for report in inbox.read():
                self._roster.take(node, report)
            self._unsaved += inbox.bytes_read
            inbox.bytes_read = 0
        return self._unsaved - before > _LEAST_UNSAVED // 16

    def _call_roll(self) -> None:
        self._called_roll = time.monotonic()
        self._check_term()
        for node in self._folder.nodes():
            entry = self._roster.nodes.setdefault(node, NodeEntry())
            if node not in self._inboxes and not entry.dismissed:
                self._inboxes[node] = Inbox(self._folder.reports(node), entry.bookmark)
                self._outboxes[node] = Outbox(self._folder.orders(node, self._term))

    def _check_term(self) -> None:
        if self._folder.term() != self._term:
            raise Deposed

    def _save(self) -> None:
        self._check_term()
        for node, inbox in self._inboxes.items():
            self._roster.nodes[node].bookmark = inbox.bookmark
        state = pickle.dumps(self._roster, protocol=5)
        self._folder.save_state(self._term, state)
        self._unsaved, self._state_bytes = 0, len(state)
        for inbox in self._inboxes.values():
            inbox.tape.trim()

    def _dismiss(self) -> bool:
        now, dismissed = time.monotonic(), False
        for node in [node for node in self._inboxes if self._roster.nodes[node].leaving]:
            waited = now - self._leaving_since.setdefault(node, now)
            if waited > LINGER or not self._roster.worlds_on(node):
                self._roster.nodes[node].dismissed = dismissed = True
                outbox = self._outboxes.pop(node)
                outbox.put(Dismissed())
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
                names = [self._roster.nodes[n].host or f"node {n}" for n in sorted(nodes)]
                self.send(self._node, Say(text(names)))
        self._silent = silent

    def _announce(self, world: WatchedWorld, news: News) -> None:
        run = world.progress.run
        _log.debug("world %d: %s, with %d findings", world.number, news.turn, len(news.findings))
        verdicts = wording.verdicts(news.findings, run)
        if news.turn is Turn.RESUMED:
            self._withdraw_stall(world)
            return
        if news.turn is Turn.STALLED:
            self._report(world, verdicts)
            return
        del self._roster.worlds[world.number], self._hearings[world.number]
        if news.turn is Turn.OVERFLOWED:
            self._say(world, watching.overflowed(run))
        elif world.stalled_at is not None and run.ending is Ending.FINISHED and not verdicts:
            self._withdraw_stall(world)
            self._keep_sound(world)
        elif world.stalled_at is not None and all(each.kind in STALLS for each in verdicts):
            pass  # The report stands, and has the stacks from before the end.
        elif verdicts:
            self._report(world, verdicts)
            if self._settings.stop and verdicts[0].severity == "error":
                self._stop(world, verdicts[0])
        else:
            self._keep_sound(world)
            if text := watching.unchecked(run):
                self._say(world, text)
            elif news.idle >= _NOTABLY_IDLE:
                self._say(world, watching.ended_while_idle(run, news.idle))

    def _withdraw_stall(self, world: WatchedWorld) -> None:
        self._folder.drop_world(world.number)
        self._say(world, watching.RESUMED)
        for node in world.nodes:
            self.send(node, Resumed(world.number))

    def _keep_sound(self, world: WatchedWorld) -> None:
        if self._keeps:
            self._folder.keep_world(self._term, world.number, world.progress.run, [])
            sound = self._roster.sound_worlds
            sound.append(world.number)
            if len(sound) > _MOST_SOUND_WORLDS:
                self._folder.drop_world(sound.pop(0))

    def _speaker(self, world: WatchedWorld) -> int:
        """A scheduler merges the nodes' output, so only one of them prints."""
        able = {node for node in world.nodes if node in self._inboxes and not self.is_silent(node)}
        return self._node if self._node in able else min(able, default=self._node)

    def _say(self, world: WatchedWorld, text: str) -> None:
        self.send(self._speaker(world), Say(text))

    def _report(self, world: WatchedWorld, verdicts: list[Verdict]) -> None:
        kept = self._folder.world(world.number) if self._keeps else None
        is_stall = verdicts[0].kind in STALLS
        findings = [verdict_data(verdict) | {"world": world.number} for verdict in verdicts]
        if is_stall:
            findings[0]["proven"] = False
        speaker = self._speaker(world)
        self.send(speaker, Say(watching.report(verdicts, world.progress.run, kept)))
        for node in world.nodes:
            self.send(node, Found(world.number, findings))
            if node != speaker:
                self.send(node, Say(watching.pointer(self._roster.nodes[speaker].host)))
        if kept:
            self._folder.keep_world(self._term, world.number, world.progress.run, verdicts)

    def _stop(self, world: WatchedWorld, verdict: Verdict) -> None:
        """A launcher has its own plans for a rank that failed: a restart, or the next test."""
        if verdict.kind in STALLS:
            return
        progress = world.progress
        leave_to_launcher = progress.troubled or progress.run.ending is not Ending.STOPPED
        for node in world.nodes:
            processes = tuple(world.members[rank].number for rank in world.ranks_on(node))
            self.send(node, Stop(processes if leave_to_launcher else None))
