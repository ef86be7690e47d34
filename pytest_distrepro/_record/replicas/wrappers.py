"""Remembers each DDP model as it was when wrapped, without keeping it alive.

Parameters are known by `id`: torch refuses to swap a tensor that has a weak reference.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any, NamedTuple

from ..._model.records import Stack
from ..stacks import user_stack


class Wrapping(NamedTuple):
    stack: Stack
    reduced: dict[int, str]  # The names of the parameters that DDP reduces, in its own order.


def ddp_wrapping(model: Any, stack: Stack = ()) -> Wrapping:
    """Return what DDP would make of its module if it wrapped it now."""
    ignored = {name.removeprefix(".") for name in model.parameters_to_ignore}
    named = model.module.named_parameters()
    return Wrapping(
        stack, {id(p): name for name, p in named if p.requires_grad and name not in ignored}
    )


class Wrappers:
    def __init__(self) -> None:
        # By id, since the garbage collector clears weak references before a model's `__del__`.
        self._ddp: dict[int, tuple[weakref.ref[Any], Wrapping]] = {}

    def ddp_models(self) -> list[Any]:
        """The newest first."""
        models = (reference() for reference, _ in reversed(list(self._ddp.values())))
        return [model for model in models if model is not None]

    def of_ddp(self, model: Any) -> Wrapping | None:
        """None for a copy, which was never constructed."""
        known = self._ddp.get(id(model))
        return known[1] if known else None

    def note_ddp(self, model: Any) -> None:
        self._ddp[id(model)] = weakref.ref(model), ddp_wrapping(model, user_stack(sys._getframe()))

    def forget_ddp(self, model: Any) -> None:
        self._ddp.pop(id(model), None)
