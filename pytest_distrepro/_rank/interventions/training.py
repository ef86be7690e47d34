"""Records a rank's first training steps, and ends the rank after them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from ..._model.training import Guide
from ..._storage.arrays import ArrayFolder

if TYPE_CHECKING:
    from ..main import Rank

TOPIC = "training"  # Of the notes that carry a rank's `TrainingLog`. The latest has it all.


@dataclass(frozen=True)
class RecordTraining:
    folder: ArrayFolder
    guide: Guide
    steps: int | None = None  # By default, as many as the model's size allows.

    @contextmanager
    def applied_to(self, rank: Rank) -> Iterator[None]:
        from ..._record.tensors.recorder import TrainingRecorder  # It imports torch.

        report = partial(rank.note, TOPIC)
        records = rank.recorder.records
        recorder = TrainingRecorder(
            self.folder, self.steps, self.guide, records, report, rank.finish
        )
        try:
            with recorder.hooked():
                yield
        finally:
            report(recorder.log)
