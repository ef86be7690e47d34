"""Notes when a wrapped model begins, and takes the last snapshot of any model when it ends.

The verdict rests on that snapshot, since it sees whatever has written to the parameters. A model
ends when it is freed, when a new wrapper takes it over, or with its world or its rank.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from ..._model.replicas import THE_END, UNWRAPPED, Moment
from ..._torch_private import replicas as private
from ..._torch_private.recording import destroys_world
from ..stacks import user_stack
from .declarations import DDPModule, Declaration, FlatShardedModule, FullyShardedModule
from .model import Model
from .reader import NO_FACTS, ModelReader, is_capturing

_LONGEST_WAIT = 2.0  # Seconds, for a GPU or a lock. One that hangs must not hold up the program.


class Lifetimes:
    def __init__(self, reader: ModelReader) -> None:
        self._reader = reader
        self._registry = reader.registry
        self._group_of = reader.recorder.groups.of
        self._ignored_by_fsdp: set[int] = set()

    def begin_ddp(self, wrapper: Any) -> None:
        """Follow a new DDP model, and end any earlier one that has some of the same parameters."""
        if not self._reader.enabled:
            return
        with self._reader.reading():
            module = wrapper.module
            wrapped = set(map(id, module.parameters()))
            for model, owner in self._registry.alive():
                is_ddp = isinstance(model.declaration, DDPModule)
                if is_ddp and not wrapped.isdisjoint(map(id, owner.parameters())):
                    self._end(model, owner)
            declaration = DDPModule(self._group_of, wrapper)
            self._begin(module, declaration, declaration.group.name).read(module)

    def begin_fsdp1(self, wrapper: Any) -> None:
        if not self._reader.enabled:
            return
        with self._reader.reading():
            self._ignored_by_fsdp.update(map(id, private.fsdp1_ignores(wrapper)))
            declaration = FlatShardedModule(self._group_of, self._ignored_by_fsdp)
            self._begin(wrapper, declaration, _kind_of(wrapper))

    def begin_fsdp2(self, state: Any) -> None:
        if not self._reader.enabled:
            return
        with self._reader.reading():
            self._ignored_by_fsdp.update(map(id, private.ignored_by_fully_shard(sys._getframe())))
            declaration = FullyShardedModule(self._group_of, self._ignored_by_fsdp)
            self._begin(state, declaration, _kind_of(*private.sharded_modules(state)))

    def _begin(self, owner: Any, declaration: Declaration, kind: Hashable) -> Model:
        reader = self._reader
        reader.reductions.prepare()
        reader.step_in_backward = None
        stack = user_stack(sys._getframe())
        return self._registry.add(owner, declaration, kind, reader.position(), stack)

    def lose(self, owner: Any) -> None:
        """End the models of an object that is being freed."""
        if id(owner) not in self._registry.by_owner:
            return
        with self._in_finalizer() as may_look:
            for model in self._registry.by_owner.get(id(owner), ()):
                if may_look and not self._registry.is_trained_elsewhere(model):
                    self._end(model, owner)
                else:
                    self._registry.remove(model, owner)

    def lose_ddp(self, wrapper: Any) -> None:
        """Take a snapshot as a DDP wrapper is freed, in case its module goes on alone."""
        module = private.module_in(wrapper)
        for model in self._registry.by_owner.get(id(module), ()):
            declaration = model.declaration
            if isinstance(declaration, DDPModule) and declaration.wrapper_id == id(wrapper):
                with self._in_finalizer() as may_look:
                    if may_look:
                        self._look(model, module, UNWRAPPED)

    @contextmanager
    def _in_finalizer(self) -> Iterator[bool]:
        """Yield whether a snapshot is safe. A finalizer may run in any thread or forked child."""
        lock = self._reader.lock
        if os.getpid() != self._reader.process or not lock.acquire(timeout=_LONGEST_WAIT):
            yield False
            return
        try:
            yield True
        finally:
            lock.release()

    def shut_down(self, shutdown: Callable[..., Any], process_group: Any) -> Any:
        """End every model with its world. What a rank does to one afterwards is its own affair."""
        __tracebackhide__ = True
        if sys.exception() is None and destroys_world(sys._getframe()):
            self._end_all()
        result = shutdown(process_group)
        if process_group is dist.group.WORLD:
            self._send_all(time.monotonic() + _LONGEST_WAIT)
        return result

    def finish(self) -> None:
        """End every model, as the rank is done."""
        deadline = time.monotonic() + _LONGEST_WAIT
        if not self._registry.by_owner or _falls_idle(deadline):
            self._end_all()
            self._send_all(time.monotonic() + _LONGEST_WAIT)
            return
        self._send_all(deadline)
        facts = NO_FACTS._replace(moment=THE_END)
        for model, _ in self._registry.alive():
            for each in model.sets:
                self._reader.sender.send_problem(each, facts, "its GPU was still busy")

    def _send_all(self, deadline: float) -> None:
        with self._reader.reading():
            self._reader.sender.send_all(deadline)

    def _end_all(self) -> None:
        with self._reader.lock:
            for model, owner in self._registry.alive():
                self._end(model, owner)

    def _end(self, model: Model, owner: Any) -> None:
        self._registry.remove(model, owner)
        self._look(model, owner, THE_END)

    def _look(self, model: Model, owner: Any, moment: Moment) -> None:
        """Take a model's snapshots at its end, or at the end of its DDP wrapper.

        None is taken while a call or another stream may still be writing to the parameters, since
        equal replicas could then appear to differ.
        """
        reader = self._reader
        if is_capturing() or not model.declaration.has_begun(owner):
            return
        if reader.is_in_flight(0) or _is_busy_elsewhere(model.stream):
            return
        reader.traffic.update()
        with reader.reading():
            model.read(owner)
        facts = (model.latest_step or NO_FACTS)._replace(sent_alike=self._has_sent_alike(model))
        if model.marks:
            facts = facts._replace(step=model.marks[-1][0])
        elif reader.step_in_backward is not None:
            facts = facts._replace(stack=reader.step_in_backward, updater="backward")
        due = []
        for each in model.sets:
            if moment == THE_END or each.replica_set.declared_by == "DDP":
                due.append((each, moment))
        reader.look(model, owner, due, facts, since=model.began_at.records)

    def _has_sent_alike(self, model: Model) -> bool:
        """Return whether the rank has pooled a tensor just like its largest parameter, or all."""
        sizes: dict[str, int] = {}
        for each in model.sets:
            sizes.update(zip(each.replica_set.names, each.replica_set.sizes, strict=True))
        trained = [size for name, size in sizes.items() if name in model.needed_gradient]
        telling = max(trained, default=0), sum(trained), sum(sizes.values())
        last_pooled = self._reader.traffic.last_pooled
        return any(last_pooled.get(size, -1) >= model.began_at.records for size in telling)


def _kind_of(*modules: torch.nn.Module) -> int:
    """Return a number that is equal for modules whose parameters have the same names."""
    names = []
    for module in modules:
        for name, _ in module.named_parameters():
            names.append(name)
    return hash(tuple(names))


def _is_busy_elsewhere(stream: Any) -> bool:
    """Return whether the stream of a model's steps is not the current one, and still has work."""
    if stream is None or stream == torch.cuda.current_stream(stream.device):
        return False
    return not stream.query()


def _falls_idle(deadline: float) -> bool:
    """Wait for the current stream. If it hangs, our kernels would fill its queue and block."""
    try:
        while torch.cuda.is_initialized() and not torch.cuda.current_stream().query():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
    except RuntimeError:  # The program has broken the device.
        return False
    return True
