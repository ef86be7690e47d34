"""Reports what a recorded process is doing, also while its other threads are blocked."""

from __future__ import annotations

import atexit
from pathlib import Path
from typing import Any

import torch.distributed as dist

from .._model.channel import Changed, EventWriter, Look
from .._model.run import Role, Status, ThreadState
from .._readers.dumps.unfinished import first_unfinished
from .._torch_private import recording as private
from . import environment, hooks
from .recorder import Recorder
from .threads import ThreadInspector


def attach(events: Path) -> Monitor:
    """Record this process from now until it exits, whoever started it.

    The file gets its events, and its `Identity` once it joins a world. Any thread may call the
    monitor's `look`, to add what the other threads are doing.
    """
    recorder = Recorder(EventWriter(events))
    hooks.attach(recorder)
    if dist.is_initialized():
        recorder.groups.adopt_default()
    monitor = Monitor(recorder, environment.Hints())
    monitor.report_start()
    atexit.register(monitor.report_end)
    return monitor


class Monitor:
    """None of this syncs a device or adds a collective."""

    def __init__(self, recorder: Recorder, hints: environment.Hints) -> None:
        self._recorder, self._hints = recorder, hints
        self._threads = ThreadInspector(recorder)

    def report_start(self) -> None:
        self._report(status=Status.RUNNING, environment=environment.describe(self._hints))

    def look(self, look: Look) -> None:
        seen = self._threads.look()
        if look.last:
            if self._waits_outside_the_model(seen.threads[0]):
                self._recorder.units.report_unused()
            self._report_evidence()
        self._recorder.events.send(seen)

    def report_end(self) -> None:
        self._recorder.steps.finish()
        self._recorder.units.report_unused()
        self._report_evidence()
        self._report(status=Status.FINISHED, unwaited=self._recorder.waiting.never_waited())

    def _report(self, **fields: Any) -> None:
        self._recorder.events.send(Changed(fields))

    def _report_evidence(self) -> None:
        self._report(environment=environment.describe(self._hints))
        if not self._hints.on_gpu:
            return
        records, files = list(self._recorder.records), {}
        if log := environment.nccl_log():
            files["nccl.log"] = log
        if dump := private.nccl_flight_recorder():
            files["flight_recorder.json"] = dump
            groups = self._recorder.groups.names()
            self._report(unfinished=first_unfinished(dump.encode(), records, groups))
        self._report(files=files)

    def _waits_outside_the_model(self, thread: ThreadState) -> bool:
        records = (self._recorder.records[index] for index in thread.records)
        return thread.role is Role.WAITING and all(record.phase == "other" for record in records)
