"""Knows the models of a process, and which of them each optimizer trains."""

from __future__ import annotations

import gc
import operator
import weakref
from collections import Counter
from collections.abc import Hashable
from itertools import chain, compress, tee
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._model.records import Stack
from .declarations import BareTensors, Declaration, GroupOf, UnwrappedModule, held_by
from .model import Model, RecordsPosition

# A program may make a new model and optimizer in each step, as meta-learning does.
_MOST_SEARCHES = 16  # Of the whole heap, for modules.
_MOST_UNWRAPPED = 64  # Models that no wrapper has.

# An optimizer's tensors that no model has been found for, by id.
Unclaimed = dict[int, torch.Tensor]


class Trained(NamedTuple):
    """The models that one optimizer's steps bear on."""

    held: list[Model]  # It holds some of their parameters.
    # It holds no parameter of a wrapped model, and no optimizer holds any of these. So it may be
    # training master copies of them.
    copied: list[Model]
    is_final: bool  # Otherwise it holds parameters of a model that has yet to begin.


class Registry:
    """The models of this process, whose owners it does not keep alive.

    A wrapped model is added when it is wrapped. Any other is found through its optimizer, whose
    tensors are *claimed* in turn: by the wrapped models, then by the outermost modules on the heap,
    and what is left as bare tensors.
    """

    def __init__(self, group_of: GroupOf) -> None:
        self.changes = 0  # An answer of `trained_by` from before a change is out of date.
        # By the owner's id, since the garbage collector clears weak references before `__del__`.
        self.by_owner: dict[int, list[Model]] = {}
        self._group_of = group_of
        self._made: Counter[Hashable] = Counter()
        self._outermost: list[weakref.ref[nn.Module]] = []  # As of the latest search.
        self._searches = self._unwrapped = 0

    def alive(self) -> list[tuple[Model, Any]]:
        """Return each model with its owner."""
        alive = []
        for models in list(self.by_owner.values()):
            for model in models:
                owner = model.owner()
                if owner is not None:
                    alive.append((model, owner))
        return alive

    def add(
        self,
        owner: Any,
        declaration: Declaration,
        kind: Hashable,
        at: RecordsPosition,
        stack: Stack = (),
    ) -> Model:
        """Follow a new model. The ranks that share it must make those of a `kind` in one order."""
        model = Model(weakref.ref(owner), declaration, self._made[kind], stack, at)
        self._made[kind] += 1
        self.by_owner[id(owner)] = [*self.by_owner.get(id(owner), ()), model]
        self.changes += 1
        return model

    def remove(self, model: Model, owner: Any) -> None:
        models = self.by_owner.pop(id(owner), [])
        others = [each for each in models if each is not model]
        if others:
            self.by_owner[id(owner)] = others
        self.changes += 1

    def is_trained_elsewhere(self, model: Model) -> bool:
        """Return whether another optimizer goes on with any of this model's bare tensors."""
        if not isinstance(model.declaration, BareTensors):
            return False
        for other, _ in self.alive():
            if other is model or not isinstance(other.declaration, BareTensors):
                continue
            if other.declaration.ids & model.declaration.ids:
                return True
        return False

    def trained_by(self, optimizer: Any, at: RecordsPosition) -> Trained:
        """Find the models of an optimizer's tensors. Those of no model become one, as of `at`."""
        unclaimed = {id(tensor): tensor for tensor in held_by(optimizer)}
        held, unheld = [], []
        is_final = True
        for model, owner in self.alive():
            if not model.is_wrapped:
                continue
            has_some = self._claim(model, owner, unclaimed)
            if not model.declaration.has_begun(owner):
                is_final &= not has_some
            elif has_some:
                held.append(model)
            elif not model.held:
                unheld.append(model)
        copied = unheld if unclaimed and not held else []

        held += self._claim_for_modules(unclaimed, at)
        if self._is_worth_a_search(optimizer, unclaimed):
            self._searches += 1
            self._outermost = [weakref.ref(module) for module in outermost_modules()]
            held += self._claim_for_modules(unclaimed, at)
        held += self._claim_as_bare(optimizer, unclaimed, at)
        return Trained(held, copied, is_final)

    def _claim(self, model: Model, owner: Any, unclaimed: Unclaimed) -> bool:
        """Take a model's tensors out of `unclaimed`, and return whether there were any."""
        before = len(unclaimed)
        was_held = bool(model.held)
        for named in model.declaration.parameters(owner):
            for identity in named.ids:
                if unclaimed.pop(identity, None) is not None:
                    model.held.add(named.name)
        if model.held and not was_held:
            self.changes += 1  # No other optimizer is taken to train copies of it any more.
        return len(unclaimed) < before

    def _is_worth_a_search(self, optimizer: Any, unclaimed: Unclaimed) -> bool:
        """Return whether to search the whole heap for the modules of the unclaimed tensors.

        Only an `nn.Parameter` is looked for, and not one that has been taken as bare already.
        """
        wanted = {key for key, tensor in unclaimed.items() if isinstance(tensor, nn.Parameter)}
        for model in self.by_owner.get(id(optimizer), ()):
            if isinstance(model.declaration, BareTensors):
                wanted -= model.declaration.ids
        return bool(wanted) and self._searches < _MOST_SEARCHES

    def _claim_for_modules(self, unclaimed: Unclaimed, at: RecordsPosition) -> list[Model]:
        """Make or extend a model for each outermost module that has unclaimed tensors."""
        if not unclaimed:
            return []
        places = {identity: place for place, identity in enumerate(unclaimed)}

        def precedence(module: nn.Module) -> tuple[int, list[str], list[int]]:
            """Order the modules alike on every rank, which the heap does not."""
            found = _names_in(module, unclaimed)
            return -len(found), list(found.values()), [places[identity] for identity in found]

        modules = []
        for reference in self._outermost:
            if (module := reference()) is not None:
                modules.append(module)
        models = []
        for module in sorted(modules, key=precedence):
            names = tuple(_names_in(module, unclaimed).values())
            if not names:
                continue
            model = self._unwrapped_model(module, UnwrappedModule(self._group_of), names, at)
            if model and isinstance(model.declaration, UnwrappedModule):
                model.declaration.names.update(names)
                self._claim(model, module, unclaimed)
                models.append(model)
        return models

    def _claim_as_bare(
        self, optimizer: Any, unclaimed: Unclaimed, at: RecordsPosition
    ) -> list[Model]:
        if not unclaimed:
            return []
        model = self._unwrapped_model(optimizer, BareTensors(self._group_of), len(unclaimed), at)
        if not model or not isinstance(model.declaration, BareTensors):
            return []
        model.declaration.ids = set(unclaimed)
        self._claim(model, optimizer, unclaimed)
        return [model]

    def _unwrapped_model(
        self, owner: Any, declaration: Declaration, kind: Hashable, at: RecordsPosition
    ) -> Model | None:
        """Return the owner's model of parameters that no wrapper has, which may be a new one."""
        for model in self.by_owner.get(id(owner), ()):
            if not model.is_wrapped:
                return model
        if self._unwrapped == _MOST_UNWRAPPED:
            return None
        self._unwrapped += 1
        return self.add(owner, declaration, kind, at)


def _names_in(module: nn.Module, tensors: Unclaimed) -> dict[int, str]:
    """Return the module's name for each of these tensors that it has, by the tensor's id."""
    names = {}
    for name, parameter in nn.Module.named_parameters(module):
        if id(parameter) in tensors:
            names[id(parameter)] = name
    return names


def outermost_modules() -> list[nn.Module]:
    """Search the heap for modules that are in no other. A parameter does not know its module."""
    # The last of these statements does all the work, and runs no Python code. So no other thread
    # runs while all objects are held, which would break a tuple that it was building.
    objects, again = tee(chain.from_iterable(map(operator.call, [gc.get_objects])))
    are_modules = map(type.__subclasscheck__.__get__(nn.Module), map(type, again))
    modules = list(compress(objects, are_modules))

    built = [module for module in modules if {"_parameters", "_modules"} <= vars(module).keys()]
    inner: set[int] = set()
    for module in built:
        inner.update(map(id, nn.Module.children(module)))
    return [module for module in built if id(module) not in inner]
