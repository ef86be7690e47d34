"""Knows which FSDP unit or DDP model a collective serves, and which parameters it carries.

FSDP calls `unshard` and its like far more often than they communicate. So their wrappers only note
that the thread is inside them. The `Purpose` is worked out when a collective is really issued.
"""

from __future__ import annotations

import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from .._model.channel import EventWriter, GradientsMissing
from .._model.run import DDPSetup
from .._torch_private import recording as private
from .._torch_private import replicas as wrapped
from .._torch_private.recording import Function
from .replicas.wrappers import Wrappers, Wrapping, ddp_wrapping

Gradients = Literal["synced", "unsynced", "frozen"]


class Purpose(NamedTuple):
    """Why FSDP or DDP issues a collective. The fields go into its record."""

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


_NO_PURPOSE = Purpose()

# A call of a marked function: the method of `UnitTracker` that gives its purpose, its arguments,
# and the marked call that it was made from. It is a plain tuple because that is quickest to make.
_MarkedCall = tuple[Callable[..., Purpose], tuple[Any, ...], dict[str, Any], "_MarkedCall | None"]


class _ThisThread(threading.local):
    call: _MarkedCall | None = None  # The innermost one.


_thread = _ThisThread()


def marking(describe: Callable[..., Purpose]) -> Callable[[Function], Function]:
    """Return a decorator for a function whose collectives have the purpose that `describe` gives.

    `describe` is called with the tracker, the purpose of the enclosing call, and the arguments.
    """

    def decorate(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            outer = _thread.call
            _thread.call = describe, args, kwargs, outer
            try:
                return original(*args, **kwargs)
            finally:
                _thread.call = outer

        return wrapper

    return decorate


class UnitTracker:
    """Names and numbers the units of FSDP models, and gives each collective its purpose."""

    def __init__(self, events: EventWriter, wrappers: Wrappers) -> None:
        self._events, self._wrappers = events, wrappers
        self._backward_passes = 0
        self._last_pass: dict[tuple[int, str], int] = {}
        # Units are numbered as they are made on each group, which all its ranks do alike.
        self._made: Counter[str | None] = Counter()
        self._serials: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._models: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._flat_units: weakref.WeakKeyDictionary[Any, _FlatUnit] = weakref.WeakKeyDictionary()

    def purpose_of_next(self, in_backward: bool) -> Purpose:
        """Return the purpose of the collective that this thread is issuing. Ask only once."""
        purpose = self._purpose_of(_thread.call)
        if not in_backward or purpose.unit is None:
            return purpose
        unit = purpose.model, purpose.unit
        if self._last_pass.get(unit) == self._backward_passes:
            return purpose
        self._last_pass[unit] = self._backward_passes
        return purpose._replace(opens_pass=True)

    def _purpose_of(self, call: _MarkedCall | None) -> Purpose:
        if call is None:
            return _NO_PURPOSE
        describe, args, kwargs, outer = call
        return describe(self, self._purpose_of(outer), *args, **kwargs)

    def _model_of(self, unit: Any) -> int:
        """Return the number of the first unit that was made for the same model and group."""
        if (first := self._models.get(unit)) is not None:
            return first
        group = private.unit_group(unit)
        siblings = {}
        for other, serial in self._serials.items():
            if private.same_model(unit, other) and private.unit_group(other) == group:
                siblings[other] = serial
        first = min(siblings.values(), default=0)
        self._models.update(dict.fromkeys([unit, *siblings], first))
        return first

    def make_unit(self, init: Callable[..., None], unit: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        init(unit, *args, **kwargs)
        group = private.unit_group(unit)
        self._serials[unit] = self._made[group]
        self._made[group] += 1

    def gathering(self, outer: Purpose, unit: Any, *args: Any, **kwargs: Any) -> Purpose:
        """Return the purpose of FSDP2's `unshard`."""
        name, model = private.unit_name(unit), self._model_of(unit)
        if private.in_backward_task() == -1:
            return Purpose(name, model, forward=private.unit_runs_forward(unit))
        syncs, frozen = private.unit_syncs_gradients(unit), private.unit_is_frozen(unit)
        return Purpose(name, model, gradients=_gradients(syncs=syncs, frozen=frozen))

    def finishing(self, outer: Purpose, unit: Any, *args: Any, **kwargs: Any) -> Purpose:
        """Return the purpose of FSDP2's `post_backward`."""
        return Purpose(private.unit_name(unit), self._model_of(unit))

    def reducing(self, outer: Purpose, params: Any, *args: Any, **kw: Any) -> Purpose:
        """Return the purpose of FSDP2's `foreach_reduce`, which `post_backward` calls."""
        return outer._replace(params=private.parameter_names(params))

    def name_flat_units(self, share: Callable[..., None], state: Any, root: Any) -> None:
        """Name FSDP1's units in its first forward pass, when it learns which one is the root."""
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

    def gathering_flat(self, outer: Purpose, handle: Any) -> Purpose:
        """Return the purpose of FSDP1's `unshard`."""
        if handle not in self._flat_units:
            return outer
        purpose, wrapper = self._flat_units[handle]
        if private.in_backward_task() == -1:
            return purpose._replace(forward=private.unit_runs_forward(handle))
        syncs = private.flat_unit_syncs_gradients(wrapper())
        frozen = not handle.flat_param.requires_grad
        return purpose._replace(gradients=_gradients(syncs=syncs, frozen=frozen))

    def reducing_flat(self, outer: Purpose, state: Any, handle: Any) -> Purpose:
        """Return the purpose of FSDP1's reduction of one unit's gradients."""
        unit = self._flat_units.get(handle)
        return unit.purpose if unit else _NO_PURPOSE

    def end_backward(self, callback: Callable[..., None], *args: Any) -> None:
        __tracebackhide__ = True
        callback(*args)
        # Another model in the same backward pass may still have reductions to issue.
        private.after_backward(self._count_pass)

    def _count_pass(self) -> None:
        self._backward_passes += 1

    def copying_states(self, outer: Purpose, module: Any, *args: Any, **kw: Any) -> Purpose:
        """Return the purpose of DDP's first broadcasts, which pair tensors by their position."""
        names = []
        for name, _tensor in (*module.named_parameters(), *module.named_buffers()):
            names.append(name)
        return Purpose(params=tuple(names))

    def report_unused(self, *models: Any) -> None:
        """Report the parameters whose gradients DDP still waits for, in these models or in all.

        Within a backward pass it does nothing, because the reducer's lock may be held.
        """
        if private.in_backward_task() != -1:
            return
        for model in models or self._wrappers.ddp_models():
            if not (awaited := private.ddp_awaited_gradients(model)):
                continue
            wrapping = self._wrappers.of_ddp(model) or ddp_wrapping(model)
            unused = tuple(name for n, name in enumerate(wrapping.reduced.values()) if n in awaited)
            setup = _setup_of(model, wrapping)
            self._events.send(GradientsMissing(unused, setup))


def _setup_of(model: Any, wrapping: Wrapping) -> DDPSetup:
    trained = ddp_wrapping(model).reduced
    return DDPSetup(
        wrapping.stack,
        dropped=tuple(name for key, name in wrapping.reduced.items() if key not in trained),
        unreduced=tuple(name for key, name in trained.items() if key not in wrapping.reduced),
        finds_unused=bool(model.find_unused_parameters),
    )
