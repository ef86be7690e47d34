"""Every rule, in the order in which they are asked.

A rule is a function that takes a `Case` and yields findings. It may assume that no rule above it
in its stage has found the cause.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import Enum, auto

from ..._model.findings import Finding
from ..case import Case
from . import (
    broken_link,
    broken_transfer,
    collective_mismatch,
    crossed_devices,
    failed_start,
    first_cause,
    group_clash,
    held_resource,
    last_words,
    late_arrival,
    late_rank,
    left_behind,
    lost_peer,
    missed_meeting,
    missed_transfer,
    missing_rank,
    named_absent,
    nccl_hazard,
    not_checked,
    p2p_mismatch,
    queued_behind,
    rank_crash,
    rank_error,
    replica_divergence,
    reported_mismatch,
    root_of_waits,
    silent_ranks,
    stream_race,
    stuck_outside,
    stuck_watchdog,
    transport_stall,
    unconnected,
    undecided,
    unlisted_members,
    unused_parameter,
    unwaited_work,
    wait_cycle,
    whereabouts,
    wrong_device,
)


class Stage(Enum):
    """The first stage that finds something has the root cause."""

    CONFLICT = auto()  # Asked while the ranks run. The earliest conflict counts.
    CAUSE = auto()  # Counts if it explains every failure.
    FAILURE = auto()  # A rank did not get to its end. All count, also after a conflict.
    HANG = auto()  # The first finding counts.
    SYMPTOM = auto()  # A failure that is reported only if nothing explains it.
    CORRUPTION = auto()  # Counts beside any other error, and explains a failed assertion.
    WARNING = auto()  # Asked of a run that ended well. All count.


RULES: tuple[tuple[Stage, Callable[[Case], Iterable[Finding]]], ...] = (
    (Stage.CONFLICT, wrong_device.find),
    (Stage.CONFLICT, group_clash.find),
    (Stage.CONFLICT, collective_mismatch.find),
    (Stage.CONFLICT, p2p_mismatch.find),
    (Stage.CAUSE, unused_parameter.find),
    (Stage.FAILURE, rank_crash.find),
    (Stage.FAILURE, rank_error.find),
    (Stage.FAILURE, first_cause.find),
    (Stage.FAILURE, reported_mismatch.find),
    (Stage.HANG, broken_link.find),
    (Stage.HANG, named_absent.find),
    (Stage.HANG, stuck_watchdog.find),
    (Stage.HANG, root_of_waits.find),
    (Stage.HANG, silent_ranks.find),
    (Stage.HANG, held_resource.find),
    (Stage.HANG, broken_transfer.find),
    (Stage.HANG, crossed_devices.find),
    (Stage.HANG, unconnected.find),
    (Stage.HANG, wait_cycle.find),
    (Stage.HANG, late_rank.find),
    (Stage.HANG, missed_meeting.find),
    (Stage.HANG, missed_transfer.find),
    (Stage.HANG, missing_rank.find),
    (Stage.HANG, failed_start.find),
    (Stage.HANG, whereabouts.find),
    (Stage.HANG, lost_peer.find),
    (Stage.HANG, queued_behind.find),
    (Stage.HANG, unlisted_members.find),
    (Stage.HANG, left_behind.find),
    (Stage.HANG, late_arrival.find),
    (Stage.HANG, transport_stall.find),
    (Stage.HANG, undecided.find),
    (Stage.HANG, stuck_outside.find),
    (Stage.SYMPTOM, rank_error.find_symptoms),
    (Stage.SYMPTOM, last_words.find),
    (Stage.CORRUPTION, stream_race.find),
    (Stage.WARNING, not_checked.find),
    (Stage.WARNING, replica_divergence.find),
    (Stage.WARNING, unwaited_work.find),
    (Stage.WARNING, nccl_hazard.find),
)
