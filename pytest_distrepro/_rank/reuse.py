"""Makes a rank's process fit for another world, as far as that can be done from within."""

from __future__ import annotations

import atexit
import gc
import os
import pickle
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .._model.channel import MONITOR_THREAD, Again, Leftovers
from .._model.frames import is_library
from .._model.run import Role
from .._record import hooks
from .._record.looking.threads import ThreadInspector
from .._record.recorder import Recorder
from .._torch_private import reuse as private
from . import joining, process
from .snapshot import ProcessSnapshot

_register_exit_handler = atexit.register


class Baseline:
    """The state of a process before its first body, which each later body must get back.

    What is cheap to put back, such as variables and seeds, is restored. Any other change is an
    *obstacle*, and the launcher then starts fresh ranks.
    """

    def __init__(self) -> None:
        self._variables = dict(os.environ)
        self._path = sys.path[:]
        self._arguments = sys.argv[:]
        self._exits = os._exit, os.kill
        self._generators = process.Generators()
        self._threads = {thread.name for thread in threading.enumerate()} | {MONITOR_THREAD}
        self._dtype = torch.get_default_dtype()
        self._device = private.default_device()
        self._gradients = torch.is_grad_enabled()
        self._snapshot = ProcessSnapshot()
        self._default_group: object = None
        self._store_state: object = None
        self._has_exit_handler = False
        atexit.register = self._register_exit_handler

    def _register_exit_handler(self, handler: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        """Stand in for `atexit.register`, to notice a handler of the user's.

        Such a handler may communicate, so it is part of the test and must run. A library's can
        wait.
        """
        self._has_exit_handler |= not is_library(sys._getframe(1).f_code.co_filename)
        return _register_exit_handler(handler, *args, **kw)

    def note_joined(self) -> None:
        """Note the default group and its store as they are before the body."""
        self._default_group = dist.group.WORLD
        self._store_state = private.store_state()

    def leftovers(self, recorder: Recorder) -> Leftovers:
        """Return what the body has left behind that bears on the next world."""
        default = self._default_group
        self._default_group = None  # Holding on to it would keep it from being freed.
        changed = (
            dist.group.WORLD is not default
            or private.has_had_subgroups()
            or private.store_state() != self._store_state
            or recorder.groups.has_changed_timeout
        )
        return Leftovers(self._obstacle(recorder), changed)

    def _obstacle(self, recorder: Recorder) -> str | None:
        """Return why this process cannot be reused, in words that follow "a test that", or None."""
        if self._has_new_threads(recorder):
            return "left threads running"
        if _has_children():
            return "left child processes"
        if self._has_exit_handler:
            return "registered an atexit handler"
        if any(resource.kind == "lock" for resource in recorder.resources.held()):
            return "kept a file locked"
        return self._snapshot.first_change()

    def _has_new_threads(self, recorder: Recorder) -> bool:
        """Return whether the body has left a thread that is not just a library's helper."""
        if all(thread.name in self._threads for thread in threading.enumerate()):
            return False  # This spares nearly every test the cost of reading the stacks.
        for thread in ThreadInspector(recorder).look().threads:
            if thread.role is not Role.SERVICE and thread.name not in self._threads:
                return True
        return False

    def restore(self) -> None:
        for name in os.environ.keys() - self._variables.keys():
            del os.environ[name]
        os.environ.update(self._variables.items() - os.environ.items())
        sys.path[:] = self._path
        sys.argv[:] = self._arguments
        os._exit, os.kill = self._exits
        self._generators.restore()
        torch.set_default_dtype(self._dtype)
        if private.default_device() != self._device:
            torch.set_default_device(self._device)
        torch.set_grad_enabled(self._gradients)
        private.forget_dtensor_seed()
        if torch.cuda.is_initialized():
            torch.cuda.set_stream(torch.cuda.default_stream())
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()


def _has_children() -> bool:
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


def hand_over(again: Again, baseline: Baseline, store: dist.TCPStore | None) -> Baseline:
    """Clear away the last world, do the imports of the next, and return the next one's baseline.

    `store` is the one that rank 0 serves.
    """
    if again.rejoin:
        gc.collect()  # A model that outlived its group could hang as it is freed.
    hooks.detach()
    baseline.restore()
    process.enter_surroundings(again.start)
    if again.rejoin:
        joining.leave(store, again.number)
        private.forget_meshes()
    if again.preload and (preload := pickle.loads(again.preload)):
        preload()
        return Baseline()
    return baseline
