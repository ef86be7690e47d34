"""The rules for a run whose ranks were recorded. Dead jobs have theirs in `_postmortem.rules`.

A rule is a function that takes an `Analysis` and yields findings. It does not depend on the other
rules of its stage. Their order only decides which of several findings is reported first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import Enum, auto

from ..._model.findings import Finding
from ..analysis import Analysis
from . import (
    collective_mismatch,
    crossed_lines,
    group_clash,
    hang,
    nccl_hazard,
    no_training,
    not_checked,
    not_finite,
    p2p_mismatch,
    parity,
    rank_crash,
    rank_error,
    replica_divergence,
    stream_race,
    unused_parameter,
    unwaited_work,
    wrong_device,
)


class Stage(Enum):
    """When a rule is asked. The first stage that finds something has the root cause."""

    # These are asked while the ranks run. The earliest conflict counts.
    CONFLICT = auto()
    # Such a finding counts only if it explains every failure.
    CAUSE = auto()
    # A rank did not get to its end. All such findings count, also after a conflict.
    FAILURE = auto()
    # The ranks stand still. The first finding counts.
    HANG = auto()
    # A rank gave up on its peers. That is reported only if nothing explains it.
    SYMPTOM = auto()
    # Data may be wrong. That counts beside any other error, and explains a failed assertion.
    CORRUPTION = auto()
    # These are asked of a run that ended well. All findings count.
    WARNING = auto()
    # These are asked instead of the warnings, if the run still goes on or was cancelled.
    UNDER_WAY = auto()


RULES: tuple[tuple[Stage, Callable[[Analysis], Iterable[Finding]]], ...] = (
    (Stage.CONFLICT, wrong_device.find),
    (Stage.CONFLICT, group_clash.find),
    (Stage.CONFLICT, collective_mismatch.find),
    (Stage.CONFLICT, p2p_mismatch.find),
    (Stage.CAUSE, unused_parameter.find),
    (Stage.FAILURE, rank_crash.find),
    (Stage.FAILURE, rank_error.find),
    (Stage.HANG, hang.find),
    (Stage.SYMPTOM, rank_error.find_symptoms),
    (Stage.CORRUPTION, stream_race.find),
    (Stage.WARNING, not_checked.find),
    (Stage.WARNING, crossed_lines.find),
    (Stage.WARNING, replica_divergence.find),
    (Stage.WARNING, parity.find),
    (Stage.WARNING, not_finite.find),
    (Stage.WARNING, no_training.find),
    (Stage.WARNING, unwaited_work.find),
    (Stage.WARNING, nccl_hazard.find),
    (Stage.UNDER_WAY, replica_divergence.find),
    (Stage.UNDER_WAY, not_finite.find),
    (Stage.UNDER_WAY, no_training.find),
)
