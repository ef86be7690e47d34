"""Reports what a recorded process is doing, also while its other threads are blocked."""

from __future__ import annotations

from ..._model.channel import (
    EnvironmentRead,
    FilesCollected,
    Finished,
    PeakMeasured,
    RankEvent,
    Started,
    StateReply,
    StateRequest,
    ThreadsSeen,
    WaitsListed,
)
from ..._model.run import Role, ThreadState
from .. import environment, stack_dumps
from ..exceptions import being_handled
from ..gpu import virtual_cards
from ..guard import guarding
from ..recorder import Recorder
from .progress import GpuProgress, record_at
from .threads import ThreadInspector


class Monitor:
    """Tells the supervisor that the rank has started, where it stands, and how it ended.

    None of this syncs a device or adds a collective. The supervisor waits for the last event of
    each of the three reports, so that event is sent even if the recorder fails on the way.
    """

    def __init__(self, recorder: Recorder, hints: environment.Hints) -> None:
        self._recorder = recorder
        self._hints = hints
        self._threads = ThreadInspector(recorder)
        self._progress = GpuProgress(
            recorder.records, recorder.groups, recorder.streams, recorder.graphs
        )

    def report_start(self) -> None:
        described: dict[str, str] = {}
        with guarding(self._recorder.give_up):
            described = environment.describe(self._hints)
        self._send(Started(described))

    def look(self, look: StateRequest) -> None:
        """Answer a request for the rank's state. The last request also gets all other evidence."""
        stack_dumps.offer()
        seen = StateReply(threads=(), still=False)
        with guarding(self._recorder.give_up):
            seen = self._look(look)
        self._recorder.events.send(seen)
        with guarding(self._recorder.give_up):
            self._progress.prepare_next_look(seen)

    def report_end(self) -> None:
        """Send what can be known only once the program is over, such as the unwaited calls."""
        with guarding(self._recorder.give_up):
            self._recorder.lifetimes.finish()
            self._recorder.steps.report_count()
            self._recorder.units.report_unused()
            self._report_evidence()
            waiting = self._recorder.waiting
            waits = WaitsListed(
                unwaited=waiting.never_waited(),
                waited_at=dict(waiting.owed.waited_at),
                written_early=frozenset(waiting.owed.written_early),
                synced=self._recorder.streams.synced(),
            )
            self._send(waits)
        self._send(Finished())

    def _look(self, look: StateRequest) -> StateReply:
        seen = self._progress.add_to(self._threads.look())
        if look.last:
            self._send(ThreadsSeen(seen.threads))  # At once, as what follows may block.
            self._recorder.report_earlier(being_handled())
            if self._waits_outside_the_model(seen.threads[0]):
                self._recorder.units.report_unused()
            self._report_evidence()
        return seen

    def _send(self, event: RankEvent) -> None:
        self._recorder.events.send(event)

    def _report_evidence(self) -> None:
        """Send the environment, and on GPUs NCCL's log, torch's dump and the unfinished calls."""
        self._send(EnvironmentRead(environment.describe(self._hints)))
        if (peak := virtual_cards.peak_bytes()) is not None:
            self._send(PeakMeasured(peak))
        if not self._hints.on_gpu:
            return
        files = {}
        if log := environment.nccl_log():
            files["nccl.log"] = log
        if dump := self._progress.flight_recorder():
            files["flight_recorder.json"] = dump
        self._send(self._progress.standing(dump))
        self._send(FilesCollected(files))

    def _waits_outside_the_model(self, thread: ThreadState) -> bool:
        """Return whether a thread waits in a call that is part of no forward or backward pass.

        Only then can a parameter that has no gradient yet be called unused.
        """
        if thread.role is not Role.WAITING:
            return False
        records = self._recorder.records
        return all(record_at(records, index).phase == "other" for index in thread.records)
