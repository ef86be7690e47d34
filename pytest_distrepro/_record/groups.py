"""Gives each process group a name that means the same on every rank, and records its life.

Calls are paired across ranks by their group's name, and torch's own names do not always serve:

    "default", "1"    The usual names: the default group's, and torch's for the others.
    "1@2"             torch reuses names after `destroy_process_group`. This is in the second world.
    "1/4"             torch gives the parts of a split one name. This part's lowest rank is 4.
    "1@rank3"         The group's members are not known, so its calls are not paired at all.

A *meeting* is a call that waits for other ranks and is no collective, such as `new_group`.
"""

from __future__ import annotations

import inspect
import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import torch.distributed as dist

from .._model import backends
from .._model.channel import Destroyed, EventWriter, Identity
from .._model.records import CPU_LANE, DEFAULT_GROUP, Group, Meeting
from .._torch_private import nccl
from .._torch_private import recording as private
from .calls import has_nccl
from .gpu.cards import Cards
from .gpu.settings import GroupSettings, group_settings
from .gpu.streams import Streams
from .stacks import user_stack
from .waiting import Awaited, Waiting

_Made = tuple[Any, Any]  # A new process group, and its store.

# Stands for a default group that was made during an import, before the recorder was attached.
_UNSEEN = Group(DEFAULT_GROUP, (), has_device=False, paired=False)


class Groups:
    """Hooks the making and destroying of groups, and knows the groups of this process."""

    def __init__(
        self,
        events: EventWriter,
        waiting: Waiting,
        streams: Streams,
        cards: Cards,
        identity: Identity | None,
    ) -> None:
        self.launcher_is_calling = False  # On GPUs, the launcher sets the device.
        self.timeouts: dict[str, float] = {}  # Seconds, by group.
        self.has_changed_timeout = False
        self._events, self._waiting, self._streams, self._cards = events, waiting, streams, cards
        self._identity = identity
        self._known: dict[str, Group] = {}  # By torch's name.
        self._settings: dict[str, GroupSettings] = {}  # Of the NCCL groups, by our name.
        self._default: Group | None = None
        self._destroyed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._kept: list[Any] = []
        self._is_leaving = False
        # torch reuses its names once the default group is destroyed. Only the worlds that have
        # all ranks are counted, so that all ranks count alike.
        self._generation = 0
        self._splits: Counter[str] = Counter()  # By parent group.
        self._meetings, self._stores = count(), count()

    @contextmanager
    def meeting(self, meeting: Meeting) -> Iterator[None]:
        """Record a meeting, and note that this thread waits in it while inside the block."""
        self._events.send(meeting)
        with self._waiting.on(Awaited(meeting=next(self._meetings))):
            yield

    def of(self, process_group: Any) -> Group:
        """Return our description of one of torch's groups."""
        try:
            return self._known[process_group.group_name]
        except KeyError:  # It was split from another group, or built by hand.
            return self._adopt(process_group)
        except RuntimeError:  # It has no name.
            return self._register("", self._unpaired("unnamed", process_group.size()))

    def cpu_lane(self, group: Group, process_group: Any) -> str:
        """Return the name under which a group's calls on gloo are paired.

        A group may have both NCCL and gloo, and neither backend orders its calls with the other's.
        """
        if not group.paired or not has_nccl(process_group):
            return group.name
        lane = replace(group, name=group.name + CPU_LANE, cpu_only=True)
        self._events.send(lane)
        return lane.name

    def names(self) -> dict[str, str]:
        """Return our names of the paired groups, by torch's names."""
        return {name: group.name for name, group in list(self._known.items()) if group.paired}

    def settings(self, name: str) -> GroupSettings:
        return self._settings.get(name, GroupSettings())

    def nccl_backends(self) -> set[str]:
        """Return the names of the NCCL backends that this rank's groups have."""
        return {group.nccl for group in list(self._known.values()) if group.nccl}

    def _adopt(self, process_group: Any) -> Group:
        """Describe a group that we did not see being made."""
        name = process_group.group_name
        group = self._unpaired(name, process_group.size())
        if self._default and self._default.paired:
            with suppress(KeyError, ValueError):
                ranks = self._processes(dist.get_process_group_ranks(process_group))
                # The parts of one split may share torch's name.
                part = f"{self._in_this_world(name)}/{min(ranks)}"
                group = Group(part, ranks, _label(process_group.group_desc))
        return self._register(name, _as_made(group, process_group))

    def _processes(self, ranks: Iterable[int]) -> tuple[int, ...]:
        """Return our numbers for ranks of the present world, which may have numbered them anew."""
        if self._default is None or not self._default.paired:
            return tuple(ranks)
        return tuple(self._default.ranks[rank] for rank in ranks)

    def _unpaired(self, name: str, size: int) -> Group:
        return Group(self._unshared(name), tuple(range(size)), paired=False)

    def _unshared(self, name: str) -> str:
        """Return a form of the name that no other rank has."""
        owner = self._identity.rank if self._identity else f"-pid{os.getpid()}"
        return f"{name}@rank{owner}"

    def _in_this_world(self, name: str) -> str:
        """Return a form of the name that no earlier world has used."""
        return name if self._generation <= 1 else f"{name}@{self._generation}"

    def _identify(self, rank: int, size: int) -> Identity:
        """Return which rank this process is. Without a launcher of ours, its first world tells."""
        if self._identity is None:
            self._identity = Identity(rank, size)
            self._events.send(self._identity)
        return self._identity

    def _register(self, torch_name: str, group: Group) -> Group:
        self._known[torch_name] = group
        if group.nccl:
            settings = group_settings(group.nccl)
            self._settings[group.name] = settings
            if settings.wait_blocks:
                self._waiting.blocking_groups.add(group.name)
        self._events.send(group)
        return group

    def adopt_default(self) -> None:
        """Describe the default group, if the recorder is attached after `init_process_group`."""
        size = self._identify(dist.get_rank(), dist.get_world_size()).size
        self._generation += 1
        group = Group(DEFAULT_GROUP, tuple(range(size)), has_device=self.launcher_is_calling)
        self._default = _as_made(group, dist.group.WORLD)
        self._register(getattr(dist.group.WORLD, "group_name", ""), self._default)

    def create(self, helper: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Hook the helper that both `init_process_group` and `new_group` make their group with."""
        __tracebackhide__ = True
        given = inspect.signature(helper).bind(*args, **kwargs).arguments
        make = partial(helper, *args, **kwargs)
        if dist.is_initialized():
            return self._new_group(given, make)
        return self._new_world(given, make)

    def _new_world(self, given: dict[str, Any], make: Callable[[], _Made]) -> _Made:
        __tracebackhide__ = True
        rank, size = given["group_rank"], given["group_size"]
        identity = self._identify(rank, size)
        self._known.clear()
        self._is_leaving = False
        everyone = tuple(range(size))
        has_all_ranks = size == identity.size and not _is_simulated(given)
        if has_all_ranks:
            self._generation += 1
        group = self._group(DEFAULT_GROUP, everyone, given, ours=has_all_ranks)
        if not self.launcher_is_calling and backends.GLOO.name in str(given["backend"]):
            group = replace(group, names_gloo=True)
        if not has_all_ranks:
            self._default = self._register(given["group_name"], group)
            return make()

        meeting = _meeting("init_process_group", group.name, everyone)
        self._note_card(group, meeting, given)
        numbering = None
        if self._generation > 1 or rank != identity.rank:
            numbering = _Numbering(given["store"], self._generation, rank, identity)
        with self.meeting(meeting):
            made = make()
        group = _as_made(group, made[0], given.get("backend_options"))
        if numbering:
            processes = numbering.processes()
            if processes:
                group = replace(group, ranks=processes)
            else:
                group = self._unpaired(group.name, size)
        self._default = self._register(given["group_name"], group)
        return made

    def _new_group(self, given: dict[str, Any], make: Callable[[], _Made]) -> _Made:
        __tracebackhide__ = True
        default = self._default or _UNSEEN
        name = given["group_name"]
        ranks = self._processes(given["global_ranks_in_group"])
        # A group of one connects to nobody, so ranks get away with making only their own.
        if len(ranks) == 1:
            name += f"/{ranks[0]}"
        group = self._group(name, ranks, given, ours=default.paired)
        has_device = group.has_device or default.has_device
        group = replace(group, cpu_only=_asked_for_gloo(), has_device=has_device)
        is_member = dist.get_rank() in given["global_ranks_in_group"]
        backend, options = str(given["backend"]), given.get("backend_options")
        with ExitStack() as meetings:
            if group.paired:
                meetings.enter_context(self.meeting(_meeting("new_group", group.name, ranks)))
            # A split of the default communicator takes the ranks outside the group too.
            can_split = default.paired and default.nccl
            if can_split and nccl.splits_default_group(backend, options, is_member=is_member):
                meetings.enter_context(self._splitting("new_group", default))
            made = make()
        if is_member or not group.paired:
            self._register(given["group_name"], _as_made(group, made[0], options))
        return made

    def split(self, split: Callable[..., Any], parent: Any, *args: Any, **kwargs: Any) -> Any:
        """Hook `split_group`. On NCCL it waits for every rank of the parent."""
        __tracebackhide__ = True
        group = self.of(parent)
        if not group.paired or not has_nccl(parent):
            return split(parent, *args, **kwargs)
        with self._splitting("split_group", group):
            return split(parent, *args, **kwargs)

    def _splitting(self, call: Any, parent: Group) -> AbstractContextManager[None]:
        """Return the meeting for the next split of a group. NCCL pairs splits by their order."""
        self._splits[parent.name] += 1
        name = f"split {self._splits[parent.name]} of {parent.name}"
        return self.meeting(replace(_meeting(call, name, parent.ranks), splits=True))

    def _note_card(self, group: Group, meeting: Meeting, given: dict[str, Any]) -> None:
        """Note the GPU that `device_id` binds a new world to."""
        device = given.get("device_id")
        if device is None or given["backend"] == backends.GLOO.name:
            return
        if device.type == backends.NCCL.device:
            self._cards.note_group(group.name, meeting, device.index or 0)

    def _group(self, name: str, ranks: tuple[int, ...], given: dict[str, Any], ours: bool) -> Group:
        """Describe a group that is about to be made. `ours` says that we know all its members."""
        simulated = _is_simulated(given)
        name = self._in_this_world(name) if ours or simulated else self._unshared(name)
        if timeout := given.get("timeout"):
            self.timeouts[name] = timeout.total_seconds()
        return Group(
            name,
            ranks,
            _label(given.get("group_desc")),
            has_device=self.launcher_is_calling,
            paired=ours and not simulated,
        )

    def connect(self, make_store: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Hook the making of the store, where ranks wait for each other before any group exists."""
        __tracebackhide__ = True
        given = inspect.signature(make_store).bind(*args, **kwargs).arguments
        size = self._identify(given["rank"], given["world_size"]).size
        if given["world_size"] != size:
            return make_store(*args, **kwargs)
        name = f"store {next(self._stores)}"
        with self.meeting(_meeting("init_process_group", name, tuple(range(size)))):
            return make_store(*args, **kwargs)

    def set_timeout(self, change: Callable[..., None], process_group: Any, timeout: Any) -> None:
        __tracebackhide__ = True
        change(process_group, timeout)
        self.has_changed_timeout = True
        self.timeouts[self.of(process_group).name] = timeout.total_seconds()

    def destroy(self, shutdown: Callable[..., Any], process_group: Any) -> Any:
        """Hook `shutdown`. NCCL waits for the group's calls, then for the members on this host."""
        __tracebackhide__ = True
        name = self._note_destroyed(process_group)
        group = self.of(process_group)
        if not group.nccl or not group.paired:
            return shutdown(process_group)
        with self._waiting.on(Awaited(self._streams.last_in(name), gpu="syncing", destroying=name)):
            result = shutdown(process_group)
        self._streams.forget(name)
        return result

    def release(self, names: Collection[str]) -> None:
        """Let go of these groups' communicators, as the process would by exiting."""
        nccl.abort_communicators([torchs for torchs, ours in self.names().items() if ours in names])

    def abort(self, abort: Callable[..., Any], process_group: Any) -> Any:
        __tracebackhide__ = True
        self._streams.forget(self._note_destroyed(process_group))
        return abort(process_group)

    def _note_destroyed(self, process_group: Any) -> str:
        """Report that the program has done with a group, and return the group's name."""
        name = self.of(process_group).name
        stack = user_stack(sys._getframe())
        names = [name]
        if not self._is_leaving and private.destroys_world(sys._getframe()):
            # The rank may never get past the first group, but it will use none of them again.
            self._is_leaving = True
            names = list(self.names().values())
        for each in names:
            self._events.send(Destroyed(each, stack))
        self._destroyed.add(process_group)
        return name

    def outlive(self, process_group: Any) -> None:
        """Keep a destroyed group from being freed by the DDP model that last used it.

        DDP's reducer would join gloo's threads while it holds the GIL, which one of them may still
        need. That race is torch's, at the end of a healthy script, and would be a false alarm.
        """
        if process_group in self._destroyed:
            self._kept.append(process_group)


class _Numbering:
    """Learns from a later world's store which process has taken which rank. It never waits."""

    def __init__(self, store: Any, generation: int, rank: int, identity: Identity) -> None:
        self._store = store
        self._keeps_rank = rank == identity.rank
        self._keys = [f"distrepro/world {generation}/{each}" for each in range(identity.size)]
        store.set(self._keys[rank], str(identity.rank))

    def processes(self) -> tuple[int, ...]:
        """Return the process that has each rank, or nothing if that cannot be told.

        NCCL may let a rank go on before the others have come and set their keys.
        """
        if self._store.check(self._keys):
            return tuple(map(int, self._store.multi_get(self._keys)))
        return tuple(range(len(self._keys))) if self._keeps_rank else ()


def _as_made(group: Group, process_group: Any, options: Any = None) -> Group:
    """Add what only the group that torch has made can tell: nccl2 binds a device unasked."""
    if not isinstance(process_group, dist.ProcessGroup):  # This rank is no member.
        return group
    return replace(
        group,
        has_device=group.has_device or process_group.bound_device_id is not None,
        eager=nccl.is_eager(process_group, options),
        nccl=nccl.cuda_backend(process_group) if has_nccl(process_group) else "",
    )


def _meeting(call: Any, name: str, ranks: tuple[int, ...]) -> Meeting:
    return Meeting(call, name, ranks, user_stack(sys._getframe()))


def _is_simulated(given: dict[str, Any]) -> bool:
    return backends.FAKE.name in str(given["backend"])  # It may be a list: "cpu:fake,cuda:fake".


def _label(description: str | None) -> str:
    return "" if description in (None, "undefined", "default_pg") else str(description)


def _asked_for_gloo() -> bool:
    """Return whether the `new_group` call under way named gloo, and did not just inherit it."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not inspect.unwrap(dist.new_group).__code__:
        frame = frame.f_back
    return bool(frame and frame.f_locals.get("backend") == backends.GLOO.name)
