"""Tells how far the GPU has got with each NCCL call, from the answers that torch has had.

torch records an event after each call, and often one before it. Its watchdog polls those events,
every 0.1 s on ProcessGroupNCCL and every second on nccl2, and `cuda_log` keeps the answers:

    start event     not ready     ready
    end event                     not ready     not ready     ready
    the call is     unstarted     running       running       over

We poll no event ourselves, because torch may reuse or destroy one at any time. An answer has the
time at which CUDA gave it, so a watchdog that is late can cost a proof, and cannot cause one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .cuda_log import PollAnswers, Recording
from .streams import Launch


@dataclass(frozen=True)
class Polled:
    """What is known of one launch. The times are those of `time.monotonic`."""

    begun_by: float | None = None
    ended_by: float | None = None
    unended_at: float | None = None  # When it was last found unfinished, unless it has ended.
    is_unstarted: bool = False

    @property
    def ran_for(self) -> float:
        """For how many seconds it is known to have run without ending."""
        if self.begun_by is None or self.unended_at is None:
            return 0
        return self.unended_at - self.begun_by


class Polls:
    """Reads the answers about a rank's launches, for the length of one look."""

    def __init__(
        self,
        unended: Sequence[Launch],
        answers: Callable[[Recording], PollAnswers],
        records_start: Callable[[Launch], bool],
    ) -> None:
        """`unended` are the launches that no sync has seen end.

        `records_start` says whether a launch's first event comes before the call, and not after.
        """
        self._answers = answers
        self._records_start = records_start
        self._unended: dict[int, Launch] = {}  # By the index of each record.
        for launch in unended:
            self._unended.update(dict.fromkeys(launch.records, launch))

    def of(self, launch: Launch) -> Polled:
        """Return what is known of a launch.

        A start event says only that the call's stream has come to it. NCCL may still hold it behind
        a call on another stream, so it has begun only once all those before it have ended.
        """
        own = self._own(launch)
        if own.ended_by is not None or own.begun_by is None:
            return own
        begun_by = own.begun_by
        for index in self._unended.keys() & launch.behind:
            earlier = self._own(self._unended[index])
            if earlier.ended_by is None:
                is_held = earlier.unended_at is not None
                return Polled(unended_at=own.unended_at, is_unstarted=is_held)
            begun_by = max(begun_by, earlier.ended_by)
        return Polled(begun_by, unended_at=own.unended_at)

    def _own(self, launch: Launch) -> Polled:
        """Return what the launch's own events say. torch polls only some of those after a call."""
        answers = [self._answers(recording) for recording in launch.events]
        start = answers.pop(0) if self._records_start(launch) else PollAnswers()
        ready, unready = [], []  # When each of the end events was found so.
        for end in answers:
            if end.ready_by:
                ready.append(end.ready_by)
            elif end.unready_at:
                unready.append(end.unready_at)

        if ready and not unready:
            return Polled(begun_by=start.ready_by or min(ready), ended_by=max(ready))
        if start.unready_at and not start.ready_by:
            return Polled(unended_at=max([start.unready_at, *unready]), is_unstarted=True)
        return Polled(begun_by=start.ready_by, unended_at=max(unready, default=None))
