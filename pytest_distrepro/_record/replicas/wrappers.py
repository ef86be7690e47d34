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
    reduced = {}
    for name, parameter in model.module.named_parameters():
        if parameter.requires_grad and name not in ignored:
            reduced[id(parameter)] = name
    return Wrapping(stack, reduced)


class Wrappers:
    def __init__(self) -> None:
        # By id, since the garbage collector clears weak references before a model's `__del__`.
        self._ddp: dict[int, tuple[weakref.ref[Any], Wrapping]] = {}

    def ddp_models(self) -> list[Any]:
        """Return the DDP models that are alive, the newest first."""
        models = []
        for reference, _ in reversed(list(self._ddp.values())):
            if (model := reference()) is not None:
                models.append(model)
        return models

    def of_ddp(self, model: Any) -> Wrapping | None:
        """Return how a model was wrapped, or None for a copy, whose constructor never ran."""
        known = self._ddp.get(id(model))
        return known[1] if known else None

    def note_ddp(self, model: Any) -> None:
        self._ddp[id(model)] = weakref.ref(model), ddp_wrapping(model, user_stack(sys._getframe()))

    def forget_ddp(self, model: Any) -> None:
        self._ddp.pop(id(model), None)
