"""Supervises one world of a job, where nobody keeps a finished rank alive or ends a stalled one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

from .._analysis import diagnosis
from .._analysis.leaving import world_is_over
from .._model.channel import Chunk, Command, Look
from .._model.findings import Finding
from .._model.run import Ending, Status
from .._supervise.clock import Clock
from .._supervise.supervisor import Pace, Supervisor, forget_last_look
from .building import JobBuilder
from .format import SCHEMA
from .messages import AskForStacks, Order, Tell
from .state import WatchedWorld

# A healthy step has pauses too, and each look takes the GIL from it for a few milliseconds.
_PACE = Pace(shortest_gap=0.2, longest_gap=5.0, start_up=0)
_LAST_CALL = 2.0  # Seconds for a missing rank to turn up, once all the others have gone.
# Seconds between checks of the replicas. A difference is reported once two checks in a row have
# found it, which gives a program that averages its parameters now and then a chance to do so.
_REPLICA_CHECK = 2.0
_MOST_RECORDS = 20_000_000  # That cannot be forgotten, for want of a silent rank's. About 300 MB.


@dataclass(frozen=True)
class WatchSettings:
    timeout: float
    stop: bool = False
    strict: bool = False
    virtual: bool = False
    keep: bool = False  # The folder outlasts the job, so worlds are kept in it.


class NodeChannel(Protocol):
    """The coordinator's way to the nodes."""

    def pump(self) -> None:
        """Send and receive, with a short pause between."""

    def send(self, node: int, order: Order) -> None: ...

    def is_silent(self, node: int) -> bool: ...


class Change(Enum):
    STALLED = auto()
    RESUMED = auto()
    DIVERGED = auto()
    REJOINED = auto()
    CLOSED = auto()  # The world is over, or has its verdict.
    OVERFLOWED = auto()  # Closed, because too much is unmatched.


class WorldUpdate(NamedTuple):
    change: Change
    findings: tuple[Finding, ...] = ()
    idle: float = 0  # Seconds without progress, before the job was ended from outside.


class WorldMonitor:
    """It is the supervisor's `Ranks`, and answers for those that cannot."""

    def __init__(
        self, world: WatchedWorld, channel: NodeChannel, settings: WatchSettings, clock: Clock
    ) -> None:
        self._clock = clock
        self.world, self.run = world, world.state.run
        self._channel, self._timeout = channel, settings.timeout
        self._builder = JobBuilder(world.state, SCHEMA.load)
        self._supervisor = Supervisor(self, self._builder, None, _PACE, clock)
        self._has_polled = False
        self._moved = self._builder.steps_taken, self._clock.now()
        self._deserted = math.inf  # Since when no rank has been there.
        self._checked_replicas = clock.now()
        self._divergences = 0  # How many the last check found.
        self.run.strict, self.run.virtual = settings.strict, settings.virtual

    def poll(self) -> list[Chunk]:
        if self._has_polled:  # The supervisor waits for answers, and the coordinator with it.
            self._channel.pump()
        self._has_polled = True
        self._note_silence()
        self._answer_for_the_absent()
        return self.world.take_unread()

    def tell(self, rank: int, command: Command) -> None:
        """A rank that we did not start takes no other command than a look."""
        if isinstance(command, Look) and self._can_answer(rank):
            node, process = self.world.members[rank]
            self._channel.send(node, Tell(process, command))

    def dump_stacks(self, rank: int) -> None:
        if self._can_answer(rank):
            node, process = self.world.members[rank]
            self._channel.send(node, AskForStacks(process))

    def _can_answer(self, rank: int) -> bool:
        log, world = self.run.ranks[rank], self.world
        return rank in world.members and not (log.over or log.silent or rank in world.gone)

    def _note_silence(self) -> None:
        world = self.world
        silent_nodes = set(filter(self._channel.is_silent, world.nodes))
        for log in self.run.ranks:
            if process := world.members.get(log.rank):
                log.silent = process.node in silent_nodes and not log.over
            else:  # Once others have got past it, it is no longer just late.
                log.silent = world.state.joined

    def _answer_for_the_absent(self) -> None:
        """A rank that has finished will never act. Of any other, nothing is known."""
        unanswered = self._builder.unanswered
        for rank in [rank for rank in unanswered if not self._can_answer(rank)]:
            log = self.run.ranks[rank]
            unanswered.discard(rank)
            log.still = log.status is Status.FINISHED
            if log.silent:
                log.threads = ()

    def step(self) -> WorldUpdate | None:
        world, state = self.world, self.world.state
        self._has_polled = False
        self.run.timeout = self._timeout if world.stalled_at is None else math.inf
        findings = self._supervisor.step()
        self.run.timeout = self._timeout
        if not (state.signalled or state.cancelled):
            self._note_movement()
        if self._has_ended_well(findings):
            self.run.ending = Ending.FINISHED  # What the processes do now is none of this world's.
            return WorldUpdate(Change.CLOSED, tuple(diagnosis.findings(self._builder.ledger)))
        is_hang = bool(findings and findings[0].seconds is not None)
        if state.lost or (not is_hang and (state.cancelled or self._is_deserted())):
            self._builder.cut_short()
            idle = self._clock.now() - self._moved[1] if state.cancelled else 0
            return WorldUpdate(Change.CLOSED, tuple(diagnosis.findings(self._builder.ledger)), idle)
        if findings is not None and self.run.ending is Ending.TIMEOUT:
            world.stalled_at = self._builder.steps_taken
            return WorldUpdate(Change.STALLED, tuple(findings))
        if findings is not None:
            return WorldUpdate(Change.CLOSED, tuple(findings))
        self._builder.forget_if_due()
        if state.kept > _MOST_RECORDS // 2:
            return WorldUpdate(Change.OVERFLOWED)
        if world.stalled_at not in (None, self._builder.steps_taken) and not state.troubled:
            return self._resumed()
        return self._check_replicas()

    def _has_ended_well(self, findings: list[Finding] | None) -> bool:
        """Return whether a world that is over has just timed out, or been ended from outside.

        Until then it stays open, because a rank says at its exit what it never waited for.
        """
        state = self.world.state
        has_timed_out = findings is not None and self.run.ending is Ending.TIMEOUT
        if state.troubled or state.lost or not (has_timed_out or state.cancelled):
            return False
        has_failed = any(log.failure or log.status is Status.DEAD for log in self.run.ranks)
        return not has_failed and world_is_over(self._builder.ledger)

    def _check_replicas(self) -> WorldUpdate | None:
        """Replicas that have come together once are left to the verdict at the world's end."""
        world, now = self.world, self._clock.now()
        if world.has_rejoined or now - self._checked_replicas < _REPLICA_CHECK:
            return None
        self._checked_replicas, self.run.ending = now, Ending.UNDER_WAY
        found = diagnosis.suspicions(self._builder.ledger)
        lasting, self._divergences = min(self._divergences, len(found)), len(found)
        if lasting > world.divergences_reported:
            return WorldUpdate(Change.DIVERGED, tuple(found))
        if world.divergences_reported and not found:
            return WorldUpdate(Change.REJOINED)
        return None

    def _note_movement(self) -> None:
        if self._builder.steps_taken != self._moved[0]:
            self._moved = self._builder.steps_taken, self._clock.now()

    def _is_deserted(self) -> bool:
        """Whether all ranks have gone but those that were never heard, or have fallen silent."""
        world, logs, now = self.world, self.run.ranks, self._clock.now()
        present = (rank for rank in world.members.keys() - world.gone if not logs[rank].silent)
        if all(log.over for log in logs) or next(present, None) is not None:
            self._deserted = math.inf
        else:
            self._deserted = min(self._deserted, now)
        return now - self._deserted > _LAST_CALL

    def _resumed(self) -> WorldUpdate:
        self.world.stalled_at = None
        forget_last_look(self.run)
        return WorldUpdate(Change.RESUMED)
