"""Says when a world is over although its processes go on, as when rank 0 exports the model."""

from __future__ import annotations

from .._model.records import CPU_LANE, Meeting
from .._model.run import RankLog, Role, ThreadState
from .ledger import Ledger

# A thread in one of these is still destroying its world, or is making one that has no record yet.
_GROUP_FILES = ("torch/distributed/distributed_c10d.py", "torch/distributed/rendezvous.py")


def has_left(log: RankLog) -> bool:
    """Return whether the rank has destroyed its default group, and has not used another since."""
    latest = _latest_init(log)
    if latest is None or latest.name not in log.destroyed:
        return False
    return not log.records or log.records[-1].group.removesuffix(CPU_LANE) in log.destroyed


def _latest_init(log: RankLog) -> Meeting | None:
    for meeting in reversed(log.meetings):
        if meeting.call == "init_process_group":
            return meeting
    return None


def world_is_over(ledger: Ledger) -> bool:
    """Return whether every rank has ended or left, and none is waiting for another."""
    running = [log for log in ledger.run.ranks if not log.over]
    if not all(map(has_left, running)):
        return False
    for log in running:
        if any(map(_is_in_a_call, log.threads)):
            return False
    # An unmatched call can hold a rank inside `destroy_process_group`. Only the rank's
    # threads can rule that out.
    return all(log.threads for log in running) or not ledger.has_loose_ends()


def _is_in_a_call(thread: ThreadState) -> bool:
    if thread.role is Role.WAITING and thread.resource is None:
        return True
    return any(frame.file.endswith(_GROUP_FILES) for frame in thread.inside)
