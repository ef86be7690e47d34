"""Notes what goes into a training step: the model's inputs, its random draws and its losses.

Two runs can only be held against each other if these agree, and they say where a fault may lie.
"""

from __future__ import annotations

import pickle
import random
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch

from ..._model.records import Collective, Stack
from ..._model.training import TrainingStep
from ..._storage.arrays import ArrayFolder
from ..._torch_private.replicas import has_plain_memory
from ..._torch_private.training import flatten, local_values, unflatten
from .samples import pickled
from .shards import array_of

_MOST_INPUTS = 1 << 24  # Elements, in one step.
_DEEPEST = 4  # Of the containers around an input.
_MOST_CALLS = 3  # That a report shows.
_REDUCTIONS = frozenset({"all_reduce", "reduce_scatter", "reduce"})


class Passes:
    """The forward and backward passes since the last optimizer step."""

    def __init__(
        self, folder: ArrayFolder, unused: dict[str, int], given: Sequence[tuple[str, ...]] = ()
    ) -> None:
        """Begin a step.

        `unused` has the generators' states from before the program ran. `given` has the arguments
        that are to replace those of the model's next calls.
        """
        self._unused = unused
        self._given = iter(given)
        self.step = TrainingStep()
        self._folder = folder
        self._inputs = 0
        self._drawn_from: set[str] = set()
        # The generators' states as the forward pass under way began.
        self._states: dict[str, int] | None = None
        self._after_fetch: dict[str, int] | None = None  # Until the next forward pass.
        # If the program turns out to call no module, any draw may have been in a forward pass.
        self._first_states: dict[str, int] | None = generator_states()

    def arguments_for(self, arguments: Any) -> Any:
        """Return what a module is to be called with, and keep that if it is nothing but data."""
        leaves, structure = flatten(arguments)
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        tensors = [leaves[place] for place in places]
        is_data = all(has_plain_memory(each) and not each.requires_grad for each in tensors)
        if not tensors or not is_data or self._inputs > _MOST_INPUTS:
            return arguments
        self.step.arguments.append(self._folder.save(pickled(tensors)))
        by_rank = [pickle.loads(self._folder.load(name).data) for name in next(self._given, ())]
        if not by_rank or any(len(given) != len(tensors) for given in by_rank):
            return arguments
        for place, *parts in zip(places, *by_rank, strict=True):
            if all(part.ndim and part.shape[1:] == parts[0].shape[1:] for part in parts):
                leaves[place] = torch.cat(parts)
        return unflatten(leaves, structure)

    def note_fetch(self) -> None:
        """Count a batch from a loader. What is drawn after it is noise, and no part of the data."""
        self.step.fetches += 1
        self._after_fetch = generator_states()

    def note_forward(self, module_number: int, arguments: Any, *, is_training: bool) -> None:
        self._first_states = None
        if not is_training:
            self._after_fetch = None
            return
        if self._states is None:
            self._states = self._after_fetch or generator_states()
        self._after_fetch = None
        has_integers = False
        for place, tensor in enumerate(tensors_in(arguments)):
            values = local_values(tensor)
            if tensor.requires_grad or not has_plain_memory(values) or values.numel() < 2:
                continue
            if not values.is_floating_point():
                if has_integers:  # The first are the tokens. Offsets and such follow the batch.
                    continue
                has_integers = True
            self._inputs += values.numel()
            if self._inputs <= _MOST_INPUTS:
                row = values.shape[-1] if values.ndim > 1 else 1
                name = self._folder.save(array_of(values))
                self.step.inputs.setdefault((module_number, place), []).append((name, row))

    def note_target(self, operands: Sequence[Any]) -> None:
        """Keep a loss's target, if the operands are a model's output and some data."""
        tensors = [each for each in operands if isinstance(each, torch.Tensor)]
        data = [local_values(each) for each in tensors if not each.requires_grad]
        if len(tensors) == 2 and len(data) == 1 and has_plain_memory(data[0]):
            self._inputs += data[0].numel()
            if data[0].numel() > 1 and self._inputs <= _MOST_INPUTS:
                self.step.targets.append(self._folder.save(array_of(data[0])))

    def note_backward(self, roots: Any, stack: Stack) -> None:
        self._end_forward()
        self.step.backward_passes += 1
        self.step.backward_stack = stack
        for root in tensors_in(roots):
            values = local_values(root)
            if values.numel() == 1 and has_plain_memory(values):
                self.step.loss = (self.step.loss or 0) + float(array_of(values)[0])

    def _end_forward(self) -> None:
        before = self._states or self._first_states
        if before:
            now = generator_states()
            self._drawn_from.update(name for name in before if now[name] != before[name])
        self._states = None

    def add_to(self, step: TrainingStep) -> None:
        """Put what has been noted into the step that an optimizer is about to take."""
        self._end_forward()
        states, noted = generator_states(), self.step
        step.drawn_in_forward |= self._drawn_from
        for name, state in states.items():
            if state != self._unused.get(name):
                step.generators[name] = state
        step.targets += noted.targets
        for slot, inputs in noted.inputs.items():
            step.inputs.setdefault(slot, []).extend(inputs)
        step.arguments += noted.arguments
        step.fetches += noted.fetches
        step.backward_passes += noted.backward_passes
        step.backward_stack = step.backward_stack or noted.backward_stack
        if noted.loss is not None:
            step.loss = (step.loss or 0) + noted.loss


def tensors_in(value: Any, depth: int = _DEEPEST) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth - 1)


def generator_states() -> dict[str, int]:
    states: dict[str, Any] = {
        "torch": torch.get_rng_state().numpy(),
        "numpy": pickle.dumps(numpy.random.get_state()),
        "random": pickle.dumps(random.getstate()),
    }
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state().numpy()
    return {name: zlib.crc32(state) for name, state in states.items()}


def reduced_elements(records: Sequence[Collective]) -> int:
    return sum(record.numel_in or 0 for record in records if record.op in _REDUCTIONS)


def telling_calls(records: Sequence[Collective]) -> list[Collective]:
    """Return the few of a step's calls that are most likely to have shaped its gradients."""
    by_line: dict[tuple[str, Stack], Collective] = {}
    for record in records:
        is_weights = record.unit is not None and record.op == "all_gather"
        if "float" in (record.dtype or "") and not is_weights and record.op != "broadcast":
            by_line.setdefault((record.op, record.stack[-1:]), record)
    calls = list(by_line.values())
    largest = sorted(calls, key=lambda call: -(call.numel_in or 0))[:_MOST_CALLS]
    return [call for call in calls if call in largest]
