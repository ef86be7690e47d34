"""Remembers each DDP and FSDP model as it was when wrapped, without keeping it alive.

Parameters are known by `id`: torch refuses to swap a tensor that has a weak reference.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ..._model.records import Stack
from ..._torch_private import replicas as private
from ..stacks import user_stack


@dataclass(eq=False)
class Wrapping:
    stack: Stack
    # Of DDP: the names of those that it reduces, in its own order, and the others that it has.
    reduced: dict[int, str] = field(default_factory=dict)
    frozen: frozenset[int] = frozenset()
    ignored: frozenset[int] = frozenset()  # Of FSDP.


def _ids(parameters: Iterable[Any]) -> frozenset[int]:
    return frozenset(map(id, parameters))


def ddp_wrapping(model: Any, stack: Stack = ()) -> Wrapping:
    """What DDP would make of its module if it wrapped it now."""
    ignored = {name.removeprefix(".") for name in model.parameters_to_ignore}
    named = list(model.module.named_parameters())
    return Wrapping(
        stack,
        reduced={id(p): name for name, p in named if p.requires_grad and name not in ignored},
        frozen=_ids(p for _, p in named if not p.requires_grad),
    )


class Wrappers:
    def __init__(self) -> None:
        # By id, since the garbage collector clears weak references before a model's `__del__`.
        self._ddp: dict[int, tuple[weakref.ref[Any], Wrapping]] = {}
        self.fsdp1: weakref.WeakKeyDictionary[Any, Wrapping] = weakref.WeakKeyDictionary()
        self.fsdp2: weakref.WeakKeyDictionary[Any, Wrapping] = weakref.WeakKeyDictionary()

    def ddp_models(self) -> list[Any]:
        """The newest first."""
        models = (reference() for reference, _ in reversed(list(self._ddp.values())))
        return [model for model in models if model is not None]

    def of_ddp(self, model: Any) -> Wrapping | None:
        """None for a copy, which was never constructed."""
        known = self._ddp.get(id(model))
        return known[1] if known else None

    def add_ddp(self, model: Any) -> None:
        self._ddp[id(model)] = weakref.ref(model), ddp_wrapping(model, user_stack(sys._getframe()))

    def forget_ddp(self, model: Any) -> None:
        self._ddp.pop(id(model), None)

    def add_fsdp1(self, model: Any) -> None:
        ignored = _ids(private.fsdp1_ignores(model))
        self.fsdp1[model] = Wrapping(user_stack(sys._getframe()), ignored=ignored)

    def make_fsdp2(self, init: Callable[..., None], state: Any, *args: Any, **kw: Any) -> None:
        __tracebackhide__ = True
        init(state, *args, **kw)
        ignored = _ids(private.ignored_by_fully_shard(sys._getframe()))
        self.fsdp2[state] = Wrapping(user_stack(sys._getframe()), ignored=ignored)
