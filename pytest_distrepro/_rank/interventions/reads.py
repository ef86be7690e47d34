"""The intervention of an exploration: it logs a rank's reads, and changes some of them."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from ..._model.reads import TOPIC, Change
from ..._model.records import Collective

if TYPE_CHECKING:
    from ..._record.reads.log import ReadLog
    from ..._record.reads.tensors import TensorTracker
    from ..main import Rank


@dataclass(frozen=True)
class LoggedReads:
    """It cannot be undone, so it needs a world with `scratch`, whose ranks are never reused."""

    changes: tuple[Change, ...] = ()
    with_lines: bool = False  # Also log each line of the user's code, which is slower.
    most_calls: float = math.inf  # A change may keep a loop from ever ending. This ends the rank.

    @contextmanager
    def applied_to(self, rank: Rank) -> Iterator[None]:
        from ..._record.reads.files import hook_files
        from ..._record.reads.log import ReadLog
        from ..._record.reads.patching import Patches
        from ..._record.reads.signals import Signals
        from ..._record.reads.surroundings import hook_surroundings
        from ..._record.reads.tensors import TensorTracker
        from ..._torch_private.reads import switch_off_compilation

        own = [change for change in self.changes if rank.world.rank in change.ranks]
        log = ReadLog(rank.recorder.sites, own, partial(rank.note, TOPIC))
        patches = Patches(log)
        hook_surroundings(log, patches)
        hook_files(log, patches)
        tracker = TensorTracker(log, Signals(log, patches), rank.world.rank)
        patches.rebind_imported_names()
        rank.recorder.interventions.append(_CallObserver(log, tracker, self.most_calls))
        switch_off_compilation()  # Compiled code would hide its operators.
        if self.with_lines:
            log.trace_lines()
        try:
            with tracker.mode():
                yield
        finally:
            log.close()


@dataclass
class _CallObserver:
    """Tells the log and the tracker of each call that the recorder sees."""

    log: ReadLog
    tracker: TensorTracker
    most_calls: float

    def before_joining(self, record: Collective) -> bool:
        self.tracker.note_call(record)
        self.log.note_call()
        if self.log.calls > self.most_calls:
            os._exit(1)
        return False

    def stall(self, index: int) -> NoReturn:
        raise AssertionError("it never asks for a stall")

    def after_issuing(self) -> None:
        pass
