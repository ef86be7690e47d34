"""The builder, for a world that may run for weeks and whose ranks come and go by themselves."""

from __future__ import annotations

import signal
from dataclasses import dataclass, field

from ..._analysis.ledger import Ledger
from ..._attach import spool
from ..._model.channel import Chunk, Event, EventReader, Note, Seen
from ..._model.records import Collective
from ..._model.run import Ending, GpuQueue, RankLog, Run, Status
from .. import forgetting
from ..builder import RunBuilder
from .messages import STOPPED_RECORDING, UNEXPLAINED, load

_MOST_SHARED = 100_000  # Distinct records, stacks and names.


@dataclass
class BuildState:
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

    @classmethod
    def at_start(cls, run: Run) -> BuildState:
        return cls(
            run,
            numberings=[forgetting.Numbering() for _ in run.ranks],
            definitions=[{} for _ in run.ranks],
            partial_events=[bytearray() for _ in run.ranks],
            seen_after=[0] * run.size,
        )


class JobBuilder(RunBuilder):
    def __init__(self, progress: BuildState) -> None:
        super().__init__(progress.run, echo=print)
        self.progress = progress
        self._shared: dict[object, object] = {}
        self._readers = [
            EventReader(self._shared, load, defined, partial)
            for defined, partial in zip(progress.definitions, progress.partial_events, strict=True)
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
            if self._issued(log) > self.progress.seen_after[rank]:  # It has gone on since the look.
                log.threads, log.still, log.queue = (), False, GpuQueue()
        self._weigh_troubles()
        return progressed

    def _issued(self, log: RankLog) -> int:
        numbering = self.progress.numberings[log.rank]
        return numbering.horizon - len(numbering.kept) + len(log.records)

    def _weigh_troubles(self) -> None:
        """Ending one rank breaks its peers' connections, and their errors are then no fault."""
        progress, logs = self.progress, self.run.ranks
        troubled = [log for log in logs if log.failure or log.status is Status.DEAD]
        if progress.signalled:
            progress.cancelled |= bool(troubled)
        elif progress.cancelled:
            progress.troubled |= any(not (log.failure and log.failure.gave_up) for log in troubled)
        else:
            progress.troubled = bool(troubled)

    def _apply(self, log: RankLog, event: Event) -> None:
        if isinstance(event, Seen):
            self.progress.seen_after[log.rank] = self._issued(log)
        match event:
            case Note(spool.BACKEND, backend):
                self.run.backend, self.progress.joined = backend, True
            case Note(spool.EXIT_CODE, code):
                self.progress.exit_codes[log.rank] = code
            case Note(spool.INTERRUPTED):
                self.progress.signalled = self.progress.cancelled = True
            case Note():
                pass
            case _:
                known = forgetting.translated(event, self.progress.numberings[log.rank])
                if known is not None:
                    super()._apply(log, known)

    def _note_exit(self, log: RankLog, code: int) -> None:
        if log.status is Status.FINISHED:
            return
        if code == STOPPED_RECORDING:
            self.progress.lost = True
        elif code == -signal.SIGTERM:
            self.progress.cancelled = True
            log.threads, log.still = log.threads or self.dumped_threads(log.rank), False
        else:
            super()._note_exit(log, self.progress.exit_codes.get(log.rank, code))
            if log.exit_code == UNEXPLAINED:
                log.exit_code = None

    def cut_short(self) -> None:
        """End the run where it stands, less the failures that only came from ending the job."""
        if self.progress.troubled and not self.progress.lost:
            self.run.ending = Ending.STOPPED
            return
        self.run.ending = Ending.UNDER_WAY
        for log in self.run.ranks:
            log.failure = None
            if log.status is Status.DEAD:
                log.status, log.exit_code = Status.RUNNING, None

    def forget_if_due(self) -> None:
        """Not before the logs have doubled, so that each record costs the same."""
        progress, keep = self.progress, forgetting.calls_kept(self.run.size)
        if self.records_held < 2 * max(progress.kept, keep * self.run.size):
            return
        self.memory.ledger, latest = forgetting.forget(self.ledger, keep)
        self.ledger = Ledger(self.run, self.memory.ledger)
        progress.numberings = list(map(forgetting.Numbering.then, progress.numberings, latest))
        progress.kept = self.records_held
        if len(self._shared) > _MOST_SHARED:
            self._shared.clear()
