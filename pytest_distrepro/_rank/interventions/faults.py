"""Carries out injected faults and jitter."""

from __future__ import annotations

import os
import random
import signal
import threading
import time
from typing import NoReturn

from ..._model.channel import EventWriter, Held, Injected
from ..._model.faults import Fault
from ..._model.records import Collective
from ..._model.spec import WorldSpec


class Injector:
    """Delays, stalls or kills one rank at the collectives that its world's spec names."""

    def __init__(self, events: EventWriter, spec: WorldSpec, rank: int) -> None:
        self._events = events
        # For each of this rank's faults, how many calls have matched it so far.
        self._matches = {fault: 0 for fault in spec.faults if fault.applies_to(rank, os.environ)}
        self._reported: set[str] = set()
        self._longest_delay = spec.jitter / 1000
        self._jitter = f"jitter of up to {spec.jitter:g} ms, seed {spec.seed}"
        self._random = random.Random(f"jitter {spec.seed} {rank}")
        self._ends_at_stall = spec.end_at_injected_stall
        self.is_active = bool(self._matches or spec.jitter)

    def before_joining(self, record: Collective) -> bool:
        """Delay or kill the rank as asked. Return whether the collective is then to stall."""
        self._delay()
        stalls = False
        for fault in self._matches:
            if not self._strikes(fault, record):
                continue
            self._report(repr(fault), kills=fault.action == "kill")
            if fault.action == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(fault.seconds or 0)
            stalls |= fault.action == "stall"
        return stalls

    def _strikes(self, fault: Fault, record: Collective) -> bool:
        if not fault.matches(record):
            return False
        self._matches[fault] += 1
        return fault.at in (None, self._matches[fault])

    def after_issuing(self) -> None:
        self._delay()

    def _delay(self) -> None:
        if self._longest_delay:
            self._report(self._jitter)
            time.sleep(self._random.uniform(0, self._longest_delay))

    def _report(self, what: str, *, kills: bool = False) -> None:
        """Tell the supervisor once what was injected, so that the report can say so."""
        if what not in self._reported:
            self._reported.add(what)
            self._events.send(Injected(what, kills))

    def stall(self, index: int) -> NoReturn:
        """Hold the calling thread for ever, inside the call whose record has this index."""
        if self._ends_at_stall:
            self._events.send(Held(index))
        while True:
            threading.Event().wait()
