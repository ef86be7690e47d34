"""Watches a running world, and ends the watch as soon as the verdict is certain."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from .._analysis import diagnosis
from .._analysis.assertions import sequence_difference, value_difference
from .._analysis.leaving import world_is_over
from .._analysis.waits import deadlocked, held_by_injection, stuck_ranks
from .._model.channel import Look, Release, ReplicaCheck
from .._model.findings import DEADLOCKS, Finding
from .._model.run import Ending, RankLog, Role, Run, Status
from .._model.spec import TimeLimit
from .builder import RunBuilder
from .clock import Clock
from .ranks import Ranks

_log = logging.getLogger(__name__)

# All in seconds.
_GRACE = 2.0  # After something has gone wrong, for the other ranks to show where they stand.
_LONG_GRACE = 10.0  # Where waiting changes who is blamed, or lets a failed rank clean up.
_LAST_LOOK = 2.0


class Pace(NamedTuple):
    """In seconds. The defaults are a test's."""

    shortest_gap: float = 0.05  # Between looks. The gap grows while the ranks stay quiet.
    longest_gap: float = 0.25
    start_up: float = 300.0  # Not the test's time, and slow under load, so it has its own timeout.


class Supervisor:
    """Takes in a world's events, and looks at its ranks whenever they fall quiet.

    The watch ends when all ranks have finished, when a fault is certain, or
    when no rank has made progress for the run's timeout. With `may_outlive_world`
    there is no timeout once every rank has destroyed its world.
    """

    def __init__(
        self,
        ranks: Ranks,
        builder: RunBuilder,
        time_limit: TimeLimit | None,
        pace: Pace | None = None,
        clock: Clock | None = None,
        *,
        may_outlive_world: bool = False,
    ) -> None:
        self._pace, self._clock = pace or Pace(), clock or Clock()
        self._may_outlive_world = may_outlive_world
        self._ranks, self._builder, self._run = ranks, builder, builder.run
        self._time_limit = time_limit
        self._deadline = math.inf  # Set once the ranks are ready.
        self._progressed = self._looked = self._clock.now()
        self._looking = False
        self._released: dict[int, set[str]] = defaultdict(set)  # Groups, by rank.
        self._stuck: set[int] = set()
        self._deadlocked = False
        self._troubles, self._troubled = 0, math.inf  # How many so far, and when the last came.

    def watch(self) -> list[Finding]:
        while (findings := self.step()) is None:
            pass
        return findings

    def step(self) -> list[Finding] | None:
        """Take in what is new. Return the findings once the watch is over."""
        self._poll()
        self._answer_comparisons()
        self._look()
        ending = self._ending()
        return self._verdict(ending) if ending else None

    def _poll(self) -> None:
        if self._builder.take(self._ranks.poll()):
            self._progressed = self._clock.now()
            self._stuck, self._deadlocked = set(), False

    def _answer_comparisons(self) -> None:
        compared = self._builder.compared
        if all(compared):
            answer = ReplicaCheck(sequence_difference([each.popleft() for each in compared]))
            for log in self._run.ranks:
                self._ranks.tell(log.rank, answer)
            self._progressed = self._clock.now()
        for name, asserted in list(self._builder.asserted.items()):
            if len(asserted) == len(next(iter(asserted.values())).meeting.ranks):
                answer = ReplicaCheck(value_difference(self._builder.asserted.pop(name)))
                for rank in asserted:
                    self._ranks.tell(rank, answer)
                self._progressed = self._clock.now()

    def _living(self) -> list[RankLog]:
        return [log for log in self._run.ranks if log.status is not Status.DEAD]

    def _ask(self, look: Look) -> None:
        for log in self._living():
            self._builder.unanswered.add(log.rank)
            self._ranks.tell(log.rank, look)

    def _look(self) -> None:
        """Rounds never overlap, so ranks that are still from one to the next are still together."""
        now, ledger = self._clock.now(), self._builder.ledger
        if self._builder.unanswered:
            return
        if self._looking:
            self._looking, self._looked = False, now
            self._stuck = stuck_ranks(ledger)
            self._deadlocked = deadlocked(ledger, self._stuck)
            _log.debug("looked: stuck %s, deadlocked %s", sorted(self._stuck), self._deadlocked)
            if held_by_injection(ledger):
                self._run.timeout = round(now - self._progressed, 1)
        quiet = now - self._progressed
        gap = min(max(self._pace.shortest_gap, quiet / 8), self._pace.longest_gap)
        due = quiet >= self._pace.shortest_gap and now - self._looked >= gap
        if due and not self._starting() and self._may_be_stuck(quiet):
            self._release_finished_ranks()
            self._looking = True
            self._ask(Look())

    def _release_finished_ranks(self) -> None:
        """NCCL's destroy waits for a peer until it exits, and we keep a finished rank alive."""
        logs = self._run.ranks
        destroyed = {name for log in logs if not log.over for name in log.destroyed}
        for log in (log for log in logs if log.status is Status.FINISHED):
            if groups := destroyed - log.destroyed.keys() - self._released[log.rank]:
                self._released[log.rank] |= groups
                self._ranks.tell(log.rank, Release(frozenset(groups)))

    def _may_be_stuck(self, quiet: float) -> bool:
        ledger = self._builder.ledger
        # Calls that all pair up can jam by their order on NCCL, and a lock leaves no record.
        unrecorded = quiet >= self._pace.longest_gap
        return bool(self._troubles) or unrecorded or ledger.has_loose_ends()

    def _starting(self) -> bool:
        return any(log.status is Status.STARTING for log in self._run.ranks)

    def _ending(self) -> Ending | None:
        run, now = self._run, self._clock.now()
        quiet = now - self._progressed
        if all(log.over for log in run.ranks):
            # A thread that outlives the test may yet issue what is missing.
            waiting = self._builder.ledger.has_loose_ends() and quiet < _GRACE
            failed = any(log.failure or log.status is Status.DEAD for log in run.ranks)
            if failed or not waiting or len(self._stuck) == len(run.ranks):
                return Ending.FINISHED
            return None
        if self._is_settled(now):
            return Ending.STOPPED
        patience = run.timeout
        if self._starting():
            patience = max(self._pace.start_up, patience)
        elif self._time_limit is not None:
            self._deadline = min(self._deadline, now + self._time_limit.left)
        if now > self._deadline:
            return Ending.DEADLINE
        if quiet <= patience or (self._may_outlive_world and world_is_over(self._builder.ledger)):
            return None
        return Ending.TIMEOUT

    def _is_settled(self, now: float) -> bool:
        """Whether something has gone wrong, and waiting would add little to the report."""
        run = self._run
        conflicts = diagnosis.conflicts(self._builder.ledger)
        failed = {log.rank for log in run.ranks if log.failure and log.failure.verb == "fail"}
        dead = [log for log in run.ranks if log.status is Status.DEAD and not run.excuses(log)]
        troubles = len(conflicts) + len(failed) + len(dead) + int(self._deadlocked)
        if troubles > self._troubles:
            self._troubled = now
        self._troubles = troubles
        if not troubles:
            return False
        moving = {log.rank for log in run.ranks if not log.over} - self._stuck
        if not moving:
            return True
        if conflicts:
            first = conflicts[0]
            if not moving & first.awaited:
                return True
            patient = not first.culprits
        else:
            patient = any(
                all(thread.role is not Role.WAITING for thread in run.ranks[rank].threads)
                for rank in moving & failed
            )
        return now - self._troubled > (_LONG_GRACE if patient else _GRACE)

    def _verdict(self, ending: Ending) -> list[Finding] | None:
        """The findings, or None if the test has switched off all that is wrong so far."""
        run = self._run
        run.ending = ending
        if ending is Ending.DEADLINE and self._time_limit:
            run.timeout = self._time_limit.total
        if ending is Ending.FINISHED:
            return diagnosis.findings(self._builder.ledger)
        if ending is Ending.STOPPED and not diagnosis.findings(self._builder.ledger):
            if any(log.failure for log in run.ranks):
                return []  # A rejected example.
            self._deadlocked, self._stuck = False, set()
            return None
        waited = self._clock.now() - self._progressed
        proven = diagnosis.findings(self._builder.ledger) if self._deadlocked else []
        steps = _steps_taken(run)
        self._last_look()
        if ending is Ending.TIMEOUT and _steps_taken(run) != steps:
            # The stall has just ended, and the stacks are partly from before that.
            forget_last_look(run)
            self._progressed, self._stuck, self._deadlocked = self._clock.now(), set(), False
            return None
        findings = diagnosis.findings(self._builder.ledger) or proven
        if not findings:
            return None  # The conflicting call has been withdrawn meanwhile.
        if proven and findings[0].kind in DEADLOCKS:
            findings[0] = replace(findings[0], seconds=waited)
        return findings

    def _last_look(self) -> None:
        """Get every rank's stacks, by signal from one whose monitor cannot get a turn."""
        builder, logs = self._builder, self._run.ranks
        self._wait_until(lambda: not builder.unanswered)  # A round may be under way.
        silent = set(builder.unanswered)
        before = [log.threads for log in logs]
        self._ask(Look(last=True))
        self._wait_until(lambda: builder.unanswered <= silent)
        for rank in (silent := set(builder.unanswered)):
            _log.debug("rank %d does not answer, so its stacks are taken by signal", rank)
            self._ranks.dump_stacks(rank)
        self._wait_until(lambda: all(map(builder.dumped_threads, silent)))
        if silent:
            builder.take(self._ranks.poll())  # The rest of a dump that was being written.
        for rank in builder.unanswered:
            if logs[rank].threads is before[rank]:  # Else only its flight recorder is blocked.
                logs[rank].threads = builder.dumped_threads(rank)
        for log in logs:
            log.still = log.rank in self._stuck  # The proof stands as it was made.

    def _wait_until(self, done: Callable[[], bool]) -> None:
        give_up = self._clock.now() + _LAST_LOOK
        while not done() and self._clock.now() < give_up:
            self._builder.take(self._ranks.poll())


def _steps_taken(run: Run) -> int:
    return sum(len(log.records) + len(log.meetings) + log.over for log in run.ranks)


def forget_last_look(run: Run) -> None:
    """Clear what a last look has found, which held only for that moment, since the run goes on."""
    for log in run.ranks:
        log.unused_parameters, log.unfinished, log.unstarted = (), (), ()
        log.earlier = log.ddp = None
        log.still = False
