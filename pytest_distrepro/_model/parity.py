"""What came of comparing a program's training on N ranks with its training on one."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple

from .records import Collective, Stack

Quantity = Literal["gradient", "update"]
QUANTITIES: tuple[Quantity, ...] = ("gradient", "update")
HUGE = 1e9  # Stands for infinity, which JSON cannot hold.


class Obstacle(StrEnum):
    """Why steps could not be compared."""

    NO_STEP = "no step"
    NO_VALUES = "no values"  # The world is simulated or weightless.
    ONLY_ONE_RANK = "only one rank"
    SEVERAL_NODES = "several nodes"
    RERUN_FAILED = "rerun failed"
    ONE_RANK_FAILED = "one rank failed"
    NO_GRADIENTS = "no gradients"
    OTHER_WEIGHTS = "other weights"
    OTHER_SAMPLES = "other samples"
    RANDOM_FORWARD = "random forward"


class Adjustment(StrEnum):
    """What was done to make both runs the same experiment, or was found about them."""

    NO_DROPOUT = "no dropout"
    FED_SAMPLES = "fed samples"
    FED_ARGUMENTS = "fed arguments"
    COPIED_START = "copied start"
    COPIED_STEPS = "copied steps"
    MEASURED_NOISE = "measured noise"
    ONLY_UPDATES = "only updates"
    BEFORE_CLIPPING = "before clipping"
    SAME_SAMPLES = "same samples"  # Every rank computed on the same samples.


class Difference(NamedTuple):
    """How the N ranks' gradient or update of one parameter differs from the one rank's."""

    error: float  # The length of the difference, as a share of the one rank's length.
    tolerance: float  # In the same unit.
    ratio: float  # Of the two lengths, the N ranks' to the one rank's.
    cosine: float

    @property
    def is_mismatch(self) -> bool:
        return self.error > self.tolerance

    @property
    def is_not_finite(self) -> bool:
        return self.error == HUGE

    @property
    def is_from_nothing(self) -> bool:
        """Return whether the one rank has only zeros."""
        return self.ratio == HUGE


@dataclass
class ComparedParameter:
    name: str
    size: int  # How many of its elements were compared.
    # For each step. None where there was nothing to compare.
    gradient: list[Difference | None]
    update: list[Difference | None]
    untied_from: str | None = None  # A name that shares its tensor on one rank, and not on N.

    def differences(self, quantity: Quantity) -> list[Difference | None]:
        return self.gradient if quantity == "gradient" else self.update


class StepLines(NamedTuple):
    """Where one of the N ranks made the gradients of a step, and used them."""

    rank: int
    backward: Stack
    calls: tuple[Collective, ...]
    step: Stack


class Mismatch(NamedTuple):
    step: int  # From 1.
    quantity: Quantity
    parameters: list[tuple[ComparedParameter, Difference]]


@dataclass
class Comparison:
    steps: int = 0  # How many were compared.
    # In the order in which their modules first ran.
    parameters: list[ComparedParameter] = field(default_factory=list)
    trained: int = 0  # Elements, on one rank.
    unpaired: list[str] = field(
        default_factory=list
    )  # Names that lack a counterpart, or part of it.
    noisy: list[str] = field(default_factory=list)  # Names whose noise would hide any fault.
    adjustments: list[Adjustment] = field(default_factory=list)
    obstacle: Obstacle | None = None  # It kept the next step from being compared.
    detail: str = ""  # What a rerun failed with.
    is_required: bool = False  # The program itself asked for the comparison.
    # The rest is of the first step that mismatches.
    lines: list[StepLines] = field(default_factory=list)
    losses_agree: bool | None = False  # None if they differ by no more than rounding might.
    has_batch_norm: bool = False
    rates: tuple[str, str] = ("", "")  # On N ranks, and on one.

    @property
    def compared(self) -> int:
        """Return how many elements were compared closely enough to show a fault."""
        noisy = set(self.noisy)
        return sum(each.size for each in self.parameters if each.name not in noisy)

    @property
    def is_passed_over(self) -> bool:
        """Return whether the program has no training to compare, and never claimed to have."""
        nothing_there = Obstacle.NO_STEP, Obstacle.NO_VALUES, Obstacle.ONLY_ONE_RANK
        return self.obstacle in nothing_there and not self.is_required

    def first_mismatch(self) -> Mismatch | None:
        """Return the earliest. Within a step, the gradients come before the update."""
        for step in range(self.steps):
            for quantity in QUANTITIES:
                found = []
                for parameter in self.parameters:
                    difference = parameter.differences(quantity)[step]
                    if difference and difference.is_mismatch:
                        found.append((parameter, difference))
                if found:
                    return Mismatch(step + 1, quantity, found)
        return None
