"""What a rank records of its first training steps, so that two runs can be compared.

Values are not held here. Each array is a file in a folder that all ranks share, and these records
have only its name. Equal arrays have equal names.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from .records import Collective, Stack

Array = NDArray[Any]  # Always flat.
Load = Callable[[str], Array]  # Returns the array of that name.
Line = tuple[str, int]  # A file and a line in it.


@dataclass(frozen=True)
class Box:
    """Some elements of a flat array: a range in each dimension, once it is given this shape."""

    shape: tuple[int, ...]
    ranges: tuple[tuple[int, int], ...]

    @classmethod
    def between(cls, start: int, stop: int, total: int) -> Box:
        return cls((total,), ((start, stop),))

    @classmethod
    def whole(cls, total: int) -> Box:
        return cls.between(0, total, total)

    @property
    def size(self) -> int:
        return math.prod(stop - start for start, stop in self.ranges)

    def view(self, array: Array) -> Array:
        """Return the elements in the box's own shape, without copying them."""
        # The ellipsis keeps a scalar's view an array.
        index: Any = *(slice(start, stop) for start, stop in self.ranges), ...
        view: Array = array.reshape(self.shape)[index]
        return view

    def take(self, array: Array) -> Array:
        return self.view(array).reshape(-1)

    def put(self, array: Array, values: Array) -> None:
        view = self.view(array)
        view[...] = values.reshape(view.shape)


@dataclass(frozen=True, eq=False)
class Scatter:
    """Some elements of a flat array, listed one by one."""

    indices: Array

    @property
    def size(self) -> int:
        return len(self.indices)

    def take(self, array: Array) -> Array:
        return array[self.indices]

    def put(self, array: Array, values: Array) -> None:
        array[self.indices] = values


Region = Box | Scatter


@dataclass(frozen=True)
class Part:
    """What one rank holds of one parameter."""

    number: int  # Counts the rank's parts. Two runs on the same number of ranks count alike.
    names: tuple[str, ...]  # A tied parameter has several.
    shape: tuple[int, ...]  # Of the whole parameter if `box` is known, and otherwise of this part.
    box: Box | None  # Where it lies in the whole, if DTensor, FSDP or DeepSpeed says so.
    size: int
    start: str | None  # Its values before its first step. None if they cannot be read.
    constant: float | None  # The value that all its elements start with, if there is one.
    rounding: float  # The relative error of storing one of its values.
    needs_gradient: bool
    position: int | None  # When its module first returned, among all modules.


class Summand(NamedTuple):
    """A gradient that is placed otherwise than its parameter, such as a partial sum.

    The whole gradient is the sum, over `ranks`, of each one's array times its weight, in its box.
    """

    array: str
    box: Box
    weight: float
    ranks: tuple[int, ...]


class Update(NamedTuple):
    """What an optimizer step saw of one part, and what it made of it."""

    before: str
    gradient: str | Summand | None
    after: str
    is_reduced_later: bool = False  # The optimizer reduces the gradients itself, within its step.
    clipped_from: float = 1  # How many times as long the gradient was before it was clipped.

    @property
    def is_idle(self) -> bool:
        return self.gradient is None and self.before == self.after


@dataclass
class TrainingStep:
    """One turn of the training loop, in which each part is stepped at most once.

    It may take several optimizers, as with one for each parameter or for each of two networks.
    """

    updates: dict[int, Update] = field(default_factory=dict)  # By the part's number.
    # What the outermost modules were called with, by the module's and the argument's number.
    # Each array comes with the length of its rows.
    inputs: dict[tuple[int, int], list[tuple[str, int]]] = field(default_factory=dict)
    # For each such call that had only data for arguments, a file with a list of its tensors.
    arguments: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)  # Of the losses outside those modules.
    # A digest of the state of each random generator that the program has used so far.
    generators: dict[str, int] = field(default_factory=dict)
    fetches: int = 0  # Of batches, from data loaders.
    backward_passes: int = 0
    loss: float | None = None  # The sum of the numbers that backward was called on.
    drawn_in_forward: set[str] = field(default_factory=set)  # Those of `generators`.
    rates: str = ""  # The learning rates, to be shown.
    backward_stack: Stack = ()
    stack: Stack = ()  # Of the optimizer's step.
    calls: list[Collective] = field(default_factory=list)  # One for each line and op.


@dataclass
class Epoch:
    """One pass over a data loader, as far as it got."""

    line: Line  # The user's line that began it.
    dataset: str  # The name of its type.
    length: int | None  # The loader's.
    batches: list[str] = field(default_factory=list)  # Each file holds a list of samples.
    samples: int = 0
    is_complete: bool = True  # Otherwise later batches could not be kept.


@dataclass
class TrainingLog:
    """All that one rank has recorded."""

    parts: dict[int, Part] = field(default_factory=dict)  # By number.
    steps: list[TrainingStep] = field(default_factory=list)
    epochs: list[Epoch] = field(default_factory=list)
    rounding: float = 0  # The relative error of the coarsest arithmetic that was seen.
    had_dropout: bool = False
    has_batch_norm: bool = False  # It normalizes by the statistics of this rank's samples alone.

    def trained(self) -> set[int]:
        """Return the numbers of the parts that got a gradient or were changed in some step."""
        numbers: set[int] = set()
        for step in self.steps:
            numbers.update(number for number, update in step.updates.items() if not update.is_idle)
        return numbers

    def arrays(self) -> set[str]:
        """Return the names of the files that hold its weights and gradients."""
        names = {part.start for part in self.parts.values()}
        for step in self.steps:
            for before, gradient, after, *_ in step.updates.values():
                names |= {before, after}
                names.add(gradient.array if isinstance(gradient, Summand) else gradient)
        return {name for name in names if name}


class Copy(NamedTuple):
    """Weights of one of the N ranks, for the one rank to take over."""

    source: Region
    target: Region
    start: str | None  # None if the one rank has these already.
    ends: tuple[str | None, ...]  # For each step, the weights after it.


class FedBatch(NamedTuple):
    """A batch for the one rank: these batches joined, cut into `pieces`, and one piece taken."""

    batches: tuple[str, ...]
    piece: int = 0
    pieces: int = 1


class FedEpoch(NamedTuple):
    batches: list[FedBatch]
    ends: bool  # The N ranks' pass ended after these, so the one rank's must too.


@dataclass(frozen=True)
class Guide:
    """What makes the run on one rank the same experiment as the run on N."""

    copies: dict[int, list[Copy]] = field(default_factory=dict)  # By the one rank's part.
    epochs: dict[Line, list[FedEpoch]] = field(default_factory=dict)
    # The length that a loader is to report, by its dataset's type and its own length.
    lengths: dict[tuple[str, int], int] = field(default_factory=dict)
    # For a program without a loader. For each step and each call of its model, the files of the
    # arguments that are to be joined and passed instead.
    arguments: list[list[tuple[str, ...]]] = field(default_factory=list)
    noise: float = 0  # Each weight is moved at random by about this share of itself.
    noise_seed: int = 0
