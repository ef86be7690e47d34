"""The builder, for a world that may run for weeks and whose ranks come and go by themselves."""

from __future__ import annotations

import signal
from dataclasses import dataclass, field

from .._analysis.leaving import has_left, world_is_over
from .._analysis.ledger import Ledger
from .._analysis.replicas import ReplicaLedger
from .._attach import spool
from .._model.channel import Changed, Chunk, Event, EventReader, Note, Seen
from .._model.records import Collective
from .._model.run import Ending, GpuQueue, RankLog, Run, Status
from .._storage.schemas import Load
from .._supervise.builder import BuilderMemory, RunBuilder
from . import forgetting
from .messages import STOPPED_RECORDING, UNEXPLAINED

_MOST_SHARED = 100_000  # Distinct records, stacks and names.


@dataclass
class BuilderState:
    """All that a builder needs to go on where another has left off."""

    run: Run
    numberings: list[forgetting.Numbering]
    definitions: list[dict[int, Collective]]
    partial_events: list[bytearray]
    seen_after: list[int]  # How many records each rank had issued when it was last looked at.
    exit_codes: dict[int, int] = field(default_factory=dict)  # Those that ranks have announced.
    kept: int = 0  # Records, after the last forgetting.
    joined: bool = False  # Some rank has got through `init_process_group`.
    signalled: bool = False  # The job has been asked to end.
    cancelled: bool = False  # A rank has been ended from outside.
    troubled: bool = False  # A rank had failed or died before either.
    lost: bool = False  # A rank no longer records.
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
    def __init__(self, state: BuilderState, load: Load) -> None:
        super().__init__(state.run, print, state.memory)
        self.state = state
        self._shared: dict[object, object] = {}
        self._readers = [
            EventReader(self._shared, load, defined, partial)
            for defined, partial in zip(state.definitions, state.partial_events, strict=True)
        ]

    @property
    def records_held(self) -> int:
        return sum(len(log.records) for log in self.run.ranks)

    @property
    def steps_taken(self) -> int:
        """It grows when a rank gets anywhere, and not when one is only looked at."""
        return sum(self._issued(log) + len(log.meetings) + log.over for log in self.run.ranks)

    def take(self, chunks: list[Chunk]) -> bool:
        if not chunks:
            return False
        progressed = super().take(chunks)
        for rank in {chunk.rank for chunk in chunks}:
            log = self.run.ranks[rank]
            if self._issued(log) > self.state.seen_after[rank]:  # It has gone on since the look.
                log.threads, log.still, log.queue = (), False, GpuQueue()
        self._drop_failures_after_the_end()
        self._weigh_troubles()
        return progressed

    def _drop_failures_after_the_end(self) -> None:
        """An exception is none of the world's business if it was raised once the world was over.

        One that was on its way up while the rank destroyed its group, as in a
        `finally` block, was raised before. So was any error of the backend's.
        """
        for rank in self.state.failed_after_leaving:
            log = self.run.ranks[rank]
            is_unrelated = log.failure and not log.failure.gave_up and not log.earlier
            if is_unrelated and world_is_over(self.ledger):
                log.failure = None

    def _issued(self, log: RankLog) -> int:
        numbering = self.state.numberings[log.rank]
        return numbering.horizon - len(numbering.kept) + len(log.records)

    def _weigh_troubles(self) -> None:
        """Ending one rank breaks its peers' connections, and their errors are then no fault."""
        state, logs = self.state, self.run.ranks
        troubled = [log for log in logs if log.failure or log.status is Status.DEAD]
        if state.signalled:
            state.cancelled |= bool(troubled)
        elif state.cancelled:
            state.troubled |= any(not (log.failure and log.failure.gave_up) for log in troubled)
        else:
            state.troubled = bool(troubled)

    def _apply(self, log: RankLog, event: Event) -> None:
        if isinstance(event, Seen):
            self.state.seen_after[log.rank] = self._issued(log)
        elif isinstance(event, Changed) and "failure" in event.fields and has_left(log):
            self.state.failed_after_leaving.add(log.rank)
        match event:
            case Note(spool.BACKEND, backend):
                self.run.backend, self.state.joined = backend, True
            case Note(spool.EXIT_CODE, code):
                self.state.exit_codes[log.rank] = code
            case Note(spool.INTERRUPTED):
                self.state.signalled = self.state.cancelled = True
            case Note():
                pass
            case _:
                known = forgetting.translated(event, self.state.numberings[log.rank])
                if known is not None:
                    super()._apply(log, known)

    def _note_exit(self, log: RankLog, code: int) -> None:
        if log.status is Status.FINISHED:
            return
        exits_for_an_error = log.failure or (log.earlier and log.rank in self.state.exit_codes)
        if has_left(log) and not exits_for_an_error:
            # It may be killed, or become another program, without any harm to its world.
            log.status, log.threads = Status.FINISHED, ()
        elif code == STOPPED_RECORDING:
            self.state.lost = True
        elif code == -signal.SIGTERM:
            self.state.cancelled = True
            log.threads, log.still = log.threads or self.dumped_threads(log.rank), False
        else:
            super()._note_exit(log, self.state.exit_codes.get(log.rank, code))
            if log.exit_code == UNEXPLAINED:
                log.exit_code = None

    def cut_short(self) -> None:
        """End the run where it stands, less the failures that only came from ending the job."""
        if self.state.troubled and not self.state.lost:
            self.run.ending = Ending.STOPPED
            return
        self.run.ending = Ending.UNDER_WAY
        for log in self.run.ranks:
            log.failure = None
            if log.status is Status.DEAD:
                log.status, log.exit_code = Status.RUNNING, None

    def forget_if_due(self) -> None:
        """Not before the logs have doubled, so that each record costs the same."""
        state, keep = self.state, forgetting.calls_kept(self.run.size)
        if self.records_held < 2 * max(state.kept, keep * self.run.size):
            return
        self.memory.ledger, latest = forgetting.forget(self.ledger, keep)
        self.ledger = Ledger(self.run, self.memory.ledger)
        state.numberings = list(map(forgetting.Numbering.then, state.numberings, latest))
        state.kept = self.records_held
        if len(self._shared) > _MOST_SHARED:
            self._shared.clear()
