"""Says what parameters a model has, and which ranks the program has declared to share each.

There is a class for each kind of model. Its methods are given the model's *owner*, the object with
which the model's life ends. They keep neither the owner nor any parameter alive.
"""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._model.records import Group
from ..._model.replicas import Declarer, Standing, Sync
from ..._torch_private import replicas as private
from ..._torch_private.lazy import is_dtensor

GroupOf = Callable[[Any], Group]  # Our name and members for one of torch's process groups.


class Named(NamedTuple):
    """One parameter of a model."""

    name: str
    parameter: torch.Tensor
    data: torch.Tensor  # The part of it that this rank holds.
    ids: tuple[int, ...]  # Of the tensors that an optimizer may hold for it.


class Sharing(NamedTuple):
    """One group of ranks that share a parameter, and on what terms."""

    group: Group | None  # None stands for the whole world.
    declared_by: Declarer
    standing: Standing


UNSHARED = Sharing(None, "nothing", Standing.UNSHARED)


def _named(name: str, parameter: torch.Tensor) -> Named:
    return Named(name, parameter, private.local(parameter), (id(parameter),))


class Declaration(ABC):
    """How to read one kind of model: its parameters, and the groups that have replicas of each."""

    def __init__(self, group_of: GroupOf) -> None:
        self.group_of = group_of

    @abstractmethod
    def parameters(self, owner: Any) -> Iterator[Named]: ...

    @abstractmethod
    def roles(self, owner: Any, named: Named) -> list[Sharing]:
        """Return a role for each group that has replicas of the parameter."""

    def has_begun(self, owner: Any) -> bool:
        """Return whether the model is ready to be read."""
        return True

    def sync(self) -> Sync:
        """Return whether the program has asked for the latest gradients to stay on their ranks."""
        return "always"

    def may_be_shards(self, parameters: list[Named]) -> set[str]:
        """Return the names of the plain tensors that could be shards made by hand.

        These are the parameters of any module that has a matrix.
        """
        with_matrix = set()
        for named in parameters:
            if named.data.ndim > 1:
                with_matrix.add(named.name.rpartition(".")[0])
        return {each.name for each in parameters if each.name.rpartition(".")[0] in with_matrix}

    def _dtensor_roles(self, parameter: torch.Tensor, fsdp_groups: list[Any]) -> list[Sharing]:
        """Return a role for each dimension of its mesh along which a DTensor is replicated.

        A plain tensor has none, and neither has a DTensor whose mesh leaves this rank out.
        """
        if not is_dtensor(parameter) or parameter.device_mesh.get_coordinate() is None:
            return []
        roles = []
        for dimension, placement in enumerate(parameter.placements):
            if not placement.is_replicate():
                continue
            try:
                group = parameter.device_mesh.get_group(dimension)
            except RuntimeError:  # The mesh has outlived its groups.
                break
            declarer: Declarer = "FSDP" if group in fsdp_groups else "DTensor"
            roles.append(Sharing(self.group_of(group), declarer, Standing.MANAGED))
        return roles


class DDPModule(Declaration):
    """The owner is the module inside the wrapper, which may outlive it."""

    def __init__(self, group_of: GroupOf, wrapper: Any) -> None:
        super().__init__(group_of)
        self.group = group_of(wrapper.process_group)
        self.wrapper_id = id(wrapper)
        self._wrapper = weakref.ref(wrapper)
        ignored = private.ddp_ignores(wrapper)
        self._standings = {}
        for name, parameter in wrapper.module.named_parameters():
            if name in ignored:
                self._standings[name] = Standing.IGNORED
            elif parameter.requires_grad:
                self._standings[name] = Standing.MANAGED
            else:
                self._standings[name] = Standing.FROZEN

    def parameters(self, owner: nn.Module) -> Iterator[Named]:
        for name, parameter in owner.named_parameters():
            yield _named(name, parameter)

    def roles(self, owner: nn.Module, named: Named) -> list[Sharing]:
        roles = self._dtensor_roles(named.parameter, [])
        standing = self._standings.get(named.name, Standing.ADDED)
        if standing is Standing.IGNORED and not _is_plain(named.parameter):
            return roles
        return [*roles, Sharing(self.group, "DDP", standing)]

    def sync(self) -> Sync:
        wrapper = self._wrapper()
        if wrapper is None:
            return "always"
        if private.ddp_runs_local_sgd(wrapper):
            return "local SGD"
        if not wrapper.require_forward_param_sync:
            return "no_sync"
        return "always"


class _Sharded(Declaration):
    """Either FSDP. Only a root has parameters, and its first forward pass shows that it is one."""

    def __init__(self, group_of: GroupOf, ignored: set[int]) -> None:
        """`ignored` has the ids of the parameters that any wrapper was told to leave alone."""
        super().__init__(group_of)
        self._ignored = ignored

    def has_begun(self, owner: Any) -> bool:
        return private.is_root(owner)

    def _plain_roles(self, parameter: torch.Tensor, groups: list[Any]) -> list[Sharing]:
        """Return the roles of a tensor inside the model that FSDP does not manage."""
        if not parameter.requires_grad:
            return []
        standing = Standing.IGNORED if id(parameter) in self._ignored else Standing.ADDED
        return [Sharing(self.group_of(group), "FSDP", standing) for group in groups]


class FullyShardedModule(_Sharded):
    """The owner is the state that `fully_shard` attaches to a module."""

    def parameters(self, owner: Any) -> Iterator[Named]:
        if private.is_nested(owner):
            return
        sharded = private.sharded_by_unsharded(owner)
        for module in private.sharded_modules(owner):
            for name, parameter in module.named_parameters():
                yield _named(name, sharded.get(id(parameter), parameter))

    def roles(self, owner: Any, named: Named) -> list[Sharing]:
        groups = private.data_parallel_groups(owner)
        if is_dtensor(named.parameter):
            return self._dtensor_roles(named.parameter, groups)
        return self._plain_roles(named.parameter, groups)


class FlatShardedModule(_Sharded):
    """The owner is FSDP1's wrapper."""

    def parameters(self, owner: nn.Module) -> Iterator[Named]:
        if private.is_nested(owner):
            return
        for unit, wrapper in private.fsdp1_units(owner):
            flat = private.flat_parameter(wrapper)
            ids = tuple(map(id, [flat, *private.originals_in(flat)]))
            yield Named(_flat_name(unit), flat, private.shard_of(flat), ids)
        for name, parameter in owner.named_parameters():
            if not private.is_flattened(parameter):
                yield _named(private.unwrapped_name(name), parameter)

    def roles(self, owner: nn.Module, named: Named) -> list[Sharing]:
        wrapper = private.fsdp1_wrapper_of(named.parameter, owner)
        if wrapper is None:
            return self._plain_roles(named.parameter, private.fsdp1_groups(owner))
        groups = private.fsdp1_replica_groups(wrapper)
        return [Sharing(self.group_of(group), "FSDP", Standing.MANAGED) for group in groups]


class _Unwrapped(Declaration):
    """Parameters that an optimizer trains, and that no wrapper has."""

    def roles(self, owner: Any, named: Named) -> list[Sharing]:
        if _is_plain(named.parameter):
            return [Sharing(None, "nothing", Standing.UNDECLARED)]
        return self._dtensor_roles(named.parameter, [])

    def may_be_shards(self, parameters: list[Named]) -> set[str]:
        """A program that has DTensors leaves the sharding to them."""
        if any(is_dtensor(named.parameter) for named in parameters):
            return set()
        return super().may_be_shards(parameters)


class UnwrappedModule(_Unwrapped):
    """The owner is the outermost module that has the parameters."""

    def __init__(self, group_of: GroupOf) -> None:
        super().__init__(group_of)
        self.names: set[str] = set()  # The module's other parameters may be a wrapper's.

    def parameters(self, owner: nn.Module) -> Iterator[Named]:
        for name, parameter in nn.Module.named_parameters(owner):
            if name in self.names:
                yield _named(name, parameter)


class BareTensors(_Unwrapped):
    """The owner is the optimizer, as no module has these tensors."""

    def __init__(self, group_of: GroupOf) -> None:
        super().__init__(group_of)
        self.ids: set[int] = set()

    def parameters(self, owner: Any) -> Iterator[Named]:
        for place, parameter in enumerate(held_by(owner)):
            if id(parameter) in self.ids:
                yield _named(f"parameter {place}", parameter)

    def may_be_shards(self, parameters: list[Named]) -> set[str]:
        """Even a vector may be one, as the flat partitions of ZeRO are."""
        return {named.name for named in parameters if named.data.ndim}


def held_by(optimizer: Any) -> list[torch.Tensor]:
    parameters: list[torch.Tensor] = []
    for group in optimizer.param_groups:
        parameters.extend(group["params"])
    return parameters


def _is_plain(parameter: torch.Tensor) -> bool:
    return not is_dtensor(parameter) and not private.is_flattened(parameter)


def _flat_name(unit: str) -> str:
    return f"{unit}._flat_param".removeprefix(".")
