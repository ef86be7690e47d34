"""Lets the plain NCCL world that we make for a test take CPU tensors and `split_group` too.

`cpu:gloo,cuda:nccl` with a `device_id` would allow both, but changes the program: objects and
barriers go over gloo, and `new_group` needs every rank. Here all that works under plain NCCL works
as it does there, and only what would raise is added.
"""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from .recording import NEW_GROUP, around

_CPU = torch.device("cpu")
_DEVICE_TYPES = vars(dist.ProcessGroup)["_device_types"]
_mixed: WeakSet[Any] = WeakSet()  # Groups that the program has shown to be `cpu:gloo,cuda:nccl`.


@cache
def install() -> None:
    around(*NEW_GROUP, _add_gloo)
    around(c10d, "_get_object_coll_device", _device_for_objects)
    around(dist, "split_group", _split)
    setattr(dist.ProcessGroup, "_device_types", property(_device_types))  # noqa: B010
    vars(c10d)["warnings"] = SimpleNamespace(**{**vars(warnings), "warn": _warn})


def _is_plain_nccl(group: Any) -> bool:
    return bool(c10d._world.pg_map.get(group, [""])[0] == dist.Backend.NCCL)


def _add_gloo(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    group, store = create(*args, **kwargs)
    if store is not None and _is_plain_nccl(group) and _CPU not in group._device_types:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        # Lazily, so that making the group waits for nobody, as under plain NCCL.
        if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
            options._devices = [gloo.create_device(interface=interface, lazy_init=True)]
        else:
            options._devices = [gloo.create_default_device(lazy_init=True)]
        backend = gloo(dist.PrefixStore("cpu/", store), group.rank(), group.size(), options)
        name, description = group.group_name, group.group_desc
        group._register_backend(_CPU, dist.ProcessGroup.BackendType.GLOO, backend)
        group._set_group_name(name)  # A group reads these from any one of its backends.
        group._set_group_desc(description)
    return group, store


def _device_types(group: Any) -> Any:
    """`async_save` refuses plain NCCL, and counts on its thread's objects going over gloo."""
    if sys._getframe(1).f_code.co_name == "async_save":
        _mixed.add(group)
    return _DEVICE_TYPES.__get__(group)


def _device_for_objects(choose: Callable[..., str], group: Any = None) -> str:
    group = group or dist.group.WORLD
    return "cuda" if _is_plain_nccl(group) and group not in _mixed else choose(group)


def _split(split: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if getattr(dist.group.WORLD, "bound_device_id", None):
        return split(*args, **kwargs)
    return _split_by_new_group(*args, **kwargs)


def _split_by_new_group(
    parent_pg: Any = None,
    split_ranks: list[list[int]] | None = None,
    timeout: Any = None,
    pg_options: Any = None,
    group_desc: str | None = None,
    backend: str | None = None,
) -> Any:
    if not split_ranks:
        raise ValueError("split_ranks cannot be None or empty")
    members = dist.get_process_group_ranks(parent_pg)
    own: Any = dist.GroupMember.NON_GROUP_MEMBER
    for part in split_ranks:
        ranks = [members[place] for place in part]
        group = dist.new_group(
            ranks,
            timeout,
            backend,
            pg_options,
            use_local_synchronization=len(members) < dist.get_world_size(),
            group_desc=group_desc,
        )
        if dist.get_rank() in ranks:
            own = group
    return own


def _warn(message: Any, category: Any = None, stacklevel: int = 1, **kwargs: Any) -> None:
    """torch asks for a `device_id`, in a call of `init_process_group` that is not the user's."""
    if not str(message).startswith("barrier(): using the device under current context"):
        warnings.warn(message, category, stacklevel=stacklevel + 1, **kwargs)
