"""Supervises one world of a watched job.

A test's supervisor ends its ranks at the first verdict, and keeps a finished rank alive. Here the
ranks are somebody else's. They go on after a stall has been reported, they exit when they like, and
their node may fall silent. `WorldMonitor` makes up for that, and lets the same supervisor judge.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

from .._analysis import diagnosis
from .._analysis.leaving import world_is_over
from .._model.channel import Chunk, Command, StateRequest
from .._model.findings import Finding, Kind
from .._model.run import Ending, Status
from .._supervise.clock import Clock
from .._supervise.supervisor import Pace, Supervisor, forget_last_look
from .builder import JobBuilder
from .format import SCHEMA
from .messages import AskForStacks, AskForState, Order
from .state import WatchedWorld

# A healthy step has pauses too, and each look takes the GIL from it for a few milliseconds.
_PACE = Pace(shortest_gap=0.2, longest_gap=5.0, start_up=0)
_WAIT_FOR_LATECOMERS = 2.0  # Seconds for a missing rank to turn up, once all the others have gone.
_TRAINING_CHECK_GAP = 2.0  # Seconds between checks of a running job's parameters.
# Calls can be forgotten only once all ranks have made them, so a silent rank makes them pile up.
# The logs are shortened whenever they have doubled, so twice this many is the most: about 300 MB.
_MOST_KEPT_RECORDS = 10_000_000


@dataclass(frozen=True)
class WatchSettings:
    """The options of `distrepro watch`."""

    timeout: float
    stop: bool = False
    strict: bool = False
    unchecked: frozenset[Kind] = frozenset()
    virtual: bool = False
    weightless: bool = False
    keep: bool = False  # The folder outlasts the job, so worlds are kept in it.


class NodeChannel(Protocol):
    """How a monitor reaches the nodes that its ranks run on."""

    def pump(self) -> None:
        """Send what is waiting, pause briefly, and take in what has arrived."""

    def send(self, node: int, order: Order) -> None: ...

    def is_silent(self, node: int) -> bool: ...


class WorldChange(Enum):
    STALLED = auto()
    RESUMED = auto()  # It has moved since its stall was reported.
    FOUND = auto()  # Something is wrong with its training, and it goes on.
    WITHDRAWN = auto()  # That has passed.
    CLOSED = auto()  # It is over, or has its verdict.
    NEVER_BEGAN = auto()  # `init_process_group` raised, and the program caught that.
    OVERFLOWED = auto()  # It is closed, because too many calls are unmatched to keep.


class WorldUpdate(NamedTuple):
    """What has become of a world in one step of its monitor."""

    change: WorldChange
    findings: tuple[Finding, ...] = ()
    withdrawn: frozenset[Kind] = frozenset()
    idle: float = 0  # Seconds without progress, before the job was ended from outside.


class WorldMonitor:
    """Steps one world's supervisor, and says when there is something to announce.

    It is also the `Ranks` of that supervisor. It passes requests on to the ranks' nodes, and
    answers for the ranks that have gone or cannot be heard.
    """

    def __init__(
        self, world: WatchedWorld, channel: NodeChannel, settings: WatchSettings, clock: Clock
    ) -> None:
        self._world = world
        self._channel = channel
        self._clock = clock
        self._run = world.state.run
        self._run.timeout = settings.timeout
        self._run.strict = settings.strict
        self._run.unchecked = settings.unchecked
        self._run.virtual = settings.virtual
        self._run.weightless = settings.weightless
        self._builder = JobBuilder(world.state, SCHEMA.load)
        self._supervisor = Supervisor(self, self._builder, None, _PACE, clock)

        self._has_polled = False  # In this step.
        self._steps_taken = self._builder.steps_taken
        self._moved_at = clock.now()
        self._deserted_since = math.inf
        self._checked_training_at = clock.now()
        self._found_last_time: Counter[tuple[Kind, bool]] = Counter()

    def poll(self) -> list[Chunk]:
        # The coordinator has read the tapes just before the step. If the supervisor polls again,
        # it is waiting for answers, and the coordinator's loop is not running to fetch them.
        if self._has_polled:
            self._channel.pump()
        self._has_polled = True
        self._mark_silent_ranks()
        self._answer_for_absent_ranks()
        return self._world.take_unread()

    def tell(self, rank: int, command: Command) -> None:
        """Pass on a request for a rank's state. A rank that we did not start takes nothing else."""
        if isinstance(command, StateRequest) and self._can_answer(rank):
            node, process = self._world.members[rank]
            self._channel.send(node, AskForState(process, command))

    def dump_stacks(self, rank: int) -> None:
        if self._can_answer(rank):
            node, process = self._world.members[rank]
            self._channel.send(node, AskForStacks(process))

    def _can_answer(self, rank: int) -> bool:
        if rank not in self._world.members or rank in self._world.gone:
            return False
        log = self._run.ranks[rank]
        return not log.over and not log.silent

    def _mark_silent_ranks(self) -> None:
        world = self._world
        silent_nodes = set(filter(self._channel.is_silent, world.nodes))
        for log in self._run.ranks:
            if process := world.members.get(log.rank):
                log.silent = process.node in silent_nodes and not log.over
            else:
                # It was never heard. Once others have got through init_process_group, it must
                # have joined too, and is no longer just late.
                log.silent = world.state.has_joined

    def _answer_for_absent_ranks(self) -> None:
        """Stop the supervisor from waiting for ranks that cannot answer.

        A rank that has finished will never act, which a proof may rely on. Of any other such rank,
        nothing is known.
        """
        for rank in list(self._builder.unanswered):
            if self._can_answer(rank):
                continue
            self._builder.unanswered.discard(rank)
            log = self._run.ranks[rank]
            log.still = log.status is Status.FINISHED
            if log.silent:
                log.threads = ()

    def step(self) -> WorldUpdate | None:
        """Take in what is new, and return what has to be announced, if anything.

        The supervisor's verdict is not always the last word. A timeout is only announced as a
        stall, and the world is followed further in case it resumes. A world that was cancelled or
        deserted is judged as it stands, unless the supervisor has found a hang in it.
        """
        world, state = self._world, self._world.state
        self._has_polled = False
        findings = self._supervisor.step(may_time_out=world.stalled_at is None)
        has_timed_out = findings is not None and self._run.ending is Ending.TIMEOUT
        if not state.is_signalled and not state.is_cancelled:
            self._note_progress()

        # A world that is over stays open for as long as it can, because a rank says only at its
        # exit what it never waited for.
        if (has_timed_out or state.is_cancelled) and self._is_over_without_fault():
            self._run.ending = Ending.FINISHED
            return self._closed()
        is_hang = bool(findings and findings[0].seconds is not None)
        if state.has_lost_a_rank or (not is_hang and (state.is_cancelled or self._is_deserted())):
            self._builder.cut_short()
            return self._closed()
        if findings is None:
            return self._check_running_world()
        if has_timed_out:
            world.stalled_at = self._builder.steps_taken
            return WorldUpdate(WorldChange.STALLED, tuple(findings))
        if self._run.ending is Ending.FINISHED and not (self._run.groups or state.has_fault):
            return WorldUpdate(WorldChange.NEVER_BEGAN)
        return WorldUpdate(WorldChange.CLOSED, tuple(findings))

    def _note_progress(self) -> None:
        if self._builder.steps_taken != self._steps_taken:
            self._steps_taken = self._builder.steps_taken
            self._moved_at = self._clock.now()

    def _is_over_without_fault(self) -> bool:
        state = self._world.state
        if state.has_fault or state.has_lost_a_rank:
            return False
        if any(log.failure or log.status is Status.DEAD for log in self._run.ranks):
            return False
        return world_is_over(self._builder.ledger)

    def _is_deserted(self) -> bool:
        """Return whether the only ranks that have not ended are some that cannot be heard."""
        logs = self._run.ranks
        now = self._clock.now()
        present = self._world.members.keys() - self._world.gone
        if all(log.over for log in logs) or any(not logs[rank].silent for rank in present):
            self._deserted_since = math.inf
        else:
            self._deserted_since = min(self._deserted_since, now)
        return now - self._deserted_since > _WAIT_FOR_LATECOMERS

    def _closed(self) -> WorldUpdate:
        """Judge a world that the supervisor has not given a verdict on, as it stands."""
        idle = 0.0
        if self._world.state.is_cancelled and self._run.ending is not Ending.FINISHED:
            idle = self._clock.now() - self._moved_at
        findings = diagnosis.findings(self._builder.ledger)
        return WorldUpdate(WorldChange.CLOSED, tuple(findings), idle=idle)

    def _check_running_world(self) -> WorldUpdate | None:
        world = self._world
        self._builder.forget_if_due()
        if world.state.records_kept > _MOST_KEPT_RECORDS:
            return WorldUpdate(WorldChange.OVERFLOWED)
        has_moved_since_stall = world.stalled_at not in (None, self._builder.steps_taken)
        if has_moved_since_stall and not world.state.has_fault:
            forget_last_look(self._run)
            return WorldUpdate(WorldChange.RESUMED)
        if self._clock.now() - self._checked_training_at >= _TRAINING_CHECK_GAP:
            self._checked_training_at = self._clock.now()
            return self._check_training()
        return None

    def _check_training(self) -> WorldUpdate | None:
        """Ask the rules about the job's parameters, such as whether its replicas have drifted.

        A finding is reported once two checks in a row have made it. That gives a program which
        averages its parameters now and then a chance to do so. A kind that has been withdrawn once
        is left to the verdict at the world's end, so that such a program is told only once.
        """
        world = self._world
        self._run.ending = Ending.UNDER_WAY
        findings = diagnosis.findings_so_far(self._builder.ledger)
        findings = [each for each in findings if each.kind not in world.withdrawn]

        found = Counter((each.kind, each.proven) for each in findings)
        lasting = found & self._found_last_time
        self._found_last_time = found
        if kinds := world.kinds_with_news(lasting.elements()):
            news = tuple(each for each in findings if each.kind in kinds)
            return WorldUpdate(WorldChange.FOUND, news)
        if passed := world.reported_kinds - {each.kind for each in findings}:
            return WorldUpdate(WorldChange.WITHDRAWN, withdrawn=passed)
        return None
