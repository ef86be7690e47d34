"""Holds what is known of a process's models, and reads them when it is told to."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from ..._model.records import Stack
from ..._model.replicas import THE_END, Moment, Snapshot
from ..._torch_private import replicas as private
from ..gpu import virtual_cards
from .finite import ReductionLog
from .model import Model, ParameterSet, RecordsPosition
from .registry import Registry
from .snapshots import SnapshotSender
from .traffic import TrafficCounter

if TYPE_CHECKING:
    from ..recorder import Recorder

# What is known of a model that no optimizer has been seen to step.
NO_FACTS = Snapshot("", Moment(0, 0, after_step=False), b"", stack=(), updater="unseen")

Due = list[tuple[ParameterSet, Moment]]  # The snapshots to take of one model.


class ModelReader:
    """What `StepWatcher` and `Lifetimes` share: the models, the counts and the queue of snapshots.

    Those two decide when a snapshot is due, and `look` takes it. On weightless GPUs, where large
    kernels are skipped, the reader is not `enabled` and no model is followed.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.enabled = not virtual_cards.are_weightless()
        self.recorder = recorder
        self.traffic = TrafficCounter(recorder.records)
        self.reductions = ReductionLog()
        self.registry = Registry(recorder.groups.of)
        self.sender = SnapshotSender(recorder.events, self.reductions)
        self.step_in_backward: Stack | None = None  # The first since a model was wrapped.
        self.lock = threading.RLock()
        self.process = os.getpid()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Hold the lock, and hide our ops from autograd and from the program's modes.

        The program's tensors may be touched only within this block.
        """
        with self.lock, private.unobserved():
            yield

    def position(self) -> RecordsPosition:
        self.traffic.update()
        return RecordsPosition(self.traffic.totals(), self.traffic.read, self.reductions.count)

    def is_in_flight(self, since: int) -> bool:
        """Return whether a call from this record on may still be writing to the parameters."""
        records = self.recorder.records
        for index in tuple(self.recorder.waiting.owed.ops):
            if since <= index < len(records) and records[index].op not in ("send", "barrier"):
                return True
        return False

    def look(self, model: Model, owner: Any, due: Due, facts: Snapshot, since: int = 0) -> None:
        """Take snapshots. Gradients count as reduced if that was from record `since` on."""
        if owner is None:
            return
        traffic = self.traffic.totals().since(model.began_at.traffic)
        facts = facts._replace(model_steps=model.steps, sync=model.sync, traffic=traffic)
        with self.reading():
            parameters = model.read(owner)
            for each, moment in due:
                reduced = self.traffic.last_backward.get(each.replica_set.group, -1) >= since
                frozen = model.frozen_in(each) if moment == THE_END else ()
                its_facts = facts._replace(moment=moment, reduced=reduced, frozen=frozen)
                self.sender.take(model, each, parameters, its_facts)
            self.sender.send_ready()


def is_capturing() -> bool:
    """Return whether a CUDA graph is being made. It would replay our kernels."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
