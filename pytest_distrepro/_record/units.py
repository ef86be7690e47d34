"""Knows which FSDP unit or DDP model a collective serves, and which parameters it carries."""

from __future__ import annotations

import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from .._model.channel import Changed, EventWriter
from .._model.run import DDPSetup
from .._torch_private import recording as private
from .._torch_private import replicas as wrapped
from .replicas.wrappers import Wrappers, Wrapping, ddp_wrapping

Gradients = Literal["synced", "unsynced", "frozen"]


class Purpose(NamedTuple):
    unit: str | None = None
    model: int = 0
    params: tuple[str, ...] = ()
    gradients: Gradients | None = None
    opens_pass: bool = False
    forward: bool = False
    fsdp1: bool = False


class _FlatUnit(NamedTuple):
    """What FSDP1's handle on a flat parameter does not know itself."""

    purpose: Purpose
    wrapper: weakref.ref[Any]


def _gradients(*, syncs: bool, frozen: bool) -> Gradients:
    if not syncs:
        return "unsynced"
    return "frozen" if frozen else "synced"


class _Current(threading.local):
    purpose = Purpose()


class UnitTracker:
    def __init__(self, events: EventWriter, wrappers: Wrappers) -> None:
        self._current = _Current()
        self._events, self._wrappers = events, wrappers
        self._backward_passes = 0
        self._last_pass: dict[tuple[int, str], int] = {}
        # Units are numbered as they are made on each group, which all its ranks do alike.
        self._made: Counter[str | None] = Counter()
        self._serials: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._models: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._flat_units: weakref.WeakKeyDictionary[Any, _FlatUnit] = weakref.WeakKeyDictionary()

    def purpose_of_next(self, in_backward: bool) -> Purpose:
        """To be asked once for each collective."""
        purpose = self._current.purpose
        if not in_backward or purpose.unit is None:
            return purpose
        unit = purpose.model, purpose.unit
        if self._last_pass.get(unit) == self._backward_passes:
            return purpose
        self._last_pass[unit] = self._backward_passes
        return purpose._replace(opens_pass=True)

    def _serving(self, purpose: Purpose, call: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        __tracebackhide__ = True
        before, self._current.purpose = self._current.purpose, purpose
        try:
            return call(*args, **kw)
        finally:
            self._current.purpose = before

    def _model_of(self, unit: Any) -> int:
        """The number of the first-made unit of the same model."""
        if (first := self._models.get(unit)) is None:
            group = private.unit_group(unit)
            siblings = {
                other: serial
                for other, serial in self._serials.items()
                if private.same_model(unit, other) and private.unit_group(other) == group
            }
            first = min(siblings.values(), default=0)
            self._models.update(dict.fromkeys([unit, *siblings], first))
        return first

    def make_unit(self, init: Callable[..., None], unit: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        init(unit, *args, **kwargs)
        group = private.unit_group(unit)
        self._serials[unit] = self._made[group]
        self._made[group] += 1

    def gather(self, unshard: Callable[..., Any], unit: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        name, model = private.unit_name(unit), self._model_of(unit)
        if private.in_backward_task() == -1:
            purpose = Purpose(name, model, forward=private.unit_runs_forward(unit))
        else:
            syncs, frozen = private.unit_syncs_gradients(unit), private.unit_is_frozen(unit)
            purpose = Purpose(name, model, gradients=_gradients(syncs=syncs, frozen=frozen))
        return self._serving(purpose, unshard, unit, *args, **kwargs)

    def finish_unit(self, post_backward: Callable[..., Any], unit: Any, *args: Any) -> Any:
        __tracebackhide__ = True
        purpose = Purpose(private.unit_name(unit), self._model_of(unit))
        return self._serving(purpose, post_backward, unit, *args)

    def reduce(self, reduce: Callable[..., Any], params: list[Any], *args: Any, **kw: Any) -> Any:
        __tracebackhide__ = True
        purpose = self._current.purpose._replace(params=private.parameter_names(params))
        return self._serving(purpose, reduce, params, *args, **kw)

    def name_flat_units(self, share: Callable[..., None], state: Any, root: Any) -> None:
        """On FSDP1's first forward pass, when it learns which wrapper is the root."""
        __tracebackhide__ = True
        share(state, root)
        by_group: dict[str | None, list[tuple[str, Any, Any]]] = defaultdict(list)
        for name, wrapper in wrapped.fsdp1_units(root):
            handle = private.flat_handle(wrapper)
            by_group[private.unit_group(handle)].append((name, wrapper, handle))
        for units in by_group.values():
            model = min(self._serials.get(handle, 0) for _, _, handle in units)
            for name, wrapper, handle in units:
                purpose = Purpose(name, model, fsdp1=True)
                self._flat_units[handle] = _FlatUnit(purpose, weakref.ref(wrapper))

    def gather_flat(self, unshard: Callable[..., Any], handle: Any) -> Any:
        __tracebackhide__ = True
        if handle not in self._flat_units:
            return unshard(handle)
        purpose, wrapper = self._flat_units[handle]
        if private.in_backward_task() == -1:
            purpose = purpose._replace(forward=private.unit_runs_forward(handle))
        else:
            syncs = private.flat_unit_syncs_gradients(wrapper())
            frozen = not handle.flat_param.requires_grad
            purpose = purpose._replace(gradients=_gradients(syncs=syncs, frozen=frozen))
        return self._serving(purpose, unshard, handle)

    def reduce_flat(self, reduce: Callable[..., None], state: Any, handle: Any) -> None:
        __tracebackhide__ = True
        unit = self._flat_units.get(handle)
        self._serving(unit.purpose if unit else Purpose(), reduce, state, handle)

    def end_backward(self, callback: Callable[..., None], *args: Any) -> None:
        __tracebackhide__ = True
        callback(*args)
        # Not yet: another model in the same backward may still have reductions to issue.
        private.after_backward(self._count_pass)

    def _count_pass(self) -> None:
        self._backward_passes += 1

    def copy_states(self, sync: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """DDP copies parameters and buffers from one rank by position, so their order matters."""
        __tracebackhide__ = True
        module = args[0] if args else kwargs["module"]
        names = tuple(name for name, _ in (*module.named_parameters(), *module.named_buffers()))
        return self._serving(Purpose(params=names), sync, *args, **kwargs)

    def report_unused(self, *models: Any) -> None:
        """Not from within a backward pass, where the reducer's lock may be held."""
        if private.in_backward_task() != -1:
            return
        for model in models or self._wrappers.ddp_models():
            if not (awaited := private.ddp_awaited_gradients(model)):
                continue
            wrapping = self._wrappers.of_ddp(model) or ddp_wrapping(model)
            unused = tuple(name for n, name in enumerate(wrapping.reduced.values()) if n in awaited)
            setup = _setup_of(model, wrapping)
            self._events.send(Changed({"unused_parameters": unused, "ddp": setup}))


def _setup_of(model: Any, wrapping: Wrapping) -> DDPSetup:
    trained = ddp_wrapping(model).reduced
    return DDPSetup(
        wrapping.stack,
        dropped=tuple(name for key, name in wrapping.reduced.items() if key not in trained),
        unreduced=tuple(name for key, name in trained.items() if key not in wrapping.reduced),
        finds_unused=bool(model.find_unused_parameters),
    )
