"""Which parameters a program has declared to be the same on which ranks.

Having been equal at first declares nothing: experts and hand-made shards often start that way.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from torch import nn
from torch.distributed.tensor import DTensor

from ..._model.replicas import Standing
from ..._torch_private import replicas as private
from .wrappers import Wrappers, Wrapping

Trained = Mapping[int, nn.Parameter]  # An optimizer's, by id.


class Replica(NamedTuple):
    name: str
    parameter: nn.Parameter
    process_group: Any
    declared_by: Literal["DDP", "FSDP", "DTensor"]
    standing: Standing = Standing.MANAGED


def models_trained(wrappers: Wrappers, trained: Trained) -> dict[Wrapping, list[Replica]]:
    """All the replicas of each wrapped model that has one of these parameters."""
    found = {}
    unclaimed = set(trained)

    def claims(modules: tuple[nn.Module, ...]) -> list[tuple[str, nn.Parameter]]:
        """A module that was wrapped again belongs to its newest wrapper, which is asked first."""
        named = [pair for module in modules for pair in module.named_parameters()]
        before = len(unclaimed)
        unclaimed.difference_update(id(parameter) for _, parameter in named)
        return named if len(unclaimed) < before else []

    for model in wrappers.ddp_models():
        if (
            unclaimed
            and (wrapping := wrappers.of_ddp(model))
            and (named := claims((model.module,)))
        ):
            found[wrapping] = list(of_ddp(model, wrapping, named))
    for state, wrapping in list(wrappers.fsdp2.items()):
        if private.is_root(state) and (named := claims(private.sharded_modules(state))):
            groups = private.data_parallel_groups(state)
            plain = [pair for pair in named if not isinstance(pair[1], DTensor)]
            found[wrapping] = [
                *(replica for pair in named for replica in of_dtensor(*pair, groups)),
                *_left_out(plain, trained, groups, wrappers),
            ]
    for root, wrapping in list(wrappers.fsdp1.items()):
        if private.is_root(root) and (named := claims((root,))):
            plain = [
                (private.unwrapped_name(n), p) for n, p in named if not private.is_flattened(p)
            ]
            left_out = _left_out(plain, trained, private.fsdp1_groups(root), wrappers)
            found[wrapping] = [*_of_fsdp1(root), *left_out]
    return found


def of_ddp(
    model: Any, wrapping: Wrapping, named: list[tuple[str, nn.Parameter]]
) -> Iterator[Replica]:
    if private.ddp_runs_local_sgd(model):
        return
    ignored = private.ddp_ignores(model)
    for name, parameter in named:
        standing = Standing.ADDED
        if id(parameter) in wrapping.frozen:
            standing = Standing.FROZEN
        elif id(parameter) in wrapping.reduced or name in model.parameters_to_ignore:
            standing = Standing.MANAGED
        if name not in ignored:
            yield Replica(name, parameter, model.process_group, "DDP", standing)


def of_dtensor(name: str, parameter: nn.Parameter, fsdp_groups: list[Any]) -> Iterator[Replica]:
    if not isinstance(parameter, DTensor) or parameter.device_mesh.get_coordinate() is None:
        return
    for dimension, placement in enumerate(parameter.placements):
        if placement.is_replicate():
            try:
                group = parameter.device_mesh.get_group(dimension)
            except RuntimeError:  # The mesh has outlived its groups.
                return
            yield Replica(name, parameter, group, "FSDP" if group in fsdp_groups else "DTensor")


def _of_fsdp1(root: nn.Module) -> Iterator[Replica]:
    for unit, wrapper in private.fsdp1_units(root):
        if group := private.fsdp1_replica_group(wrapper):
            name = f"{unit}._flat_param".removeprefix(".")
            yield Replica(name, private.flat_parameter(wrapper), group, "FSDP")


def _left_out(
    plain: list[tuple[str, nn.Parameter]], trained: Trained, groups: list[Any], wrappers: Wrappers
) -> Iterator[Replica]:
    """Tensors that are trained inside a sharded model, and that FSDP does not manage."""
    for name, parameter in plain:
        if id(parameter) in trained and parameter.requires_grad:
            wrappings = (*wrappers.fsdp1.values(), *wrappers.fsdp2.values())
            ignored = any(id(parameter) in wrapping.ignored for wrapping in wrappings)
            standing = Standing.IGNORED if ignored else Standing.ADDED
            yield from (Replica(name, parameter, group, "FSDP", standing) for group in groups)


def names_in_any_module(parameters: Trained) -> dict[int, str]:
    """For those that no wrapper names. A parameter does not know its module, so this is slow."""
    names = {identity: f"parameter {place}" for place, identity in enumerate(parameters)}
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    built = [module for module in modules if {"_parameters", "_modules"} <= vars(module).keys()]
    inner = {id(child) for module in built for child in nn.Module.children(module)}
    found = [
        (name, id(parameter))
        for module in built
        if id(module) not in inner
        for name, parameter in nn.Module.named_parameters(module)
        if id(parameter) in parameters
    ]
    # Sorted, so that a parameter of several models gets the same name on every rank.
    return names | {identity: name for name, identity in sorted(found)}
