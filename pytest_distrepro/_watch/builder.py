"""Builds the run of a world that may go on for weeks, and whose ranks come and go by themselves."""

from __future__ import annotations

import signal
from dataclasses import dataclass, field

from .._analysis.leaving import has_left, world_is_over
from .._analysis.ledger import Ledger
from .._analysis.replicas import ReplicaLedger
from .._attach import spool
from .._model.channel import Chunk, EventReader, Failed, Note, RankEvent, StateReply
from .._model.records import Collective
from .._model.run import Ending, GpuQueue, RankLog, Run, Status
from .._storage.schemas import Loader
from .._supervise.builder import BuilderMemory, RunBuilder
from . import forgetting
from .messages import STOPPED_RECORDING, UNEXPLAINED

_MOST_SHARED = 100_000  # Distinct records, stacks and names.


@dataclass
class BuilderState:
    """All that a builder needs to go on where another has left off. The lists are by rank."""

    run: Run
    numberings: list[forgetting.Numbering]  # From a rank's indices to those of its log.
    definitions: list[dict[int, Collective]]  # The records that a rank may repeat by number.
    partial_events: list[bytearray]  # The start of an event that has yet to arrive whole.
    seen_after: list[int]  # How many records a rank had issued when it was last looked at.
    exit_codes: dict[int, int] = field(default_factory=dict)  # Those that ranks have announced.
    records_kept: int = 0  # How many were left when calls were last forgotten.
    has_joined: bool = False  # Some rank has got through `init_process_group`.
    is_signalled: bool = False  # The job has been asked to end.
    is_cancelled: bool = False  # A rank has been ended from outside.
    has_fault: bool = False  # A rank has failed or died, and not because the job was ended.
    has_lost_a_rank: bool = False  # A rank runs on, and no longer records.
    # The ranks that raised an exception after they had destroyed their world.
    failed_after_leaving: set[int] = field(default_factory=set)
    memory: BuilderMemory = field(init=False)

    def __post_init__(self) -> None:
        self.memory = BuilderMemory(ReplicaLedger(self.run))

    @classmethod
    def at_start(cls, run: Run) -> BuilderState:
        return cls(
            run,
            numberings=[forgetting.Numbering() for _ in run.ranks],
            definitions=[{} for _ in run.ranks],
            partial_events=[bytearray() for _ in run.ranks],
            seen_after=[0] * run.size,
        )


class JobBuilder(RunBuilder):
    """A `RunBuilder` for the ranks of a watched job.

    It keeps all that it knows in a `BuilderState`, which can be saved. It forgets old calls. And it
    tells a rank that has failed from one that was ended from outside, or that outlived its world.
    """

    def __init__(self, state: BuilderState, load: Loader) -> None:
        super().__init__(state.run, print, state.memory)
        self.state = state
        self._shared: dict[object, object] = {}
        self._readers = [
            EventReader(self._shared, load, defined, partial)
            for defined, partial in zip(state.definitions, state.partial_events, strict=True)
        ]

    @property
    def steps_taken(self) -> int:
        """Return a count that grows when any rank gets anywhere, and not when it is looked at."""
        return sum(self._issued(log) + len(log.meetings) + log.over for log in self.run.ranks)

    def _issued(self, log: RankLog) -> int:
        """Return how many records a rank has issued, with those that have been forgotten."""
        return self.state.numberings[log.rank].forgotten + len(log.records)

    def take(self, chunks: list[Chunk]) -> bool:
        if not chunks:
            return False
        progressed = super().take(chunks)
        for rank in {chunk.rank for chunk in chunks}:
            log = self.run.ranks[rank]
            if self._issued(log) > self.state.seen_after[rank]:  # It has gone on since the look.
                log.threads = ()
                log.still = False
                log.queue = GpuQueue()
        self._drop_failures_after_the_end()
        self._decide_whether_faulty()
        return progressed

    def _drop_failures_after_the_end(self) -> None:
        """Forget the exceptions that were raised once the world was over.

        An exception that was on its way up while the rank destroyed its group, as in a `finally`
        block, was raised before that, and stays. So does any error of the backend's.
        """
        for rank in self.state.failed_after_leaving:
            log = self.run.ranks[rank]
            if log.failure is None or log.failure.is_peer_failure or log.pending_exception:
                continue
            if world_is_over(self.ledger):
                log.failure = None

    def _decide_whether_faulty(self) -> None:
        """Decide whether the ranks that have failed or died show a fault, or a cancellation.

        Whatever dies after the job was asked to end has been cancelled. Ending one rank also breaks
        its peers' connections, and their errors about that are no fault.
        """
        state = self.state
        failed = [log for log in self.run.ranks if log.failure or log.status is Status.DEAD]
        if state.is_signalled:
            state.is_cancelled |= bool(failed)
        elif state.is_cancelled:
            for log in failed:
                has_lost_a_peer = log.failure and log.failure.is_peer_failure
                state.has_fault |= not has_lost_a_peer
        else:
            state.has_fault = bool(failed)

    def _apply(self, log: RankLog, event: RankEvent) -> None:
        if isinstance(event, Note):
            self._apply_note(log, event)
            return
        if isinstance(event, StateReply):
            self.state.seen_after[log.rank] = self._issued(log)
        elif isinstance(event, Failed) and has_left(log):
            self.state.failed_after_leaving.add(log.rank)
        renumbered = forgetting.renumbered(event, self.state.numberings[log.rank])
        if renumbered is not None:
            super()._apply(log, renumbered)

    def _apply_note(self, log: RankLog, note: Note) -> None:
        match note:
            case Note(spool.BACKEND, backend):
                self.run.backend = backend
                self.state.has_joined = True
            case Note(spool.EXIT_CODE, code):
                self.state.exit_codes[log.rank] = code
            case Note(spool.INTERRUPTED):
                self.state.is_signalled = self.state.is_cancelled = True

    def _note_exit(self, log: RankLog, code: int) -> None:
        """Note that a rank's process has gone, which need not mean that it crashed.

        It may have left its world first, have stopped recording, or have been ended by SIGTERM. Any
        other exit is a death. A code that the rank announced itself is then preferred to `code`,
        which the watcher could only infer.
        """
        if log.status is Status.FINISHED:
            return
        has_announced_exit = log.rank in self.state.exit_codes
        exits_for_an_error = log.failure or (log.pending_exception and has_announced_exit)
        if has_left(log) and not exits_for_an_error:
            # It may be killed, or become another program, without any harm to its world.
            log.status = Status.FINISHED
            log.threads = ()
        elif code == STOPPED_RECORDING:
            self.state.has_lost_a_rank = True
        elif code == -signal.SIGTERM:
            self.state.is_cancelled = True
            log.threads = log.threads or self.dumped_threads(log.rank)
            log.still = False
        else:
            super()._note_exit(log, self.state.exit_codes.get(log.rank, code))
            if log.exit_code == UNEXPLAINED:
                log.exit_code = None

    def cut_short(self) -> None:
        """End the run where it stands, without the failures that only came from ending the job."""
        if self.state.has_fault and not self.state.has_lost_a_rank:
            self.run.ending = Ending.STOPPED
            return
        self.run.ending = Ending.UNDER_WAY
        for log in self.run.ranks:
            log.failure = None
            if log.status is Status.DEAD:
                log.status = Status.RUNNING
                log.exit_code = None

    def forget_if_due(self) -> None:
        """Forget old calls, if the logs have doubled since the last time.

        Forgetting goes through all records, so this keeps its cost for each record constant.
        """
        state = self.state
        keep = forgetting.calls_kept(self.run.size)
        if self._count_records() < 2 * max(state.records_kept, keep * self.run.size):
            return
        self.memory.ledger, numberings = forgetting.forget(self.ledger, keep)
        self.ledger = Ledger(self.run, self.memory.ledger)
        for rank, latest in enumerate(numberings):
            state.numberings[rank] = state.numberings[rank].then(latest)
        state.records_kept = self._count_records()
        if len(self._shared) > _MOST_SHARED:
            self._shared.clear()

    def _count_records(self) -> int:
        return sum(len(log.records) for log in self.run.ranks)
