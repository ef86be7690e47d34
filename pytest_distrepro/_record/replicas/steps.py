"""Takes a snapshot of the replicas after each outermost optimizer step.

It takes one before a step too, if that is the first, or if the program has just sent enough to
have averaged the parameters by hand. Those tell a bad start from a bad step, and local SGD from
a bug.
"""

from __future__ import annotations

import hashlib
import sys
import threading
import time
import weakref
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from ..._model.channel import Changed
from ..._model.records import TRANSFERS, Group, Stack
from ..._model.replicas import DIGEST_SIZE, Moment, Roster, Snapshot
from ..._torch_private import replicas as private
from ..._torch_private.recording import in_backward_task
from ..stacks import frames_of
from . import declarations
from .declarations import Replica, Trained
from .digests import Digests, sample_of
from .wrappers import Wrapping

if TYPE_CHECKING:
    from ..recorder import Recorder

_MOST_OPTIMIZERS = 4  # Of one model. With one for each parameter, the cost would be quadratic.
_MOST_UNSENT = 256  # Snapshots that a GPU has yet to finish.
_LAST_WAIT = 2.0  # Seconds at the end, for those. A GPU that hangs must not hold up the exit.
_THE_END = Moment(sys.maxsize, 0, after_step=False)


@dataclass
class _Traffic:
    """What the records have shown so far."""

    read: int = 0
    collectives: Counter[str] = field(default_factory=Counter)  # By group.
    last_backward: dict[str, int] = field(default_factory=dict)  # By group, a record's index.
    exchanged: int = 0  # Elements that no wrapper and no forward or backward pass sent.


@dataclass
class _Progress:
    """Of one optimizer, as of its last step."""

    steps: int = 0
    read: int = 0
    exchanged: int = 0
    versions: int | None = None
    writes: int = 0  # Between that step and the one under way.
    begun: int = 0  # How many records there were when the one under way began.
    names: dict[int, str] = field(default_factory=dict)  # Of DTensors outside any wrapper.


@dataclass
class _Model:
    serials: dict[str, int] = field(default_factory=dict)  # By group: which of its models it is.
    optimizers: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    last_look_at: int | None = None  # Once this much is exchanged, it may have been averaged.


class StepWatcher:
    def __init__(self, recorder: Recorder) -> None:
        self.enabled = True
        self._steps = 0
        self._recorder = recorder
        self._traffic = _Traffic()
        self._progress: weakref.WeakKeyDictionary[Any, _Progress] = weakref.WeakKeyDictionary()
        self._models: weakref.WeakKeyDictionary[Wrapping, _Model] = weakref.WeakKeyDictionary()
        self._unwrapped = Wrapping(())
        self._models_of_group: Counter[str] = Counter()
        self._stacks: dict[str, Stack | None] = {}  # By roster, the last that was sent.
        self._next: dict[str, Moment] = {}  # By roster, unless a collective comes first.
        self._unsent: deque[tuple[Snapshot, Digests]] = deque()
        self._lock = threading.RLock()

    def before_step(self, optimizer: Any) -> None:
        if not self._is_outermost_step():
            return
        with self._lock, private.unobserved():
            progress = self._progress.setdefault(optimizer, _Progress())
            trained = _trained_by(optimizer)
            progress.begun = self._read_records()
            if progress.versions is not None:
                progress.writes = _versions(trained) - progress.versions
            exchanged = self._has_exchanged(progress, trained)
            if (exchanged or not progress.steps) and not self._is_in_flight(progress.read):
                facts = _facts(after_step=False, step=progress.steps + 1, exchanged=exchanged)
                self._look(optimizer, trained, facts)
            if exchanged:
                progress.exchanged = self._traffic.exchanged

    def after_step(self, optimizer: Any) -> None:
        if not self._is_outermost_step():
            return
        with self._lock, private.unobserved():
            progress = self._progress.setdefault(optimizer, _Progress())
            trained = _trained_by(optimizer)
            read = self._read_records()
            if not self._is_in_flight(progress.begun):
                rates, settings = _settings_of(optimizer)
                facts = _facts(
                    after_step=True,
                    step=progress.steps + 1,
                    stack=self._recorder.sites.at(sys._getframe()).stack,
                    exchanged=self._has_exchanged(progress, trained),
                    writes=progress.writes,
                    rates=rates,
                    settings=settings,
                )
                self._look(optimizer, trained, facts)
            progress.steps += 1
            self._steps += 1
            progress.read, progress.exchanged = read, self._traffic.exchanged
            progress.versions = _versions(trained)

    def last_look(self, model: Any) -> None:
        """At a DDP model's end. Local SGD may average for the first time after its last step."""
        wrapping = self._recorder.wrappers.of_ddp(model)
        known = self._models.get(wrapping) if wrapping else None
        if not wrapping or not known or known.last_look_at is None or _is_capturing():
            return
        with self._lock, private.unobserved():
            self._read_records()
            if self._traffic.exchanged >= known.last_look_at and not self._is_in_flight(0):
                named = list(model.module.named_parameters())
                replicas = declarations.of_ddp(model, wrapping, named)
                for roster, members in self._rosters(wrapping, replicas):
                    self._queue(
                        Snapshot(roster.key, _THE_END, b"", stack=(), exchanged=True), members
                    )
            known.last_look_at = None

    def finish(self) -> None:
        for model in self._recorder.wrappers.ddp_models():
            self.last_look(model)
        give_up = time.monotonic() + _LAST_WAIT
        with self._lock, private.unobserved():
            while not self._send_ready() and time.monotonic() < give_up:
                time.sleep(0.001)
            if not self._unsent:
                self._recorder.events.send(Changed({"steps": self._steps}))

    def _is_outermost_step(self) -> bool:
        """Nor within a backward pass, where parameters are stepped one by one."""
        if not self.enabled or not dist.is_initialized() or in_backward_task() != -1:
            return False
        depth = sum(frame.f_code is private.OPTIMIZER_STEP for frame in frames_of(sys._getframe()))
        return depth <= 1 and not _is_capturing()

    def _read_records(self) -> int:
        traffic, records = self._traffic, self._recorder.records
        for index in range(traffic.read, end := len(records)):
            record = records[index]
            if record.op not in TRANSFERS:
                traffic.collectives[record.group] += 1
            if record.phase == "backward":
                traffic.last_backward[record.group] = index
            elif record.phase == "other" and record.unit is None and record.issuer != "ddp":
                traffic.exchanged += max(record.numel_in or 0, record.numel_out or 0)
        traffic.read = end
        return end

    def _has_exchanged(self, progress: _Progress, trained: Trained) -> bool:
        sent = self._traffic.exchanged - progress.exchanged
        return progress.steps > 0 and sent > 0 and sent >= _largest(trained)

    def _is_in_flight(self, since: int) -> bool:
        """Whether a call of the program's may still be writing to the parameters."""
        return any(index >= since for index in tuple(self._recorder.waiting.unwaited))

    def _look(self, optimizer: Any, trained: Trained, facts: Snapshot) -> None:
        progress, traffic = self._progress[optimizer], self._traffic
        after_step = facts.moment.after_step
        for wrapping, replicas in self._declared(trained, progress).items():
            model = self._models.setdefault(wrapping, _Model())
            if len(model.optimizers) < _MOST_OPTIMIZERS or wrapping is self._unwrapped:
                model.optimizers.add(optimizer)
            model.last_look_at = traffic.exchanged + _largest(trained)
            for roster, members in self._rosters(wrapping, replicas):
                snapshot = facts._replace(
                    roster=roster.key,
                    moment=self._moment(roster, after_step),
                    reduced=traffic.last_backward.get(roster.group, -1) >= progress.read,
                )
                if optimizer in model.optimizers:
                    self._queue(snapshot, members)

    def _declared(self, trained: Trained, progress: _Progress) -> dict[Wrapping, list[Replica]]:
        declared = declarations.models_trained(self._recorder.wrappers, trained)
        found = (replica for replicas in declared.values() for replica in replicas)
        covered = {id(replica.parameter) for replica in found if replica.declared_by != "DDP"}
        bare = {
            identity: parameter
            for identity, parameter in trained.items()
            if isinstance(parameter, DTensor) and identity not in covered
            if any(placement.is_replicate() for placement in parameter.placements)
        }
        if bare.keys() - progress.names.keys():
            progress.names = declarations.names_in_any_module(bare)
        if bare:
            declared[self._unwrapped] = [
                replica
                for identity, parameter in bare.items()
                for replica in declarations.of_dtensor(progress.names[identity], parameter, [])
            ]
        return declared

    def _rosters(
        self, wrapping: Wrapping, replicas: Iterable[Replica]
    ) -> Iterable[tuple[Roster, list[Replica]]]:
        alike: dict[Any, list[Replica]] = defaultdict(list)
        for replica in replicas:
            alike[replica.process_group, replica.declared_by, replica.standing].append(replica)
        for (process_group, declared_by, standing), members in alike.items():
            group = self._recorder.groups.of(process_group)
            if not group.paired or len(group.ranks) < 2:
                continue
            if wrapping is self._unwrapped:  # The optimizer's order may come from a set.
                members.sort(key=lambda replica: replica.name)
            names = tuple(replica.name for replica in members)
            identity = group.name, self._serial(wrapping, group), declared_by, standing.value, names
            key = hashlib.blake2b(repr(identity).encode(), digest_size=8).hexdigest()
            roster = Roster(key, group.name, declared_by, standing, names, wrapping.stack)
            if key not in self._stacks:
                self._stacks[key] = None
                self._recorder.events.send(roster)
            yield roster, members

    def _serial(self, wrapping: Wrapping, group: Group) -> int:
        serials = self._models[wrapping].serials
        if group.name not in serials:
            serials[group.name] = self._models_of_group[group.name]
            self._models_of_group[group.name] += 1
        return serials[group.name]

    def _moment(self, roster: Roster, after_step: bool) -> Moment:
        earliest = Moment(self._traffic.collectives[roster.group], 0, after_step=False)
        collectives, steps, _ = max(earliest, self._next.get(roster.key, earliest))
        if after_step:
            self._next[roster.key] = Moment(collectives, steps + 1, after_step=False)
        return Moment(collectives, steps, after_step)

    def _queue(self, snapshot: Snapshot, members: list[Replica]) -> None:
        parameters = [replica.parameter for replica in members]
        if len(self._unsent) < _MOST_UNSENT:
            with suppress(RuntimeError, MemoryError):  # A full device costs only this snapshot.
                gradients = sample_of(_gradients(parameters) if snapshot.moment.after_step else [])
                digests = Digests([*map(private.local, parameters), gradients])
                self._unsent.append((snapshot, digests))
        self._send_ready()

    def _send_ready(self) -> bool:
        """Return whether none is left."""
        while self._unsent and self._unsent[0][1].are_ready():
            snapshot, digests = self._unsent.popleft()
            data, stack = digests.read(), snapshot.stack
            self._recorder.events.send(
                snapshot._replace(
                    digests=data[:-DIGEST_SIZE],
                    gradients=data[-DIGEST_SIZE:],
                    stack=None if stack == self._stacks[snapshot.roster] else stack,
                )
            )
            self._stacks[snapshot.roster] = stack
        return not self._unsent


def _facts(*, after_step: bool, stack: Stack = (), **fields: Any) -> Snapshot:
    """What the snapshots of all rosters have in common."""
    return Snapshot("", Moment(0, 0, after_step), b"", stack=stack, **fields)


def _is_capturing() -> bool:
    """A CUDA graph would replay our kernels, and refuses our queries."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _trained_by(optimizer: Any) -> Trained:
    return {id(each): each for group in optimizer.param_groups for each in group["params"]}


def _largest(trained: Trained) -> int:
    return max((private.local(parameter).numel() for parameter in trained.values()), default=0)


def _versions(trained: Trained) -> int:
    return sum(map(private.writes_to, trained.values()))


def _gradients(parameters: list[torch.nn.Parameter]) -> list[torch.Tensor]:
    """Less those that are still partial sums, which rightly differ."""
    return [
        private.local(parameter.grad)
        for parameter in parameters
        if parameter.is_leaf and parameter.grad is not None
        if getattr(parameter.grad, "placements", ()) == getattr(parameter, "placements", ())
    ]


def _settings_of(optimizer: Any) -> tuple[str, int]:
    """The learning rates, and a digest of the rest. Reading a tensor would sync its device."""
    groups = [
        {name: value for name, value in group.items() if _is_plain(value)}
        for group in optimizer.param_groups
    ]
    rates = dict.fromkeys(
        f"{group['lr']:.6g}" for group in groups if isinstance(group.get("lr"), float)
    )
    return ", ".join(rates), zlib.crc32(repr(groups).encode())


def _is_plain(setting: object) -> bool:
    if isinstance(setting, tuple):
        return all(map(_is_plain, setting))
    return isinstance(setting, int | float)
