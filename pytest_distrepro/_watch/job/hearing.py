"""Supervises one world of a job, where nobody keeps a finished rank alive or ends a stalled one."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

from ..._analysis import diagnosis
from ..._model.channel import Chunk, Command
from ..._model.findings import Finding
from ..._model.run import Ending, Status
from ..supervisor import Pace, Supervisor
from .building import JobBuilder
from .messages import AskForStacks, Order, Tell
from .roster import WatchedWorld

# A healthy step has pauses too, and each look takes the GIL from it for a few milliseconds.
_PACE = Pace(shortest_gap=0.2, longest_gap=5.0, start_up=0)
_LAST_CALL = 2.0  # Seconds for a missing rank to turn up, once all the others have gone.
_MOST_RECORDS = 20_000_000  # That cannot be forgotten, for want of a silent rank's. About 300 MB.


@dataclass(frozen=True)
class WatchSettings:
    timeout: float
    stop: bool = False
    strict: bool = False
    virtual: bool = False


class Line(Protocol):
    """The judge's way to the nodes."""

    def pump(self) -> None:
        """Send and receive, with a short pause between."""

    def send(self, node: int, order: Order) -> None: ...

    def is_silent(self, node: int) -> bool: ...


class Turn(Enum):
    STALLED = auto()
    RESUMED = auto()
    CLOSED = auto()  # The world is over, or has its verdict.
    OVERFLOWED = auto()  # Closed, because too much is unmatched.


class News(NamedTuple):
    turn: Turn
    findings: tuple[Finding, ...] = ()
    idle: float = 0  # Seconds without progress, before the job was ended from outside.


class Hearing:
    """It is the supervisor's `Ranks`, and answers for those that cannot."""

    def __init__(self, world: WatchedWorld, line: Line, settings: WatchSettings) -> None:
        self.world, self.run = world, world.progress.run
        self._line, self._timeout = line, settings.timeout
        self._builder = JobBuilder(world.progress)
        self._supervisor = Supervisor(self, self._builder, None, _PACE)
        self._has_polled = False
        self._moved = self._builder.steps_taken, time.monotonic()
        self._deserted = math.inf  # Since when no rank has been there.
        self.run.strict, self.run.virtual = settings.strict, settings.virtual

    def poll(self) -> list[Chunk]:
        if self._has_polled:  # The supervisor waits for answers, and the judge's loop with it.
            self._line.pump()
        self._has_polled = True
        self._note_silence()
        self._answer_for_the_absent()
        return self.world.take_unread()

    def tell(self, rank: int, command: Command) -> None:
        if self._can_answer(rank):
            node, process = self.world.members[rank]
            self._line.send(node, Tell(process, command))

    def dump_stacks(self, rank: int) -> None:
        if self._can_answer(rank):
            node, process = self.world.members[rank]
            self._line.send(node, AskForStacks(process))

    def _can_answer(self, rank: int) -> bool:
        log, world = self.run.ranks[rank], self.world
        return rank in world.members and not (log.over or log.silent or rank in world.gone)

    def _note_silence(self) -> None:
        world = self.world
        silent_nodes = set(filter(self._line.is_silent, world.nodes))
        for log in self.run.ranks:
            if process := world.members.get(log.rank):
                log.silent = process.node in silent_nodes and not log.over
            else:  # Once others have got past it, it is no longer just late.
                log.silent = world.progress.joined

    def _answer_for_the_absent(self) -> None:
        """A rank that has finished will never act. Of any other, nothing is known."""
        unanswered = self._builder.unanswered
        for rank in [rank for rank in unanswered if not self._can_answer(rank)]:
            log = self.run.ranks[rank]
            unanswered.discard(rank)
            log.still = log.status is Status.FINISHED
            if log.silent:
                log.threads = ()

    def step(self) -> News | None:
        world, progress = self.world, self.world.progress
        self._has_polled = False
        self.run.timeout = self._timeout if world.stalled_at is None else math.inf
        findings = self._supervisor.step()
        self.run.timeout = self._timeout
        if not (progress.signalled or progress.cancelled):
            self._note_movement()
        is_hang = bool(findings and findings[0].seconds is not None)
        if progress.lost or (not is_hang and (progress.cancelled or self._is_deserted())):
            self._builder.cut_short()
            idle = time.monotonic() - self._moved[1] if progress.cancelled else 0
            return News(Turn.CLOSED, tuple(diagnosis.findings(self._builder.ledger)), idle)
        if findings is not None and self.run.ending is Ending.TIMEOUT:
            return self._stalled(findings)
        if findings is not None:
            return News(Turn.CLOSED, tuple(findings))
        self._builder.forget_if_due()
        if progress.kept > _MOST_RECORDS // 2:
            return News(Turn.OVERFLOWED)
        if world.stalled_at not in (None, self._builder.steps_taken) and not progress.troubled:
            return self._resumed()
        return None

    def _note_movement(self) -> None:
        if self._builder.steps_taken != self._moved[0]:
            self._moved = self._builder.steps_taken, time.monotonic()

    def _is_deserted(self) -> bool:
        """Whether all ranks have gone but those that were never heard, or have fallen silent."""
        world, logs, now = self.world, self.run.ranks, time.monotonic()
        present = (rank for rank in world.members.keys() - world.gone if not logs[rank].silent)
        if all(log.over for log in logs) or next(present, None) is not None:
            self._deserted = math.inf
        else:
            self._deserted = min(self._deserted, now)
        return now - self._deserted > _LAST_CALL

    def _stalled(self, findings: list[Finding]) -> News | None:
        self.world.stalled_at = self._builder.steps_taken
        default = {name for name, group in self.run.groups.items() if group.is_default}
        if all(log.over or default & log.destroyed.keys() for log in self.run.ranks):
            self.run.ending = Ending.FINISHED  # What the processes do now is none of this world's.
            return News(Turn.CLOSED, tuple(diagnosis.findings(self._builder.ledger)))
        return News(Turn.STALLED, tuple(findings))

    def _resumed(self) -> News:
        self.world.stalled_at = None
        for log in self.run.ranks:  # What the last look found held only for that moment.
            log.unused_parameters, log.unfinished, log.unstarted = (), (), ()
            log.earlier = log.ddp = None
        return News(Turn.RESUMED)
