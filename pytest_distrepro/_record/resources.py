"""Notes waits for file locks and for keys of a store, and which of them this rank provides.

A key is told apart by its name, its prefixes and the address of its store. Whether a wait for one
can prove a deadlock depends on who else could set it: see `Resources.private_store`.
"""

from __future__ import annotations

import fcntl
import os
import resource
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from types import FrameType
from typing import Any

import torch.distributed as dist

from .._model.records import Resource
from .._torch_private import recording as private
from .exceptions import waits_for_no_peer
from .stacks import frames_of
from .waiting import Awaited, Waiting

_REMEMBERED = 256  # Keys. Only one that was set a moment ago can have a waiter still asleep.


class Resources:
    """Hooks file locks and stores, on which a rank can hang without any collective."""

    def __init__(self, waiting: Waiting) -> None:
        # The port of the store that our launcher made for these ranks. Nobody else is told of it.
        self.launchers_port: int | None = None
        self._waiting = waiting
        self._locked: set[int] = set()  # Descriptors. Closing one may have freed its lock since.
        self._keys: deque[Resource] = deque(maxlen=_REMEMBERED)
        self._prefixes: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def lock(self, lock: Callable[..., Any], file: Any, operation: int, *args: Any) -> Any:
        """Hook `flock` and `lockf`."""
        __tracebackhide__ = True
        descriptor = file.fileno() if hasattr(file, "fileno") else file
        if any(args) or operation & fcntl.LOCK_UN:  # Locks on parts of a file need not conflict.
            return lock(file, operation, *args)
        if operation & fcntl.LOCK_NB:
            result = lock(file, operation, *args)
        else:
            with self._waiting.on(Awaited(resource=_lock_on(f"/proc/self/fd/{descriptor}"))):
                result = lock(file, operation, *args)
        self._locked.add(descriptor)
        return result

    def add_prefix(self, init: Callable[..., None], store: Any, *args: Any, **kwargs: Any) -> None:
        """Remember the prefix of a new `PrefixStore`, which torch does not give back."""
        __tracebackhide__ = True
        init(store, *args, **kwargs)
        prefix, inner = (*args, *(kwargs[name] for name in ("prefix", "store") if name in kwargs))
        self._prefixes[store] = f"{self._prefixes.get(inner, '')}/{prefix}"

    def await_keys(self, wait: Callable[..., Any], store: Any, *args: Any, **kwargs: Any) -> Any:
        """Hook a store's `get`, `multi_get` and `wait`."""
        __tracebackhide__ = True
        if self._waiting.is_waiting():  # torch is using the store to make a group.
            return wait(store, *args, **kwargs)
        keys = self._keys_in(store, args)
        if not keys:
            return _use_other_store(wait, store, *args, **kwargs)
        timeout = next((each for each in args if isinstance(each, timedelta)), store.timeout)
        awaited = Awaited(resource=_first_missing(store, keys), timeout=timeout.total_seconds())
        with self._waiting.on(awaited):
            return _use(wait, store, *args, **kwargs)

    def set_keys(self, change: Callable[..., Any], store: Any, *args: Any, **kwargs: Any) -> Any:
        """Hook a store's `set`, `add` and their like."""
        __tracebackhide__ = True
        self._keys.extend(self._keys_in(store, args))
        return _use(change, store, *args, **kwargs)

    def _keys_in(self, store: Any, args: tuple[Any, ...]) -> list[Resource]:
        """Return the keys that a call names, or none if its store has no address."""
        if not (address := _address(store)) or not args:
            return []
        place = address + self._prefixes.get(store, "")
        names = args[0] if isinstance(args[0], list) else args[:1]
        return [Resource("key", name, place) for name in names if isinstance(name, str)]

    def held(self) -> tuple[Resource, ...]:
        """Return the keys that this rank has set lately, and the locks that it holds."""
        held = list(self._keys)
        for descriptor in list(self._locked):
            with suppress(OSError):  # It has been closed.
                if "\nlock:" in Path(f"/proc/self/fdinfo/{descriptor}").read_text():
                    held.append(_lock_on(f"/proc/self/fd/{descriptor}"))
        return tuple(held)

    def private_store(self) -> str | None:
        """Return the address of the store that, for all this rank has done, only ranks can reach.

        That is the launcher's store, on a port that nobody else knows. A process that the rank has
        started inherits the port, and may outlive its parent, so from then on there is none.
        """
        if self.launchers_port is None or _has_started_processes():
            return None
        return _port_address(self.launchers_port)


def polled_lock(frame: FrameType) -> Awaited | None:
    """Return the lock that a thread waits for in the filelock library, if it has no timeout.

    That library never blocks on a lock. It tries, sleeps and tries again.
    """
    for each in frames_of(frame):
        if each.f_code.co_name == "acquire" and "/filelock/" in each.f_code.co_filename:
            lock, timeout = each.f_locals.get("self"), each.f_locals.get("timeout")
            timeout = getattr(lock, "timeout", 0) if timeout is None else timeout
            if lock is not None and timeout < 0:
                return Awaited(resource=_lock_on(lock.lock_file))
    return None


def _lock_on(path: str) -> Resource:
    """Return the lock on a file. One rank may name it before the file is deleted, one after."""
    return Resource("lock", os.path.realpath(path).removesuffix(" (deleted)"))


def _first_missing(store: Any, keys: list[Resource]) -> Resource:
    with suppress(RuntimeError):  # The store is gone, and the program's own call will say so.
        for key in keys[:-1]:
            if not store.check([key.name]):
                return key
    return keys[-1]


def _use(method: Callable[..., Any], store: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a store's method. Only a timeout of the world's own store can be a peer's doing."""
    __tracebackhide__ = True
    if dist.is_initialized() and _address(store) != _address(private.default_store()):
        return _use_other_store(method, store, *args, **kwargs)
    return method(store, *args, **kwargs)


@waits_for_no_peer
def _use_other_store(method: Callable[..., Any], store: Any, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    return method(store, *args, **kwargs)


def _address(store: Any) -> str:
    """Return where a store keeps its keys, or "" if that is not known.

    The host is left out, since each rank may spell it in its own way.
    """
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        return _port_address(store.port)
    if isinstance(store, dist.FileStore):
        return f"file {store.path}"  # type: ignore[attr-defined]
    return ""


def _port_address(port: int) -> str:
    return f"port {port}"


def _has_started_processes() -> bool:
    if resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss:  # One has ended, and been reaped.
        return True
    if not hasattr(os, "waitid"):  # macOS has it only from Python 3.13.
        return True
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
