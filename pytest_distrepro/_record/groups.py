"""Gives each process group a name that means the same on every rank, and notes its life."""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import count
from typing import Any

import torch.distributed as dist

from .._model.channel import Destroyed, EventWriter
from .._model.records import DEFAULT_GROUP, Group, Meeting
from .stacks import user_stack
from .waiting import Wait, Waiting


class Groups:
    def __init__(self, events: EventWriter, waiting: Waiting, rank: int, size: int) -> None:
        self.launcher_is_calling = False  # On GPUs, the launcher passes device_id.
        self._events, self._waiting = events, waiting
        self._place = rank, size
        self._known: dict[str, Group] = {}  # By torch's name.
        self._default: Group | None = None
        self._destroyed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._kept: list[Any] = []
        self._generation = 0  # torch reuses its names once the default group is destroyed.
        self._meetings, self._stores = count(), count()

    @contextmanager
    def meeting(self, meeting: Meeting) -> Iterator[None]:
        self._events.send(meeting)
        with self._waiting.on(Wait(meeting=next(self._meetings))):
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
        return Group(f"{name}@rank{self._place[0]}", tuple(range(size)), paired=False)

    def _lasting(self, name: str) -> str:
        return name if self._generation <= 1 else f"{name}@{self._generation}"

    def _register(self, torch_name: str, group: Group) -> Group:
        self._known[torch_name] = group
        self._events.send(group)
        return group

    def create(self, helper: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        given = inspect.signature(helper).bind(*args, **kwargs).arguments
        torch_name, size, backend = given["group_name"], given["group_size"], str(given["backend"])
        ranks = tuple(given["global_ranks_in_group"])
        has_device = given.get("device_id") is not None or self.launcher_is_calling
        is_default = not dist.is_initialized()
        if is_default:
            self._known.clear()
            self._generation += 1
            ours = (given["group_rank"], size) == self._place
            name, ranks = DEFAULT_GROUP, tuple(range(size))
        else:
            ours = bool(self._default and self._default.paired)
            has_device |= bool(self._default and self._default.has_device)
            # A group of one connects to nobody, so ranks get away with making only their own.
            name = f"{torch_name}/{ranks[0]}" if len(ranks) == 1 else torch_name
        simulated = "fake" in backend
        group = Group(
            self._lasting(name) if ours or simulated else f"{name}@rank{self._place[0]}",
            ranks,
            _label(given.get("group_desc")),
            cpu_only=not is_default and _asked_for_gloo(),
            has_device=has_device,
            paired=ours and not simulated,
        )
        if is_default:
            self._default = group
        if self._place[0] in ranks or not group.paired:
            self._register(torch_name, group)
        call: Any = "init_process_group" if is_default else "new_group"
        meeting = Meeting(call, self._lasting(name), ranks, user_stack(sys._getframe()))
        meets = group.paired or (is_default and not simulated and size == self._place[1])
        with self.meeting(meeting) if meets else nullcontext():
            return helper(*args, **kwargs)

    def connect(self, make_store: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A script that hosts its own store waits for late ranks here, before any group exists."""
        __tracebackhide__ = True
        given = inspect.signature(make_store).bind(*args, **kwargs).arguments
        if given["world_size"] != self._place[1]:
            return make_store(*args, **kwargs)
        name, everyone = f"store {next(self._stores)}", tuple(range(self._place[1]))
        with self.meeting(
            Meeting("init_process_group", name, everyone, user_stack(sys._getframe()))
        ):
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


def _label(description: str | None) -> str:
    return "" if description in (None, "undefined", "default_pg") else str(description)


def _asked_for_gloo() -> bool:
    """Whether the `new_group` call under way named its backend. Later it is filled in."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not inspect.unwrap(dist.new_group).__code__:
        frame = frame.f_back
    return bool(frame and frame.f_locals.get("backend") == "gloo")
