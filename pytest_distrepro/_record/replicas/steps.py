"""Decides which optimizer steps get a snapshot of their models.

These snapshots say when and why replicas parted, and whether the program brings them together:

- One after each of a model's first `EARLY_STEPS` steps, and later after one step in so many. Which
  ones is a function of the `Moment`, so all members choose alike without a word between them.
- One before its first step, which tells a bad start from a bad step.
- One before a step that follows calls of the program's own, which may have averaged the model.
"""

from __future__ import annotations

import sys
import threading
import weakref
import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from ..._model.channel import StepsCounted
from ..._model.replicas import EARLY_STEPS, Moment, Standing, Updater
from ..._torch_private import replicas as private
from ..._torch_private.recording import in_backward_task
from ..stacks import frames_of, user_stack
from .model import Model, ParameterSet
from .reader import NO_FACTS, ModelReader, is_capturing
from .registry import Trained
from .settings import settings_of


@dataclass
class _OptimizerProgress:
    """What is known of one optimizer."""

    records: int  # How many there were at the end of its last step.
    begun: int = 0  # How many there were when the step under way began.
    steps: int = 0
    moved: int = 0  # The elements in the program's own calls, by the end of its last step.
    exchanges: Counter[int] = field(default_factory=Counter)  # By their order of magnitude.
    trained: Trained = field(default_factory=lambda: Trained([], [], is_final=False))
    trained_as_of: object = None


class _StepNesting(threading.local):
    depth = 0  # Of optimizer steps within steps, as in ZeRO. Only the outermost counts.


class StepWatcher:
    """Counts each optimizer's steps, and asks for the snapshots that are due around them.

    `before_step` and `after_step` run at every step of the program. So an optimizer's models are
    remembered, and looked up again only if the registry or its parameter groups have changed, or if
    one of the models had yet to begin.
    """

    def __init__(self, reader: ModelReader) -> None:
        self._reader = reader
        self._traffic = reader.traffic
        self._progress: weakref.WeakKeyDictionary[Any, _OptimizerProgress] = (
            weakref.WeakKeyDictionary()
        )
        self._steps = 0
        self._last_step_at = reader.position()
        self._thread = _StepNesting()

    def before_step(self, optimizer: Any) -> None:
        thread = self._thread
        if thread.depth:  # This is an inner step, or the last one raised.
            frames = frames_of(sys._getframe())
            thread.depth = sum(frame.f_code is private.OPTIMIZER_STEP for frame in frames)
        else:
            thread.depth = 1
        if thread.depth > 1 or not self._is_watching():
            return
        with self._reader.lock:
            self._traffic.update()
            progress = self._progress_of(optimizer)
            progress.begun = self._traffic.read
            moved = self._traffic.moved - progress.moved if progress.steps else 0
            is_unusual = moved > 0 and _is_unusual(moved, progress.exchanges)
            for model in (*progress.trained.held, *progress.trained.copied):
                due = []
                for each in model.sets:
                    is_shared = each.replica_set.standing is not Standing.UNSHARED
                    may_be_averaged = moved > 0 and is_shared and (is_unusual or each.is_fresh)
                    if may_be_averaged or not each.snapshots:
                        due.append((each, self._moment(each, after_step=False)))
                if due and not self._reader.is_in_flight(progress.records):
                    facts = NO_FACTS._replace(step=progress.steps + 1)
                    self._reader.look(model, model.owner(), due, facts)

    def after_step(self, optimizer: Any) -> None:
        thread = self._thread
        thread.depth = max(thread.depth - 1, 0)
        if thread.depth or not self._is_watching():
            return
        with self._reader.lock:
            progress = self._progress.get(optimizer) or self._progress_of(optimizer)
            self._last_step_at = self._reader.position()
            progress.steps += 1
            self._steps += 1
            for model in progress.trained.held:
                self._count_step(model, optimizer, progress, "optimizer")
            for model in progress.trained.copied:
                self._count_step(model, optimizer, progress, "copies")
            progress.records, progress.moved = self._traffic.read, self._traffic.moved
            self._reader.sender.send_ready()

    def report_count(self) -> None:
        self._reader.recorder.events.send(StepsCounted(self._steps))

    def _is_watching(self) -> bool:
        """Return whether the step under way is to be counted.

        One within a backward pass is not, because there the parameters are stepped one by one. Only
        the stack of the first such step is kept.
        """
        reader = self._reader
        if not reader.enabled or not dist.is_initialized():
            return False
        if in_backward_task() != -1:
            if reader.step_in_backward is None:
                reader.step_in_backward = user_stack(sys._getframe())
            return False
        return not is_capturing()

    def _progress_of(self, optimizer: Any) -> _OptimizerProgress:
        """Return what is known of an optimizer, with its models brought up to date."""
        registry = self._reader.registry
        progress = self._progress.get(optimizer)
        if progress is None:
            progress = self._progress[optimizer] = _OptimizerProgress(self._last_step_at.records)
        contents = []
        for group in optimizer.param_groups:
            tensors = group["params"]
            contents.append((len(tensors), id(tensors[0])) if tensors else None)
        if progress.trained.is_final and progress.trained_as_of == (registry.changes, contents):
            return progress
        with self._reader.reading():
            progress.trained = registry.trained_by(optimizer, self._last_step_at)
            progress.trained_as_of = registry.changes, contents
            for model in (*progress.trained.held, *progress.trained.copied):
                model.optimizers.add(optimizer)
                if not model.steps:  # What was frozen before the first step was never trained.
                    model.needed_gradient.clear()
                if (owner := model.owner()) is not None:
                    model.read(owner)
        return progress

    def _count_step(
        self, model: Model, optimizer: Any, progress: _OptimizerProgress, by: Updater
    ) -> None:
        reader = self._reader
        model.steps += 1
        model.marks.append((progress.steps, reader.reductions.count))
        due = []
        for each in model.sets:
            moment = self._moment(each, after_step=True)
            each.is_fresh = model.steps <= EARLY_STEPS or _is_chosen(moment, len(model.optimizers))
            if each.is_fresh:
                due.append((each, moment))
        if not due or reader.is_in_flight(progress.begun):
            return
        if (sync := model.declaration.sync()) != "always":
            model.sync = sync
        settings = settings_of(optimizer)
        model.latest_step = NO_FACTS._replace(
            step=progress.steps,
            stack=reader.recorder.sites.at(sys._getframe()).stack,
            rates=settings.rates,
            settings=settings.digest,
            has_rate=settings.has_rate,
            updater=by,
        )
        model.stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        reader.look(model, model.owner(), due, model.latest_step, since=progress.records)

    def _moment(self, of: ParameterSet, *, after_step: bool) -> Moment:
        return of.moment(self._traffic.collectives[of.replica_set.group], after_step=after_step)


def _is_chosen(moment: Moment, optimizers: int) -> bool:
    """Choose one moment in many. A hash does it, since a count could fall in step with a loop."""
    number = moment.collectives * 1_000_003 + moment.steps
    return zlib.crc32(number.to_bytes(16)) % (EARLY_STEPS * max(optimizers, 1)) == 0


def _is_unusual(moved: int, exchanges: Counter[int]) -> bool:
    """Count an exchange, and return whether it is one of the first of its size, or one in many.

    Sizes are counted apart so that metrics in every step do not hide a rare averaging.
    """
    magnitude = moved.bit_length()
    exchanges[magnitude] += 1
    return exchanges[magnitude] <= EARLY_STEPS or exchanges[magnitude] % EARLY_STEPS == 0
