"""Gives each process group a name that means the same on every rank, and notes its life."""

from __future__ import annotations

import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from typing import Any

import torch.distributed as dist

from .._model import backends
from .._model.channel import Destroyed, EventWriter, Identity
from .._model.records import DEFAULT_GROUP, Group, Meeting
from .stacks import user_stack
from .waiting import Awaited, Waiting

_UNSEEN = Group(DEFAULT_GROUP, (), has_device=False, paired=False)  # Made on import, before us.


class Groups:
    def __init__(self, events: EventWriter, waiting: Waiting, identity: Identity | None) -> None:
        self.launcher_is_calling = False  # On GPUs, the launcher passes device_id.
        self._events, self._waiting = events, waiting
        self._identity = identity
        self._known: dict[str, Group] = {}  # By torch's name.
        self._default: Group | None = None
        self._destroyed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._kept: list[Any] = []
        self._generation = 0  # torch reuses its names once the default group is destroyed.
        self._meetings, self._stores = count(), count()

    @contextmanager
    def meeting(self, meeting: Meeting) -> Iterator[None]:
        self._events.send(meeting)
        with self._waiting.on(Awaited(meeting=next(self._meetings))):
            yield

    def of(self, process_group: Any) -> Group:
        try:
            return self._known[process_group.group_name]
        except KeyError:  # Split from another group, or built by hand.
            return self._adopt(process_group)
        except RuntimeError:  # It has no name.
            return self._register("", self._foreign("unnamed", process_group.size()))

    def names(self) -> dict[str, str]:
        """Ours, by torch's."""
        return {name: group.name for name, group in list(self._known.items()) if group.paired}

    def _adopt(self, process_group: Any) -> Group:
        name = process_group.group_name
        group = self._foreign(name, process_group.size())
        if self._default and self._default.paired:
            with suppress(KeyError, ValueError):
                ranks = tuple(dist.get_process_group_ranks(process_group))
                # The parts of one split may share torch's name.
                part = f"{self._lasting(name)}/{min(ranks)}"
                group = Group(part, ranks, _label(process_group.group_desc))
        return self._register(name, group)

    def _foreign(self, name: str, size: int) -> Group:
        return Group(self._unshared(name), tuple(range(size)), paired=False)

    def _unshared(self, name: str) -> str:
        """A name that no other rank has."""
        owner = self._identity.rank if self._identity else f"-pid{os.getpid()}"
        return f"{name}@rank{owner}"

    def _lasting(self, name: str) -> str:
        return name if self._generation <= 1 else f"{name}@{self._generation}"

    def _identify(self, rank: int, size: int) -> Identity:
        """Unless a launcher has said so, the first world that the process joins tells who it is."""
        if self._identity is None:
            self._identity = Identity(rank, size)
            self._events.send(self._identity)
        return self._identity

    def _register(self, torch_name: str, group: Group) -> Group:
        self._known[torch_name] = group
        self._events.send(group)
        return group

    def adopt_default(self) -> None:
        """For a recorder that is attached after `init_process_group`."""
        size = self._identify(dist.get_rank(), dist.get_world_size()).size
        self._generation += 1
        self._default = Group(
            DEFAULT_GROUP, tuple(range(size)), has_device=self.launcher_is_calling
        )
        self._register(getattr(dist.group.WORLD, "group_name", ""), self._default)

    def create(self, helper: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        given = inspect.signature(helper).bind(*args, **kwargs).arguments
        meeting = self._new_group(given) if dist.is_initialized() else self._new_world(given)
        if meeting is None:
            return helper(*args, **kwargs)
        with self.meeting(meeting):
            return helper(*args, **kwargs)

    def _new_world(self, given: dict[str, Any]) -> Meeting | None:
        """Register the default group. Return the meeting, if this world's ranks are to come."""
        rank, size = given["group_rank"], given["group_size"]
        identity = self._identify(rank, size)
        self._known.clear()
        self._generation += 1
        everyone = tuple(range(size))
        self._default = self._group(DEFAULT_GROUP, everyone, given, ours=identity == (rank, size))
        self._register(given["group_name"], self._default)
        if _is_simulated(given) or size != identity.size:
            return None
        return _meeting("init_process_group", self._lasting(DEFAULT_GROUP), everyone)

    def _new_group(self, given: dict[str, Any]) -> Meeting | None:
        default = self._default or _UNSEEN
        name, ranks = given["group_name"], tuple(given["global_ranks_in_group"])
        # A group of one connects to nobody, so ranks get away with making only their own.
        if len(ranks) == 1:
            name += f"/{ranks[0]}"
        group = self._group(name, ranks, given, ours=default.paired)
        has_device = group.has_device or default.has_device
        group = replace(group, cpu_only=_asked_for_gloo(), has_device=has_device)
        if not group.paired:
            self._register(given["group_name"], group)
            return None
        if dist.get_rank() in ranks:
            self._register(given["group_name"], group)
        return _meeting("new_group", group.name, ranks)

    def _group(self, name: str, ranks: tuple[int, ...], given: dict[str, Any], ours: bool) -> Group:
        simulated = _is_simulated(given)
        return Group(
            self._lasting(name) if ours or simulated else self._unshared(name),
            ranks,
            _label(given.get("group_desc")),
            has_device=given.get("device_id") is not None or self.launcher_is_calling,
            paired=ours and not simulated,
        )

    def connect(self, make_store: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A script that hosts its own store waits for late ranks here, before any group exists."""
        __tracebackhide__ = True
        given = inspect.signature(make_store).bind(*args, **kwargs).arguments
        size = self._identify(given["rank"], given["world_size"]).size
        if given["world_size"] != size:
            return make_store(*args, **kwargs)
        name = f"store {next(self._stores)}"
        with self.meeting(_meeting("init_process_group", name, tuple(range(size)))):
            return make_store(*args, **kwargs)

    def destroy(self, shutdown: Callable[..., Any], process_group: Any) -> Any:
        self._events.send(Destroyed(self.of(process_group).name, user_stack(sys._getframe())))
        self._destroyed.add(process_group)
        return shutdown(process_group)

    def outlive(self, process_group: Any) -> None:
        """Keep a destroyed group from being freed by the DDP model that last used it.

        DDP's reducer would join gloo's threads while it holds the GIL, which one of them may still
        need. That race is torch's, at the end of a healthy script, and would be a false alarm.
        """
        if process_group in self._destroyed:
            self._kept.append(process_group)


def _meeting(call: Any, name: str, ranks: tuple[int, ...]) -> Meeting:
    return Meeting(call, name, ranks, user_stack(sys._getframe()))


def _is_simulated(given: dict[str, Any]) -> bool:
    return backends.FAKE.name in str(given["backend"])  # It may be a list: "cpu:fake,cuda:fake".


def _label(description: str | None) -> str:
    return "" if description in (None, "undefined", "default_pg") else str(description)


def _asked_for_gloo() -> bool:
    """Whether the `new_group` call under way named its backend. Later it is filled in."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not inspect.unwrap(dist.new_group).__code__:
        frame = frame.f_back
    return bool(frame and frame.f_locals.get("backend") == backends.GLOO.name)
