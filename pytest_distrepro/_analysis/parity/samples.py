"""Tells whether two runs computed on the same data, and plans how to give one the other's."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from itertools import zip_longest

import numpy

from ..._model.parity import Obstacle
from ..._model.training import Array, Epoch, FedBatch, FedEpoch, Guide, Line, TrainingStep
from .sides import Side

_CLOSE = 1e-5  # The share by which two losses in float32 may differ.


def obstacle_at(step: int, many: Side, one: Side) -> Obstacle | None:
    """Return why a step need not agree even if the program is right."""
    theirs = one.logs[0].steps[step]
    ours = _steps_at(step, many)
    if not _inputs_are_among(ours, theirs, many):
        return Obstacle.OTHER_SAMPLES
    # Ranks that leave a generator as the one rank does have drawn the same numbers.
    has_own_draws = False
    for each in ours:
        own = {name for name, _ in each.generators.items() - theirs.generators.items()}
        if own & each.drawn_in_forward:
            return Obstacle.RANDOM_FORWARD
        has_own_draws |= bool(own)
    # Without draws of its own, a rank's other targets are computed, and that may be the fault.
    if has_own_draws and not _targets_are_among(ours, theirs, many):
        return Obstacle.OTHER_SAMPLES
    return None


def have_same_inputs(many: Side) -> bool:
    """Return whether all ranks gave their models the same inputs in every step."""
    for step in range(many.steps):
        first, *others = _steps_at(step, many)
        if not first.inputs or not others or any(each.inputs != first.inputs for each in others):
            return False
    return True


def losses_agree(step: int, many: Side, one: Side, *, closely: bool = False) -> bool:
    """Return whether the one rank's loss is the mean of the N ranks', or else their sum.

    With `closely`, no allowance is made for rounding that is coarser than float32's.
    """
    theirs = one.logs[0].steps[step].loss
    ours = [each.loss for each in _steps_at(step, many) if each.loss is not None]
    if theirs is None or not ours:
        return False
    tolerance = _CLOSE if closely else max(_CLOSE, 2 * many.rounding)
    is_theirs = partial(math.isclose, theirs, rel_tol=tolerance)
    return is_theirs(sum(ours) / len(ours)) or is_theirs(sum(ours))


def _steps_at(step: int, side: Side) -> list[TrainingStep]:
    return [log.steps[step] for log in side.logs if step < len(log.steps)]


def _inputs_are_among(ours: list[TrainingStep], theirs: TrainingStep, side: Side) -> bool:
    """Return whether the one rank's model was given all the values that the N ranks' were.

    Values are counted and their order is ignored, since ranks may split a batch along any axis.
    The one rank may have more: ranks that leave samples out have a fault that should show.
    """
    their_inputs = [side.load(name) for inputs in theirs.inputs.values() for name, _ in inputs]
    if not their_inputs:
        return True
    available = numpy.sort(numpy.concatenate(their_inputs))
    by_slot: dict[tuple[int, int], list[tuple[str, int]]] = defaultdict(list)
    for step in ours:
        for slot, inputs in step.inputs.items():
            by_slot[slot] += inputs
    for inputs in by_slot.values():
        if not _is_among(numpy.sort(_distinct_rows(inputs, side)), available, side.rounding):
            return False
    return True


def _targets_are_among(ours: list[TrainingStep], theirs: TrainingStep, side: Side) -> bool:
    """Return whether the one rank's losses had all the targets that the N ranks' had."""
    distinct = {name for step in ours for name in step.targets}
    if not distinct or not theirs.targets:
        return True
    wanted = numpy.concatenate([side.load(name) for name in distinct])
    available = numpy.concatenate([side.load(name) for name in theirs.targets])
    return _is_among(numpy.sort(wanted), numpy.sort(available), side.rounding)


def _distinct_rows(inputs: list[tuple[str, int]], side: Side) -> Array:
    """Return the values of each distinct row. Ranks that split a model have the same rows."""
    by_width = defaultdict(list)
    for name, width in dict.fromkeys(inputs):
        by_width[width].append(side.load(name).reshape(-1, width))
    found = []
    for blocks in by_width.values():
        rows = numpy.concatenate(blocks)
        as_bytes = rows.view(numpy.dtype((numpy.void, rows[0].nbytes)))
        found.append(numpy.unique(as_bytes).view(rows.dtype))
    return numpy.concatenate(found)


def _is_among(wanted: Array, available: Array, rounding: float) -> bool:
    """Return whether each of some sorted values is among the available ones, as often."""
    values, counts = numpy.unique(wanted[numpy.isfinite(wanted)], return_counts=True)
    firsts = numpy.searchsorted(available, values, side="left")
    lasts = numpy.searchsorted(available, values, side="right")
    if (lasts - firsts >= counts).all():
        return True
    if len(wanted) != len(available):
        return False
    # A frozen model's outputs are rounded otherwise in a batch of another size. Two random samples
    # would differ by more than one in the root of their number.
    share = min(100 * rounding, 0.1 / math.sqrt(len(wanted)))
    return bool(numpy.linalg.norm(wanted - available) <= share * numpy.linalg.norm(available))


def feeding(many: Side, one: Side) -> Guide:
    """Return a guide that gives the one rank, in each step, the samples that the N fetched.

    It is empty if the one rank has fetched the same already.
    """
    epochs: dict[Line, list[FedEpoch]] = {}
    lengths = {}
    fetches = _fetches_for_each(many, one)
    for line, own in _epochs_by_line(one, 0).items():
        streams = _distinct_streams(many, line)
        if not streams or (len(streams) == 1 and _has_more_in_a_batch(own[0], streams[0][0])):
            continue  # The ranks all fetch the same part of a global batch, which is their fault.
        if len(streams) == 1 and own[0].batches[:1] == streams[0][0].batches[:1] and fetches >= 1:
            continue
        epochs[line] = list(_joined_epochs(streams, fetches))
        length = streams[0][0].length
        if own[0].length is not None and length is not None:
            lengths[own[0].dataset, own[0].length] = math.ceil(length * fetches)
    if not epochs and obstacle_at(0, many, one) is Obstacle.OTHER_SAMPLES:
        steps = range(min(many.steps, one.steps))
        return Guide(arguments=[_joined_arguments(step, many, one) for step in steps])
    return Guide(epochs=epochs, lengths=lengths)


def _joined_arguments(step: int, many: Side, one: Side) -> list[tuple[str, ...]]:
    """Return the N ranks' arguments for each of the one rank's calls of its model in a step.

    This misses any targets that the program keeps outside the model, which the loss then shows.
    """
    by_rank = dict.fromkeys(tuple(each.arguments) for each in _steps_at(step, many))
    turns = list(zip(*filter(None, by_rank), strict=False))
    if len(one.logs[0].steps[step].arguments) == len(turns):
        return turns
    return [(name,) for turn in turns for name in turn]  # It accumulates their gradients.


def _epochs_by_line(side: Side, rank: int) -> dict[Line, list[Epoch]]:
    by_line = defaultdict(list)
    for epoch in side.logs[rank].epochs:
        by_line[epoch.line].append(epoch)
    return {line: epochs for line, epochs in by_line.items() if any(e.batches for e in epochs)}


def _distinct_streams(many: Side, line: Line) -> list[list[Epoch]]:
    """Return each rank's epochs from a line, less those of ranks that repeat another's samples."""
    streams: dict[object, list[Epoch]] = {}
    for rank in range(len(many.logs)):
        if epochs := _epochs_by_line(many, rank).get(line):
            streams.setdefault(tuple(tuple(epoch.batches) for epoch in epochs), epochs)
    return list(streams.values())


def _has_more_in_a_batch(epoch: Epoch, other: Epoch) -> bool:
    return epoch.samples * len(other.batches) >= 1.5 * other.samples * len(epoch.batches) > 0


def _fetches_for_each(many: Side, one: Side) -> Fraction:
    """Return how many batches the one rank fetches in a step, for each that one of the N does.

    That is more than 1 if it makes up for the other ranks by accumulating gradients. It is less if
    one of the N fetches for all. Loaders read ahead, so the count of backward passes must agree.
    """
    steps = min(many.steps, one.steps)
    by_rank = [sum(step.fetches for step in log.steps[:steps]) for log in many.logs]
    ours, theirs = max(by_rank), sum(step.fetches for step in one.logs[0].steps[:steps])
    if not ours or not theirs:
        return Fraction(1)
    if sum(map(bool, by_rank)) == 1 and ours > 1.4 * theirs:
        return Fraction(1, len(many.logs))
    our_passes = max(step.backward_passes for step in _steps_at(0, many))
    passes = one.logs[0].steps[0].backward_passes // max(our_passes, 1)
    return Fraction(max(passes, 1) if theirs > 1.4 * ours else 1)


def _joined_epochs(streams: list[list[Epoch]], fetches: Fraction) -> Iterator[FedEpoch]:
    count = min(map(len, streams))
    for number, epochs in enumerate(zip(*streams, strict=False), 1):
        is_over = number < count or all(len(each.batches) == each.length for each in epochs)
        ends = is_over and all(each.is_complete for each in epochs)
        columns = [each.batches for each in epochs]
        turns = list(zip_longest(*columns) if ends else zip(*columns, strict=False))
        batches = []
        for start in range(0, len(turns), fetches.denominator):
            merged = turns[start : start + fetches.denominator]
            names = tuple(name for turn in merged for name in turn if name)
            for piece in range(fetches.numerator):
                batches.append(FedBatch(names, piece, fetches.numerator))
        yield FedEpoch(batches, ends)
