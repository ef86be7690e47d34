"""Follows values through torch's operators, and logs the reads at which they reach Python.

Each operator's result either becomes a source, or inherits the sources of its inputs:

    logits = model(x)              # A layer's result is a source.
    loss = criterion(logits, y)    # So is one that mixes or reduces this rank's floats.
    scaled = loss.detach() / 4     # This inherits, and so follows a change of `loss`.
    choice = logits.argmax(-1)     # A choice is a source.
    counts = choice.bincount()     # Whole numbers inherit, so that counts always add up.
    dist.all_reduce(scaled)        # A collective's result is never changed, only what went in.

Nothing here waits for a device or looks at a value, except to hash a tensor that came from outside
torch, and to carry out a change.
"""

from __future__ import annotations

import inspect
import math
import re
import sys
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from ..._model.reads import Answer, Read, ReadKind, Source
from ..._model.records import Collective
from ..._torch_private import reads as private
from .edits import Form, answers_of, edit
from .lineage import (
    Lineage,
    has_gaps,
    hash_of_values,
    lineage_of,
    newest_sources,
    set_lineage,
    whole_storage,
)
from .log import ReadLog, numbers_compared_by
from .operators import OperatorTraits, tensors_in, traits_of
from .patching import around
from .signals import Signals

_GIVES_ALL_THE_SAME = ("all_reduce", "all_gather", "broadcast")
_GIVES_EACH_A_SUM = ("reduce", "reduce_scatter")
_OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate more than is free (injected)."
_ENDLESS = re.compile(r"while True:|\b(cycle|count)\(")
_ENDS = re.compile(r"\b(break|return)\b")


class _Input(NamedTuple):
    tensor: torch.Tensor
    lineage: Lineage


class _Call(NamedTuple):
    traits: OperatorTraits
    arguments: Mapping[str, Any]  # By name.
    inputs: Sequence[_Input]
    origin: int
    result: int = 0  # Which of its results is being described.


class TensorTracker:
    """Keeps the lineages of a rank's tensors up to date. Enter `mode()` on the main thread."""

    def __init__(self, log: ReadLog, signals: Signals, rank: int) -> None:
        self._log = log
        self._signals = signals
        self._rank = rank
        self._issued = threading.local()  # Its `record` is the last that this thread issued.
        self._collectives: Counter[str] = Counter()  # By group.
        around(torch.Tensor, "tolist", self._convert)
        around(torch.Tensor, "numpy", self._convert)
        around(private.LOADER_ITERATOR, "__next__", self._next_batch)
        around(threading.Thread, "start", self._start_thread)

    def mode(self) -> private.OperatorMode:
        return private.OperatorMode(self._run_operator)

    def note_call(self, record: Collective) -> None:
        self._issued.record = record

    def _start_thread(self, start: Callable[..., None], thread: threading.Thread) -> None:
        """Follow other threads too, or a value that one of them reduces would seem local."""
        run = thread.run

        def run_in_mode() -> None:
            with self.mode():
                run()

        vars(thread)["run"] = run_in_mode
        start(thread)

    def _run_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        traits = traits_of(operator)
        run = partial(traits.schema.run, *args, **kwargs)
        if traits.is_view or not self._log.is_on:
            return run()
        arguments = dict(zip(traits.schema.arguments, args, strict=False)) | kwargs
        if traits.may_communicate:
            return self._communicate(traits, arguments, run)
        self._signals.offer()
        if traits.is_layer and self._log.ask(ReadKind.ALLOCATION, (Answer.HAPPENS,)):
            raise torch.OutOfMemoryError(_OUT_OF_MEMORY)
        if traits.works_on_lists:
            return self._run_on_lists(traits, arguments, run)

        call = self._call(traits, arguments)
        if traits.reads_values:
            self._note_read(ReadKind.VALUE, call.inputs)
        elif traits.reads_sizes:
            self._note_read(ReadKind.SIZE, _inputs_that_set_sizes(call))
        if not traits.is_seeded:
            result = run()
        else:
            # Attention is marked as random too, and draws nothing unless it has dropout.
            before = _generator_state(call)
            result = run()
            if _generator_state(call) != before:
                call = call._replace(origin=hash((call.origin, before)))
        self._note_results(call, result)
        return result

    def _run_on_lists(
        self, traits: OperatorTraits, arguments: Mapping[str, Any], run: Callable[[], Any]
    ) -> Any:
        """Treat an operator such as `_foreach_add` as one call for each member of its lists."""
        __tracebackhide__ = True
        calls = []
        length = max(len(value) for value in arguments.values() if isinstance(value, list))
        for index in range(length):
            own = {}
            for name, value in arguments.items():
                own[name] = value[index] if isinstance(value, list) and value else value
            calls.append(self._call(traits, own))
        result = run()
        for index, call in enumerate(calls):
            self._note_results(call, result[index] if isinstance(result, list) else None)
        return result

    def _call(self, traits: OperatorTraits, arguments: Mapping[str, Any]) -> _Call:
        inputs = []
        facts: list[object] = [traits.identity]
        for name, value in arguments.items():
            if isinstance(value, int | float):
                facts.append(value if value == value else 0)  # Each NaN has a hash of its own.
            elif not traits.takes_only_shapes:
                for tensor in tensors_in(value):
                    if name not in traits.unread or has_gaps(tensor):
                        inputs.append(self._input(tensor))
                        facts.append(inputs[-1].lineage.origin)
        return _Call(traits, arguments, inputs, hash(tuple(facts)))

    def _input(self, tensor: torch.Tensor) -> _Input:
        """Look up a tensor that is about to be used, which may be its first appearance."""
        lineage = lineage_of(tensor)
        if lineage is None:
            whole = whole_storage(tensor)
            set_lineage(whole, self._from_outside(whole))
        elif lineage.is_pending:
            set_lineage(tensor, self._new_source(tensor, Form.FLOATS, lineage.origin, "sum"))
        else:
            return _Input(tensor, lineage)
        return _Input(tensor, lineage_of(tensor) or Lineage(0))

    def _from_outside(self, tensor: torch.Tensor) -> Lineage:
        """Describe values that came from Python, numpy or a file.

        Python may still hold them, and would contradict a change. So a single number is never a
        source. Several whole numbers may be sizes, and count as data only once they are compared.
        """
        origin = hash_of_values(tensor)
        if tensor.numel() < 2 or tensor.is_complex():
            return Lineage(origin)
        if tensor.is_floating_point():
            return self._new_source(tensor, Form.FLOATS, origin, "outside")
        return _only_if_compared(self._new_source(tensor, Form.INTEGERS, origin, "outside"))

    def _new_source(
        self, tensor: torch.Tensor, form: Form, origin: int, label: str, call: _Call | None = None
    ) -> Lineage:
        """Make a tensor a source, and overwrite it if this rerun is to change it."""
        caller = self._log.caller()
        arguments = call.arguments if call else {}
        point = self._log.visit(caller, f"{label} {form.name} {call and call.result}")
        self._log.note_origin(point, origin)
        if change := self._log.change_at(point):
            times = change.visits.index(point.visit) + 1
            value = edit(tensor, form, change.answer, times, label, arguments)
            if value is not None:
                self._log.note_applied(change, value)
        is_whole = form in (Form.INTEGERS, Form.INDICES)
        return Lineage(
            origin,
            (Source(point, caller.stack, answers_of(form, arguments)),),
            is_discrete=is_whole or form is Form.MATCHES,
            copied_from=form if is_whole else None,
        )

    def _note_results(self, call: _Call, result: Any) -> None:
        written = [call.arguments.get(name) for name in sorted(call.traits.schema.written)]
        results = {id(tensor): tensor for tensor in tensors_in([result, written])}
        for place, tensor in enumerate(results.values()):
            call = call._replace(result=place)
            origin = hash((call.origin, place, *tensor.shape))
            if tensor.is_complex():
                set_lineage(tensor, Lineage(origin))
            elif call.traits.draws:
                form = call.traits.draws
                if form is Form.UNIFORM and tensor.ndim > 1 and call.traits.name != "bernoulli":
                    form = Form.FLOATS  # It stands for a batch of data, and is no toss of a coin.
                set_lineage(tensor, self._new_source(tensor, form, origin, call.traits.name, call))
            elif tensor.is_floating_point():
                set_lineage(tensor, self._of_floats(call, tensor, origin))
            else:
                set_lineage(tensor, self._of_whole_numbers(call, tensor, origin))
                self._note_overwritten_data(call, tensor)

    def _of_floats(self, call: _Call, tensor: torch.Tensor, origin: int) -> Lineage:
        if call.traits.is_layer:
            return self._new_source(tensor, Form.FLOATS, origin, call.traits.name, call)
        if any(each.lineage.is_received for each in call.inputs):
            return Lineage(origin, is_received=True)
        sourced = [each for each in call.inputs if each.lineage.sources]
        has_own_floats = any(each.is_own and not each.is_discrete for _, each in sourced)
        is_one_to_one = len(sourced) == 1 and sourced[0].tensor.numel() == tensor.numel()
        if has_own_floats and not is_one_to_one:
            return self._new_source(tensor, Form.FLOATS, origin, call.traits.name, call)
        lineages = [each.lineage for each in sourced]
        is_discrete = all(lineage.is_discrete for lineage in lineages)
        return Lineage(origin, newest_sources(lineages), is_discrete=is_discrete)

    def _of_whole_numbers(self, call: _Call, tensor: torch.Tensor, origin: int) -> Lineage:
        traits = call.traits
        lineages = [each.lineage for each in call.inputs]
        if traits.chooses and call.inputs and call.inputs[0].tensor.is_floating_point():
            if lineages[0].is_own and not lineages[0].is_discrete:
                return self._new_source(tensor, Form.INDICES, origin, traits.name, call)
        elif traits.name in ("eq", "ne") and _compares_two_sources(lineages):
            return self._new_source(tensor, Form.MATCHES, origin, traits.name, call)
        elif traits.tests_equality or traits.tests_order:
            lineages = [_compared(call, each) for each in call.inputs]
        copied_from = None
        if traits.moves:
            moved = [each.lineage for each in call.inputs if each.tensor.dtype is not torch.bool]
            copied_from = moved[0].copied_from if moved else None
            if traits.overwrites or traits.name in ("cat", "stack"):
                copied_from = next(filter(None, (each.copied_from for each in moved)), None)
        return Lineage(origin, newest_sources(lineages), is_discrete=True, copied_from=copied_from)

    def _note_overwritten_data(self, call: _Call, tensor: torch.Tensor) -> None:
        """Make data a source anew once a part has been overwritten, as in `labels[mask] = -100`.

        A change of the first source would be overwritten too.
        """
        is_partial_copy = call.traits.name == "copy" and (
            tensor.nbytes < tensor.untyped_storage().nbytes()
        )
        if not call.traits.overwrites and not is_partial_copy:
            return
        whole = whole_storage(tensor)
        old = lineage_of(whole)
        if old and old.copied_from is Form.INTEGERS:
            new = _only_if_compared(self._new_source(whole, Form.INTEGERS, old.origin, "overwrite"))
            set_lineage(whole, new._replace(sources=newest_sources([old, new])))

    def _communicate(
        self, traits: OperatorTraits, arguments: Mapping[str, Any], run: Callable[[], Any]
    ) -> Any:
        """Run an operator of torch.distributed, whose record says what kind of call it was."""
        __tracebackhide__ = True
        first, *others = arguments.values()
        sent = list(tensors_in(others)) or list(tensors_in(first))
        sources = newest_sources(self._input(tensor).lineage for tensor in sent)
        exchanged = tuple(source._replace(is_exchanged=True) for source in sources)
        self._issued.record = None
        result = run()
        record: Collective | None = self._issued.record
        if record is None or record.op == "send":
            return result
        if record.op == "recv":
            origin = hash((self._rank, self._log.calls))
        else:
            self._collectives[record.group] += 1
            origin = hash((zlib.crc32(record.group.encode()), self._collectives[record.group]))
        if record.op not in _GIVES_ALL_THE_SAME:
            origin = hash((origin, self._rank))
        # The operators of c10d write to their first argument. Functional ones return their results.
        written = first if traits.schema.namespace == "c10d" else result
        for place, tensor in enumerate(tensors_in(written)):
            is_float = tensor.is_floating_point()
            lineage = Lineage(hash((origin, place)), exchanged, is_discrete=not is_float)
            if record.op == "recv":
                lineage = Lineage(lineage.origin, is_received=True)
            elif is_float and record.op in _GIVES_EACH_A_SUM:
                lineage = lineage._replace(is_pending=True)
            set_lineage(tensor, lineage)
        return result

    def _note_read(self, kind: ReadKind, inputs: Sequence[_Input]) -> None:
        caller = self._log.caller()
        if inputs and not caller.is_internal:
            lineages = [each.lineage for each in inputs]
            origin = hash(tuple(lineage.origin for lineage in lineages))
            if kind is ReadKind.VALUE and len(lineages) == 1 and lineages[0].copied_from:
                lineages = [_with_answers(lineages[0], numbers_compared_by(sys._getframe()))]
            sources = tuple(source for source in newest_sources(lineages) if source.answers)
            point = self._log.visit(caller, kind)
            self._log.note_read(Read(kind, point, caller.stack, sources, origin))

    def _convert(self, convert: Callable[..., Any], tensor: Any, *args: Any, **kw: Any) -> Any:
        """Log `tolist` and `numpy`, which are no operators."""
        __tracebackhide__ = True
        if self._log.is_on:
            with private.outside_modes():
                self._note_read(ReadKind.VALUE, [self._input(each) for each in tensors_in(tensor)])
        return convert(tensor, *args, **kw)

    def _next_batch(self, fetch: Callable[..., Any], iterator: Any) -> Any:
        """Make a loader's batch a source, and let a stream end early."""
        __tracebackhide__ = True
        if vars(iterator).get("_distrepro_ended"):
            raise StopIteration
        batch = fetch(iterator)
        if not self._log.is_on:
            return batch
        with private.outside_modes():
            tensors = list(_tensors_of_batch(batch))
            # A mask of all ones is equal on all ranks by chance, so a batch has a single origin.
            origin = hash(tuple(self._input(tensor).lineage.origin for tensor in tensors))
            for place, tensor in enumerate(tensors):
                form = Form.FLOATS if tensor.is_floating_point() else Form.INTEGERS
                own = hash((origin, place))
                set_lineage(tensor, self._new_source(tensor, form, own, f"batch {place}"))
        dataset: type = type(private.dataset_of(iterator))
        may_end = _may_end_early(dataset)
        known = origin if tensors else None
        if may_end and self._log.ask(ReadKind.LOADER, (Answer.HAPPENS,), origin=known):
            vars(iterator)["_distrepro_ended"] = True
            raise StopIteration
        return batch


def _only_if_compared(lineage: Lineage) -> Lineage:
    """Take away a new source's answers. A comparison gives it some again."""
    return lineage._replace(sources=(lineage.sources[0]._replace(answers=()),))


def _compares_two_sources(lineages: Sequence[Lineage]) -> bool:
    """Return whether both sides are data of their own, as predictions and labels are."""
    if len(lineages) != 2 or not all(lineage.copied_from for lineage in lineages):
        return False
    return lineages[0].sources != lineages[1].sources


def _compared(call: _Call, operand: _Input) -> Lineage:
    """Give the source of a comparison's operand the answers that would turn the comparison."""
    lineage, number = operand.lineage, call.arguments.get("other")
    numbers: list[float] = []
    if isinstance(number, int | float) and math.isfinite(number):
        numbers = [number] if call.traits.tests_equality else [number - 1, number + 1]
    if lineage.copied_from:
        *older, source = lineage.sources
        if not source.answers:
            older = []  # It has overwritten them.
        if call.traits.tests_equality or not source.answers:
            source = source._replace(answers=(Answer.LOWEST, Answer.HIGHEST))
        return _with_answers(lineage._replace(sources=(*older, source)), map(int, numbers))
    if lineage.sources and call.traits.tests_equality and not lineage.is_discrete:
        return _with_answers(lineage, numbers)
    return lineage


def _with_answers(lineage: Lineage, numbers: Iterable[float]) -> Lineage:
    """Add numbers to the answers of the newest source, if it has any."""
    *older, source = lineage.sources
    if source.answers:
        source = source._replace(answers=(*source.answers, *numbers))
    return lineage._replace(sources=(*older, source))


def _inputs_that_set_sizes(call: _Call) -> Sequence[_Input]:
    if call.traits.name == "index":
        return [each for each in call.inputs[1:] if each.tensor.dtype is torch.bool]
    if call.traits.name == "masked_select":
        return call.inputs[1:]
    return call.inputs[:1]


def _generator_state(call: _Call) -> int:
    generator = call.arguments.get("generator")
    if generator is None:
        tensors = tensors_in(list(call.arguments.values()))
        device = call.arguments.get("device") or next((each.device for each in tensors), None)
        generator = torch.default_generator
        if device and device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
            generator = torch.cuda.default_generators[index]
    return hash_of_values(generator.get_state())


def _tensors_of_batch(batch: Any) -> Iterator[torch.Tensor]:
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, list | tuple):
        for part in batch:
            yield from _tensors_of_batch(part)
    else:
        yield from (tensor for tensor in tensors_in(batch) if not tensor.is_complex())


@cache
def _may_end_early(dataset: type) -> bool:
    """Return whether one rank could get fewer batches than the others from this kind of dataset.

    A dataset with an index cannot, since samplers even the ranks out. Nor can a stream that loops
    for ever, or one that accelerate deals out to the ranks and pads.
    """
    if not issubclass(dataset, IterableDataset) or dataset.__name__ == "IterableDatasetShard":
        return False
    try:
        code = inspect.getsource(dataset.__iter__)
    except (OSError, TypeError):
        return True
    return not _ENDLESS.search(code) or bool(_ENDS.search(code))
