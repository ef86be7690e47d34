"""Decides when to look at the ranks of a running world, and when its verdict is certain."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol

from .._analysis import diagnosis
from .._analysis.assertions import sequence_difference, value_difference
from .._analysis.leaving import world_is_over
from .._analysis.waits import deadlocked, held_by_injection, stuck_ranks
from .._model.channel import Chunk, Command, Release, ReplicaCheck, StateRequest
from .._model.findings import DEADLOCKS, Finding
from .._model.run import Ending, RankLog, Role, Run, Status
from .._model.spec import TimeLimit
from .builder import RunBuilder
from .clock import Clock

_log = logging.getLogger(__name__)

# All in seconds.
_GRACE = 2.0  # After something has gone wrong, for the other ranks to show where they stand.
_LONG_GRACE = 10.0  # Where waiting changes who is blamed, or lets a failed rank clean up.
_LAST_LOOK = 2.0  # For each of the last look's waits for the ranks.


class Ranks(Protocol):
    """All that a supervisor asks of running ranks, wherever they are and whoever started them."""

    def poll(self) -> list[Chunk]:
        """Pause briefly, and return what the ranks have written since the last call."""

    def tell(self, rank: int, command: Command) -> None: ...

    def dump_stacks(self, rank: int) -> None:
        """Have a rank that does not answer write its stacks to its "faults" stream."""


class Pace(NamedTuple):
    """How often a supervisor looks at quiet ranks, in seconds. The defaults are a test's."""

    shortest_gap: float = 0.05  # Between looks. The gap grows while the ranks stay quiet.
    longest_gap: float = 0.25
    start_up: float = 300.0  # Not the test's time, and slow under load, so it has its own timeout.


class Supervisor:
    """Takes in a world's events, and looks at its ranks whenever they fall quiet.

    In a *look*, every rank is asked what its threads are waiting for, and whether any of them has
    run since the look before. Say that rank 0 is in a `recv` from rank 1, and rank 1 in a barrier:

    1. No event comes for a moment, so the supervisor looks. Both ranks answer that they wait.
    2. It looks again, and neither has run meanwhile. Each waits only for the other, so both are
       *stuck*, and the deadlock is proven.
    3. A *last look* collects the evidence that is too costly to take each time, and the rules
       make their findings.

    Any progress in between starts this over. Supervising also ends when all ranks have finished,
    soon after a rank has failed or two records conflict, at the test's time limit, and when no
    rank has made progress for the run's timeout. With `may_outlive_world`, that timeout no longer
    applies once every rank has destroyed its world.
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
        self._ranks = ranks
        self._builder = builder
        self._run = builder.run
        self._pace = pace or Pace()
        self._clock = clock or Clock()
        self._time_limit = time_limit
        self._may_outlive_world = may_outlive_world

        self._deadline = math.inf  # Of the time limit. It is set once the ranks are ready.
        self._progressed_at = self._looked_at = self._clock.now()
        self._is_looking = False
        self._released: dict[int, set[str]] = defaultdict(set)  # Groups, by rank.
        # What the looks have shown since the last progress.
        self._stuck: set[int] = set()
        self._is_deadlocked = False
        self._is_held_by_injection = False
        # How many conflicts, failed ranks and deadlocks there are, and when the latest came.
        self._faults = 0
        self._last_fault_at = math.inf

    def watch(self) -> list[Finding]:
        """Supervise the world to its end, and return the findings."""
        while (findings := self.step()) is None:
            pass
        return findings

    def step(self, *, may_time_out: bool = True) -> list[Finding] | None:
        """Take in what is new. Return the findings if the run has ended, and otherwise None."""
        if self._builder.take(self._ranks.poll()):
            self._note_progress()
        self._answer_assertions()
        self._look_if_due()
        ending = self._ending()
        if ending is None and may_time_out and self._has_timed_out():
            ending = Ending.TIMEOUT
        if ending is None:
            return None
        return self._verdict(ending)

    def _note_progress(self) -> None:
        self._progressed_at = self._clock.now()
        self._stuck = set()
        self._is_deadlocked = self._is_held_by_injection = False

    def _quiet_seconds(self) -> float:
        return self._clock.now() - self._progressed_at

    def _is_starting(self) -> bool:
        return any(log.status is Status.STARTING for log in self._run.ranks)

    def _answer_assertions(self) -> None:
        """Answer each `assert_same_on_all_ranks` and `assert_replicated` that all have reached."""
        compared = self._builder.compared
        if all(compared):
            answer = ReplicaCheck(sequence_difference([each.popleft() for each in compared]))
            for log in self._run.ranks:
                self._ranks.tell(log.rank, answer)
            self._progressed_at = self._clock.now()
        for name, asserted in list(self._builder.asserted.items()):
            members = next(iter(asserted.values())).meeting.ranks
            if len(asserted) == len(members):
                answer = ReplicaCheck(value_difference(self._builder.asserted.pop(name)))
                for rank in asserted:
                    self._ranks.tell(rank, answer)
                self._progressed_at = self._clock.now()

    def _look_if_due(self) -> None:
        """Finish the look that is under way, and begin another if the ranks are still quiet.

        Looks never overlap. So if each rank has been still from one look to the next, there was a
        moment at which all were still together.
        """
        if self._builder.unanswered:
            return
        if self._is_looking:
            self._finish_look()
        if self._is_look_due():
            self._release_finished_ranks()
            self._is_looking = True
            self._ask(StateRequest())

    def _finish_look(self) -> None:
        ledger = self._builder.ledger
        self._is_looking = False
        self._looked_at = self._clock.now()
        self._stuck = stuck_ranks(ledger)
        self._is_deadlocked = deadlocked(ledger, self._stuck)
        self._is_held_by_injection = held_by_injection(ledger)
        _log.debug("looked: stuck %s, deadlocked %s", sorted(self._stuck), self._is_deadlocked)

    def _is_look_due(self) -> bool:
        """Return whether the ranks have been quiet for long enough to look again.

        The gap between looks is an eighth of the quiet time, within the pace's limits. So a fresh
        hang is proven soon, and a long computation is seldom disturbed.
        """
        pace = self._pace
        quiet = self._quiet_seconds()
        gap = min(max(pace.shortest_gap, quiet / 8), pace.longest_gap)
        if quiet < pace.shortest_gap or self._clock.now() - self._looked_at < gap:
            return False
        if self._is_starting():
            return False
        if self._faults or self._builder.ledger.has_loose_ends():
            return True
        # Calls that all pair up can still jam by their order on NCCL, and a lock leaves no record.
        return quiet >= pace.longest_gap

    def _ask(self, request: StateRequest) -> None:
        for log in self._run.ranks:
            if log.status is not Status.DEAD:
                self._builder.unanswered.add(log.rank)
                self._ranks.tell(log.rank, request)

    def _release_finished_ranks(self) -> None:
        """Have finished ranks let go of the groups that their peers are destroying.

        NCCL's destroy waits for a peer until it exits, and we keep a finished rank alive.
        """
        destroyed: set[str] = set()
        for log in self._run.ranks:
            if not log.over:
                destroyed.update(log.destroyed)
        for log in self._run.ranks:
            if log.status is not Status.FINISHED:
                continue
            if groups := destroyed - log.destroyed.keys() - self._released[log.rank]:
                self._released[log.rank] |= groups
                self._ranks.tell(log.rank, Release(frozenset(groups)))

    def _ending(self) -> Ending | None:
        """Return how the run has ended, if it has for another reason than its timeout."""
        if all(log.over for log in self._run.ranks):
            if self._may_yet_issue_calls():
                return None
            return Ending.FINISHED
        if self._is_fault_settled():
            return Ending.STOPPED
        now = self._clock.now()
        if self._time_limit is not None and not self._is_starting():
            self._deadline = min(self._deadline, now + self._time_limit.left)
        if now > self._deadline:
            return Ending.DEADLINE
        return None

    def _may_yet_issue_calls(self) -> bool:
        """Return whether to wait for a thread that outlives the test to issue what is missing."""
        logs = self._run.ranks
        if any(map(_has_failed_or_died, logs)) or len(self._stuck) == len(logs):
            return False
        return self._builder.ledger.has_loose_ends() and self._quiet_seconds() < _GRACE

    def _is_fault_settled(self) -> bool:
        """Return whether something has gone wrong, and waiting would add little to the report.

        The ranks that still move get a grace period after the latest fault, to show where they
        stand. It is longer if their calls could change who is blamed, or if a failed rank is still
        cleaning up.
        """
        run = self._run
        now = self._clock.now()
        conflicts = diagnosis.conflicts(self._builder.ledger)
        failed = {log.rank for log in run.ranks if log.failure and log.failure.verb == "fail"}
        dead = [log for log in run.ranks if log.status is Status.DEAD and not run.excuses(log)]
        faults = len(conflicts) + len(failed) + len(dead) + int(self._is_deadlocked)
        if faults > self._faults:
            self._last_fault_at = now
        self._faults = faults
        if not faults:
            return False

        moving = {log.rank for log in run.ranks if not log.over} - self._stuck
        if not moving:
            return True
        if conflicts:
            if not moving & conflicts[0].awaited:
                return True
            is_worth_waiting = not conflicts[0].culprits  # The other members decide who is blamed.
        else:
            is_worth_waiting = any(_is_busy(run.ranks[rank]) for rank in moving & failed)
        grace = _LONG_GRACE if is_worth_waiting else _GRACE
        return now - self._last_fault_at > grace

    def _timeout(self) -> float:
        if self._is_starting():
            return max(self._pace.start_up, self._run.timeout)
        return self._run.timeout

    def _has_timed_out(self) -> bool:
        if all(log.over for log in self._run.ranks):
            return False
        if self._is_held_by_injection:
            return True  # Nothing will move, so the rest of the timeout need not be waited for.
        if self._quiet_seconds() <= self._timeout():
            return False
        return not (self._may_outlive_world and world_is_over(self._builder.ledger))

    def _seconds_of(self, ending: Ending) -> float:
        """Return the value of `Run.ending_seconds` for a run that ends now."""
        if ending is Ending.DEADLINE and self._time_limit:
            return self._time_limit.total
        if ending is not Ending.TIMEOUT:
            return 0
        if self._is_held_by_injection:
            return round(self._quiet_seconds(), 1)
        return self._timeout()

    def _verdict(self, ending: Ending) -> list[Finding] | None:
        """Return the findings of a run that has ended, or None if it turns out to go on.

        It goes on if the test has switched off all that is wrong so far, if a stall ends during the
        last look, or if nothing is found after that look.
        """
        run = self._run
        run.ending = ending
        run.ending_seconds = self._seconds_of(ending)
        if ending is Ending.FINISHED:
            return self._findings()
        if ending is Ending.STOPPED and not self._findings():
            if any(log.failure for log in run.ranks):
                return []  # Hypothesis has rejected the example.
            # The test has switched off the checks for all that is wrong so far.
            self._is_deadlocked = False
            self._stuck = set()
            return None

        waited = self._quiet_seconds()
        # The last look may disturb the ranks, so a deadlock's findings are also made before it.
        proven = []
        if self._is_deadlocked:
            proven = self._findings()
        steps = _steps_taken(run)
        self._last_look()
        if ending is Ending.TIMEOUT and _steps_taken(run) != steps:
            # The stall has just ended, and the stacks are partly from before that.
            forget_last_look(run)
            self._note_progress()
            return None
        findings = self._findings() or proven
        if not findings:
            return None  # The conflicting call has been withdrawn meanwhile.
        if proven and findings[0].kind in DEADLOCKS:
            findings[0] = replace(findings[0], seconds=waited)
        return findings

    def _findings(self) -> list[Finding]:
        return diagnosis.findings(self._builder.ledger)

    def _last_look(self) -> None:
        """Collect every rank's stacks and evidence for the report.

        A rank cannot answer if one of its threads holds the GIL. Its stacks come from faulthandler.
        """
        builder, logs = self._builder, self._run.ranks
        self._wait_until(lambda: not builder.unanswered)  # A look may be under way.
        known_mute = set(builder.unanswered)
        threads_before = [log.threads for log in logs]
        self._ask(StateRequest(last=True))
        self._wait_until(lambda: builder.unanswered <= known_mute)

        if mute := set(builder.unanswered):
            for rank in mute:
                _log.debug("rank %d does not answer, so its stacks are taken by signal", rank)
                self._ranks.dump_stacks(rank)
            self._wait_until(lambda: all(map(builder.dumped_threads, mute)))
            builder.take(self._ranks.poll())  # The rest of a dump that was being written.
        for rank in builder.unanswered:
            # A rank that has sent new threads is only blocked in reading its flight recorder.
            if logs[rank].threads is threads_before[rank]:
                logs[rank].threads = builder.dumped_threads(rank)
        for log in logs:
            log.still = log.rank in self._stuck  # The proof stands as it was made.

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        deadline = self._clock.now() + _LAST_LOOK
        while not is_done() and self._clock.now() < deadline:
            self._builder.take(self._ranks.poll())


def _has_failed_or_died(log: RankLog) -> bool:
    return log.failure is not None or log.status is Status.DEAD


def _is_busy(log: RankLog) -> bool:
    """Return whether a rank was last seen waiting for nobody, as one that is cleaning up is."""
    return all(thread.role is not Role.WAITING for thread in log.threads)


def _steps_taken(run: Run) -> int:
    """Return a count that grows when any rank makes a call or ends, and not at a look."""
    return sum(len(log.records) + len(log.meetings) + log.over for log in run.ranks)


def forget_last_look(run: Run) -> None:
    """Clear what a last look has found. It held only for that moment, and the run goes on."""
    for log in run.ranks:
        log.unused_parameters = ()
        log.ddp = None
        log.unfinished = log.unstarted = ()
        log.starts_unknown = False
        log.pending_exception = None
        log.still = False
