"""Hooks modules, backward passes and optimizers, and fills a `TrainingLog`."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..._model.records import Collective
from ..._model.training import Guide, Part, Summand, TrainingLog, TrainingStep, Update
from ..._storage.arrays import ArrayFolder
from ..._torch_private.recording import in_backward_task
from ..._torch_private.replicas import OPTIMIZER_STEP, unobserved
from ..._torch_private.training import MODULE_CALL, TAKING_TARGETS
from ..replicas.declarations import held_by
from ..replicas.settings import settings_of
from ..stacks import frames_of, user_stack
from .clipping import Clipping
from .dropout import switch_off_in, without_dropout
from .inventory import Entry, Inventory
from .passes import Passes, generator_states, reduced_elements, telling_calls, tensors_in
from .samples import Loaders
from .shards import array_of, rounding_of

_STEPS = 8
_STEPS_IF_LARGE = 3  # Each step of each run stores two copies of the model.
_LARGE = 20_000_000  # Elements.
_TF32_ROUNDING = 2.0**-11
_MOST_REDISTRIBUTIONS = 6  # Of one partial gradient, by the ops of one step.
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
_SHORT_FLOATS = {"bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass
class _Stepping:
    """An optimizer's step that is under way."""

    seen: dict[Entry, tuple[str, str | Summand | None]]  # The weights and the gradient.
    records: int  # How many calls the rank had issued by then.

    def has_reduced(self, records: Sequence[Collective]) -> bool:
        """Return whether the optimizer has reduced the gradients itself, after we read them.

        DTensor also adds up partial gradients within a step, but we can add those up too.
        """
        reduced, held = reduced_elements(records[self.records :]), 0
        for entry, (_, gradient) in self.seen.items():
            if isinstance(gradient, Summand):
                reduced -= _MOST_REDISTRIBUTIONS * gradient.box.size
            elif gradient:
                held += entry.shard.size
        return reduced > held / 2


class _ThisThread(threading.local):
    depth = 0  # Of module calls.


class TrainingRecorder:
    """`report` is called whenever `log` has grown, and `stop` once it is full."""

    def __init__(
        self,
        folder: ArrayFolder,
        steps: int | None,
        guide: Guide,
        records: Sequence[Collective],
        report: Callable[[TrainingLog], None],
        stop: Callable[[], None],
    ) -> None:
        self.log = TrainingLog()
        self._folder, self._steps, self._guide = folder, steps, guide
        self._records, self._report, self._stop = records, report, stop
        self._inventory = Inventory()
        self._clipping = Clipping()
        self._loaders = Loaders(self.log, folder, guide, lambda: self._passes.note_fetch())
        self._unused_generators = generator_states()
        self._passes = self._new_passes()
        self._thread = _ThisThread()
        self._outermost: dict[int, int] = {}  # Numbers the modules that the program calls, by id.
        self._positions: dict[int, int] = {}  # Numbers all modules as they first return, by id.
        self._stepping: _Stepping | None = None
        self._first_record: int | None = None  # Of the step that is being prepared.

    @contextmanager
    def hooked(self) -> Iterator[None]:
        call_module, backward = getattr(*MODULE_CALL), torch.autograd.backward
        add_group = Optimizer.add_param_group
        enter_autocast: Callable[..., Any] = torch.autocast.__enter__

        def on_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            args, kwargs = self._before_module(module, (args, kwargs))
            self._thread.depth += 1
            try:
                result = call_module(module, *args, **kwargs)
            finally:
                self._thread.depth -= 1
            self._after_module(module, result)
            return result

        def on_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if in_backward_task() == -1:
                with unobserved():
                    self._note_start_of_step()
                    self._passes.note_backward(tensors, user_stack(sys._getframe()))
            backward(tensors, *args, **kwargs)

        def on_new_group(optimizer: Optimizer, group: dict[str, Any]) -> None:
            add_group(optimizer, group)
            with unobserved():
                self._give_start(self._inventory.held_in(group["params"]))

        def on_autocast(autocast: torch.autocast) -> Any:
            result = enter_autocast(autocast)
            if torch.is_autocast_enabled(autocast.device):
                self._note_rounding(rounding_of(autocast.fast_dtype))
            return result

        with ExitStack() as stack:
            stack.enter_context(patch.object(*MODULE_CALL, on_call))
            stack.enter_context(patch.object(torch.autograd, "backward", on_backward))
            stack.enter_context(patch.object(Optimizer, "add_param_group", on_new_group))
            stack.enter_context(patch.object(torch.autocast, "__enter__", on_autocast))
            for owner, name in TAKING_TARGETS:
                noting = self._noting_target(getattr(owner, name))
                stack.enter_context(patch.object(owner, name, noting))
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            stack.enter_context(without_dropout(self.log))
            stack.enter_context(self._loaders.hooked())
            stack.enter_context(self._clipping.hooked())
            # Compiled code would run none of these hooks.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def _noting_target(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        def note_and_call(*args: Any, **kwargs: Any) -> Any:
            if not self._thread.depth and torch.is_grad_enabled() and in_backward_task() == -1:
                with unobserved():
                    self._passes.note_target(args[:2])
            return loss(*args, **kwargs)

        return note_and_call

    def _note_rounding(self, rounding: float) -> None:
        self.log.rounding = max(self.log.rounding, rounding)

    def _note_start_of_step(self) -> None:
        if self._first_record is None:
            self._first_record = len(self._records)

    def _before_module(self, module: nn.Module, arguments: Any) -> Any:
        """Return the arguments that the module is to be called with."""
        switch_off_in(module, self.log)
        if self._thread.depth or in_backward_task() != -1:
            return arguments
        self._note_start_of_step()
        is_training = torch.is_grad_enabled()
        with unobserved():
            number = self._number_of(module)
            if is_training:
                arguments = self._passes.arguments_for(arguments)
            self._passes.note_forward(number, arguments, is_training=is_training)
        return arguments

    def _new_passes(self) -> Passes:
        given = self._guide.arguments[len(self.log.steps) :]
        return Passes(self._folder, self._unused_generators, given[0] if given else ())

    def _after_module(self, module: nn.Module, result: Any) -> None:
        self._positions.setdefault(id(module), len(self._positions))
        if isinstance(module, _BATCH_NORMS) and module.training:
            self.log.has_batch_norm = True
        for tensor in tensors_in(result):
            self._note_rounding(rounding_of(tensor.dtype))

    def _number_of(self, module: nn.Module) -> int:
        """Return the number of a module that the program calls, and take in its parameters."""
        is_new = id(module) not in self._outermost
        if is_new or not self.log.steps:  # Until the first step, it may yet be sharded.
            entries = self._inventory.add_module(module)
            if not self._outermost:  # They may have been initialized since the optimizer was.
                entries += self._inventory.outside_modules()
            if is_new:
                self._give_start(entries)
        return self._outermost.setdefault(id(module), len(self._outermost))

    def _give_start(self, entries: list[Entry]) -> None:
        for entry in entries:
            if entry.number not in self.log.parts:
                self._give_weights(entry, after_step=None)

    def _give_weights(self, entry: Entry, after_step: int | None) -> None:
        """Replace a parameter by the N ranks' as the guide says, and add the guide's noise."""
        guide, given = self._guide, []
        for copy in guide.copies.get(entry.number, ()):
            if name := copy.start if after_step is None else copy.ends[after_step]:
                given.append((copy, name))
        if not (given or guide.noise) or not entry.shard.is_readable:
            return
        values = array_of(entry.shard.values()).copy()
        for copy, name in reversed(given):  # Where replicas differ, the first rank's count.
            copy.target.put(values, copy.source.take(self._folder.load(name)))
        if guide.noise:
            seed = guide.noise_seed, entry.number, len(self.log.steps)
            noise = numpy.random.default_rng(seed).standard_normal(len(values), numpy.float32)
            values *= 1 + guide.noise * noise
        entry.shard.write(values)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """Read the gradients now or, if the step is given a closure, once that has made them."""
        if _is_inner_step():
            return None
        self._stepping = None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._begin_step(optimizer)
            return None

        def closure_then_read() -> Any:
            loss = closure()
            if self._stepping is None:
                self._begin_step(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], closure_then_read, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_read}

    def _begin_step(self, optimizer: Optimizer) -> None:
        log, folder = self.log, self._folder
        with unobserved():
            entries = self._inventory.held_in(held_by(optimizer))
            self._add_parts([*entries, *self._inventory.in_modules()])
            if not log.steps or any(entry.number in log.steps[-1].updates for entry in entries):
                if len(log.steps) >= self._most_steps():
                    self._report(log)
                    self._stop()
                log.steps.append(TrainingStep(stack=user_stack(sys._getframe())))
            self._describe(log.steps[-1], optimizer)
            seen = {}
            for entry in entries:
                if entry.shard.is_readable:
                    weights = folder.save(array_of(entry.shard.values()))
                    seen[entry] = weights, entry.shard.save_gradient(folder)
        self._stepping = _Stepping(seen, len(self._records))

    def _add_parts(self, entries: list[Entry]) -> None:
        new = [entry for entry in dict.fromkeys(entries) if entry.number not in self.log.parts]
        if not all(entry.names for entry in new):
            self._inventory.name_all()
        for entry in new:
            self.log.parts[entry.number] = self._part_of(entry)

    def _part_of(self, entry: Entry) -> Part:
        shard, start, constant, rounding = entry.shard, None, None, 0.0
        if shard.is_readable:
            tensor = shard.values()
            values, rounding = array_of(tensor), rounding_of(tensor.dtype)
            start = self._folder.save(values)
            if values.min() == values.max():
                constant = float(values[0])
            self._note_rounding(max(rounding, _rounding_of_kernels(tensor)))
        positions = (self._positions.get(id(module)) for module in entry.modules)
        return Part(
            number=entry.number,
            names=tuple(entry.names),
            shape=shard.shape,
            box=shard.box,
            size=shard.size,
            start=start,
            constant=constant,
            rounding=rounding,
            needs_gradient=shard.holder.requires_grad,
            position=min((each for each in positions if each is not None), default=None),
        )

    def _describe(self, step: TrainingStep, optimizer: Optimizer) -> None:
        """Add to a step all that has happened since the last call of an optimizer."""
        self._passes.add_to(step)
        self._passes = self._new_passes()
        step.rates = step.rates or settings_of(optimizer).rates
        if self._first_record is not None:
            records = self._records[self._first_record :]
            step.calls = step.calls or telling_calls(records)
            for dtype in {str(record.dtype) for record in records} & _SHORT_FLOATS.keys():
                self._note_rounding(rounding_of(_SHORT_FLOATS[dtype]))
        self._first_record = None

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        stepping = self._stepping
        if _is_inner_step() or stepping is None:
            return
        self._stepping, steps = None, self.log.steps
        is_reduced_later = stepping.has_reduced(self._records)
        with unobserved():
            for entry, (before, gradient) in stepping.seen.items():
                after = self._folder.save(array_of(entry.shard.values()))
                clipped_from = self._clipping.factors.pop(id(entry.shard.holder), 1)
                update = Update(before, gradient, after, is_reduced_later, clipped_from)
                steps[-1].updates[entry.number] = update
                self._give_weights(entry, after_step=len(steps) - 1)
        if in_backward_task() != -1:
            return
        self._report(self.log)
        is_last_whole = len(steps) > 1 and steps[-1].updates.keys() >= steps[-2].updates.keys()
        if len(steps) >= self._most_steps() and is_last_whole:
            self._stop()

    def _most_steps(self) -> int:
        if self._steps:
            return self._steps
        trained = [part for part in self.log.parts.values() if part.needs_gradient]
        elements = sum(math.prod(part.shape) for part in trained)
        return _STEPS_IF_LARGE if elements > _LARGE else _STEPS


def _is_inner_step() -> bool:
    """Return whether this step is within another, as those of ZeRO's inner optimizer are."""
    return sum(frame.f_code is OPTIMIZER_STEP for frame in frames_of(sys._getframe())) > 1


def _rounding_of_kernels(weight: torch.Tensor) -> float:
    """Return how coarsely a GPU may multiply with this weight. Convolutions use TF32 by default."""
    backends: Any = torch.backends
    backend = backends.cudnn.conv if weight.ndim > 2 else backends.cuda.matmul
    return _TF32_ROUNDING if weight.is_cuda and backend.fp32_precision == "tf32" else 0.0
