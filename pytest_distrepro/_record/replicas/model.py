"""One model of a process: its parameters in sets, and what is known of how it is trained."""

from __future__ import annotations

import hashlib
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from ..._model.records import Stack
from ..._model.replicas import Moment, ReplicaSet, Snapshot, Standing, Sync, Traffic
from .declarations import UNSHARED, BareTensors, Declaration, Named, Sharing, UnwrappedModule

_REMEMBERED_STEPS = 512  # Far more than lie between two snapshots.


class RecordsPosition(NamedTuple):
    """How far a rank's records had come."""

    traffic: Traffic
    records: int
    reductions: int


class ParameterForm(NamedTuple):
    """What a parameter is known by. One that is cast or resized counts as another."""

    name: str
    shape: torch.Size
    dtype: torch.dtype


def form_of(named: Named) -> ParameterForm:
    shape = torch.Size() if nn.parameter.is_lazy(named.data) else named.data.shape
    return ParameterForm(named.name, shape, named.data.dtype)


@dataclass(eq=False)
class ParameterSet:
    """This rank's side of a replica set. Parameters that come later get a set of their own."""

    replica_set: ReplicaSet
    forms: list[ParameterForm]
    # The step after which all were last seen to be finite, and the reductions by then. It is None
    # once they are not.
    last_finite: tuple[int, int] | None
    snapshots: int = 0
    is_fresh: bool = False  # It has a snapshot from after the model's latest step.
    versions: int = 0  # The sum of its parameters' counts of writes, at the latest snapshot.
    sent_stack: Stack | None = None
    began_not_finite: frozenset[str] = frozenset()  # Such as a mask of infinities.
    _collectives: int = 0
    _steps: int = 0

    def moment(self, collectives: int, *, after_step: bool) -> Moment:
        """Return the present moment. One that is after a step counts that step."""
        if collectives != self._collectives:
            self._collectives, self._steps = collectives, 0
        moment = Moment(collectives, self._steps, after_step)
        self._steps += after_step
        return moment


@dataclass(eq=False)
class Model:
    """What is known of one model, from when it is found until its owner is freed.

    The `declaration` says which parameters it has and who shares them. It is asked again at each
    `read`, because a program may add, cast or resize parameters as it trains.
    """

    owner: weakref.ref[Any]
    declaration: Declaration
    serial: int  # Tells models of the same parameters apart, alike on every rank.
    stack: Stack  # Where it was wrapped.
    began_at: RecordsPosition
    sets: list[ParameterSet] = field(default_factory=list)
    steps: int = 0  # Of all its optimizers.
    optimizers: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    held: set[str] = field(default_factory=set)  # The names that some optimizer has held.
    needed_gradient: set[str] = field(default_factory=set)  # At any snapshot.
    latest_step: Snapshot | None = None  # What was known of the latest step with a snapshot.
    stream: Any = None  # The CUDA stream of that step.
    sync: Sync = "always"
    # For each of its latest steps: the optimizer's number for it, and the reductions by its end.
    marks: deque[tuple[int, int]] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_STEPS))
    _known: set[ParameterForm] = field(default_factory=set)

    @property
    def is_wrapped(self) -> bool:
        return not isinstance(self.declaration, UnwrappedModule | BareTensors)

    def read(self, owner: Any) -> dict[ParameterForm, Named]:
        """Return the model's parameters as they are now, and put any new ones into sets."""
        parameters = {form_of(named): named for named in self.declaration.parameters(owner)}
        new: dict[Sharing, list[ParameterForm]] = defaultdict(list)
        for form, named in parameters.items():
            if named.parameter.requires_grad:
                self.needed_gradient.add(named.name)
            if form in self._known or not dist.is_initialized():
                continue
            for role in self._roles(owner, named):
                new[role].append(form)
                self._known.add(form)
        if new:
            shards = self.declaration.may_be_shards(list(parameters.values()))
            for role, forms in new.items():
                replica_set = self._replica_set(role, forms, shards)
                self.sets.append(ParameterSet(replica_set, forms, (0, self.began_at.reductions)))
        return parameters

    def frozen_in(self, of: ParameterSet) -> tuple[int, ...]:
        """Return the places of the parameters that were never trained here.

        If no optimizer was seen to hold any of the model, it is enough to need a gradient.
        """
        trained = self.needed_gradient
        if self.held:
            trained = trained & self.held
        return tuple(place for place, form in enumerate(of.forms) if form.name not in trained)

    def _roles(self, owner: Any, named: Named) -> list[Sharing]:
        """Return the parameter's roles, each with its group. What is trained always has one."""
        world = self.declaration.group_of(dist.group.WORLD)
        roles = []
        for role in self.declaration.roles(owner, named):
            group = role.group or world
            if group.paired and len(group.ranks) > 1:
                roles.append(role._replace(group=group))
        if not roles and named.parameter.requires_grad and world.paired:
            roles.append(UNSHARED._replace(group=world))
        return roles

    def _replica_set(
        self, role: Sharing, forms: list[ParameterForm], shards: set[str]
    ) -> ReplicaSet:
        assert role.group is not None
        identity = role.group.name, role.declared_by, role.standing.value, self.serial, forms
        names = tuple(form.name for form in forms)
        may_be_shards = []
        if role.standing is not Standing.UNSHARED:
            may_be_shards = [place for place, name in enumerate(names) if name in shards]
        return ReplicaSet(
            key=hashlib.blake2b(repr(identity).encode(), digest_size=8).hexdigest(),
            group=role.group.name,
            declared_by=role.declared_by,
            standing=role.standing,
            names=names,
            stack=self.stack,
            sizes=tuple(form.shape.numel() for form in forms),
            may_be_shards=tuple(may_be_shards),
        )
