"""One node's loop: it relays for its ranks, obeys the judge, and becomes the judge if none is."""

from __future__ import annotations

import logging
import math
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .folder import JobFolder
from .hearing import WatchSettings
from .judge import LINGER, Deposed, Judge
from .messages import (
    SILENCE,
    AskForStacks,
    Dismissed,
    Found,
    Hello,
    Inbox,
    Leaving,
    Order,
    Outbox,
    Report,
    Resigned,
    Resumed,
    Say,
    Signalled,
    Stop,
    Tell,
)
from .relay import SpoolRelay

_log = logging.getLogger(__name__)

# All in seconds.
_PAUSE, _BRISK_PAUSE = 0.1, 0.015  # Each turn costs a file server a few requests for each node.
_BRISK = 0.3  # How long turns stay short after a look.
_TERM_CHECK = 0.5
_LAUNCHERS_CHANCE = 10.0
LONGEST_FAREWELL = 2 * SILENCE + LINGER + 10  # To find the job, replace a judge, and be dismissed.


@dataclass
class Shared:
    """What the thread that runs the command and the thread that watches it share."""

    say: Callable[[str], None]
    dump_stacks: Callable[[int], None]  # Takes a process id.
    signalled: threading.Event = field(default_factory=threading.Event)
    exited: threading.Event = field(default_factory=threading.Event)
    stop: threading.Event = field(default_factory=threading.Event)
    findings: list[dict[str, Any]] = field(default_factory=list)


class Node:
    def __init__(
        self, root: Path, relay: SpoolRelay, link: Shared, settings: WatchSettings, *, keeps: bool
    ) -> None:
        self._relay, self._link, self._settings, self._keeps = relay, link, settings, keeps
        self._folder = JobFolder.current(root)
        self._number = self._folder.add_node()
        self._outbox: Outbox[Report] = Outbox(self._folder.reports(self._number))
        self._outbox.put(Hello(socket.gethostname()))
        self._term = 0
        self._inbox: Inbox[Order] | None = None  # None while there is no judge.
        self._judge: Judge | None = None
        self._checked_term = self._looked = -math.inf
        self._is_leaving = self._is_dismissed = False
        self._overdue: list[tuple[float, tuple[int, ...]]] = []  # For --stop: when, and who.

    def run(self) -> None:
        while not self._is_dismissed:
            try:
                self._follow_the_judge()
                if self._judge:
                    self._judge.turn()
                    self._obey()
                else:
                    self._exchange()
                if self._is_dismissed and self._judge:
                    self._judge.resign()
            except Deposed:
                self._judge, self._checked_term = None, -math.inf
        self._folder.leave(self._number)

    def _follow_the_judge(self) -> None:
        now = time.monotonic()
        is_vacant = not self._judge and (self._inbox is None or self._inbox.silent)
        if not is_vacant and now - self._checked_term < _TERM_CHECK:
            return
        self._checked_term = now
        term = self._folder.term()
        is_elected = is_vacant and term == self._term and self._folder.claim_term(term + 1)
        term += is_elected
        if term != self._term:
            self._obey()  # The last judge's last orders.
            self._term, self._judge = term, None
            self._inbox = Inbox(self._folder.orders(self._number, term))
        if is_elected:
            _log.debug("node %d becomes judge %d in %s", self._number, term, self._folder.path)
            self._judge = Judge(
                self._folder, term, self._number, self._settings, self._exchange, self._keeps
            )

    def _exchange(self) -> None:
        self._obey()
        if self._is_leaving or time.monotonic() - self._looked < _BRISK:
            time.sleep(_BRISK_PAUSE)
        else:
            self._link.exited.wait(_PAUSE)
        has_exited = self._link.exited.is_set()
        reports = list(self._relay.collect())
        if self._link.signalled.is_set():  # It goes before the deaths that it has caused.
            self._link.signalled.clear()
            self._outbox.put(Signalled())
        self._outbox.put(*reports)
        if has_exited and not self._is_leaving:
            self._is_leaving = True
            self._outbox.put(Leaving())
        self._outbox.flush()
        self._stop_if_overdue()

    def _stop_if_overdue(self) -> None:
        while self._overdue and self._overdue[0][0] < time.monotonic():
            if any(map(self._relay.is_alive, self._overdue.pop(0)[1])):
                self._link.stop.set()

    def _obey(self) -> None:
        if inbox := self._inbox:
            for order in inbox.read():
                self._carry_out(order)
            inbox.tape.trim()

    def _carry_out(self, order: Order) -> None:
        link = self._link
        match order:
            case Tell(process, command):
                self._looked = time.monotonic()
                self._relay.tell(process, command)
            case AskForStacks(process):
                if pid := self._relay.expect_stacks(process):
                    link.dump_stacks(pid)
            case Say(text):
                link.say(text)
            case Found(_, findings):
                link.findings += findings
            case Resumed(world):
                for finding in link.findings:
                    if finding["world"] == world:
                        finding.update(severity="warning", withdrawn=True)
            case Stop(None):
                link.stop.set()
            case Stop(tuple(processes)):
                self._overdue.append((time.monotonic() + _LAUNCHERS_CHANCE, processes))
            case Dismissed():
                self._is_dismissed = True
            case Resigned():
                self._inbox = None
