"""Reports what a recorded process is doing, also while its other threads are blocked."""

from __future__ import annotations

from typing import Any

from ..._model.channel import Changed, Look, Seen
from ..._model.run import Role, Status, ThreadState
from .. import environment, stack_dumps
from ..exceptions import being_handled
from ..guard import guarding
from ..recorder import Recorder
from .progress import Progress
from .threads import ThreadInspector


class Monitor:
    """None of this syncs a device or adds a collective."""

    def __init__(self, recorder: Recorder, hints: environment.Hints) -> None:
        self._recorder, self._hints = recorder, hints
        self._threads = ThreadInspector(recorder)
        self._progress = Progress(
            recorder.records, recorder.groups, recorder.streams, recorder.graphs
        )

    # The supervisor waits for each of these three, so their last event is sent whatever happens.

    def report_start(self) -> None:
        with guarding(self._recorder.give_up):
            self._report(environment=environment.describe(self._hints))
        self._report(status=Status.RUNNING)

    def look(self, look: Look) -> None:
        stack_dumps.offer()
        seen = Seen(threads=(), still=False)
        with guarding(self._recorder.give_up):
            seen = self._look(look)
        self._recorder.events.send(seen)
        with guarding(self._recorder.give_up):
            self._progress.prepare_next_look(seen)

    def report_end(self) -> None:
        with guarding(self._recorder.give_up):
            self._recorder.lifetimes.finish()
            self._recorder.steps.report_count()
            self._recorder.units.report_unused()
            self._report_evidence()
            waiting = self._recorder.waiting
            self._report(
                unwaited=waiting.never_waited(),
                waited_at=dict(waiting.waited_at),
                written_early=set(waiting.written_early),
                synced=self._recorder.streams.synced(),
            )
        self._report(status=Status.FINISHED)

    def _look(self, look: Look) -> Seen:
        seen = self._progress.add_to(self._threads.look())
        if look.last:
            self._report(threads=seen.threads)  # At once, as what follows may block.
            self._recorder.report_earlier(being_handled())
            if self._waits_outside_the_model(seen.threads[0]):
                self._recorder.units.report_unused()
            self._report_evidence()
        return seen

    def _report(self, **fields: Any) -> None:
        self._recorder.events.send(Changed(fields))

    def _report_evidence(self) -> None:
        self._report(environment=environment.describe(self._hints))
        if not self._hints.on_gpu:
            return
        files = {}
        if log := environment.nccl_log():
            files["nccl.log"] = log
        if dump := self._progress.flight_recorder():
            files["flight_recorder.json"] = dump
        self._report(files=files, **self._progress.standing(dump)._asdict())

    def _waits_outside_the_model(self, thread: ThreadState) -> bool:
        records = (self._recorder.records[index] for index in thread.records)
        return thread.role is Role.WAITING and all(record.phase == "other" for record in records)
