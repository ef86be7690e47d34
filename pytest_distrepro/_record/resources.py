"""Notes waits for file locks and for keys of a store, and which of them this rank provides."""

from __future__ import annotations

import fcntl
import os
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
from .stacks import frames_of
from .waiting import Awaited, Waiting

_REMEMBERED = 256  # Keys. Only one that was set a moment ago can have a waiter still asleep.


class Resources:
    def __init__(self, waiting: Waiting) -> None:
        self._waiting = waiting
        self._locked: set[int] = set()  # Descriptors. Closing one may have freed its lock since.
        self._keys: deque[str] = deque(maxlen=_REMEMBERED)

    def lock(self, lock: Callable[..., Any], file: Any, operation: int, *args: Any) -> Any:
        """`flock` or `lockf`."""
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

    def await_keys(self, wait: Callable[..., Any], store: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        keys = _keys_in(args)
        if not keys or self._waiting.is_waiting() or not _is_the_worlds(store):
            return wait(store, *args, **kwargs)
        missing = next((key for key in keys[:-1] if not store.check([key])), keys[-1])
        timeout = next((each for each in args if isinstance(each, timedelta)), store.timeout)
        awaited = Awaited(resource=Resource("key", missing), timeout=timeout.total_seconds())
        with self._waiting.on(awaited):
            return wait(store, *args, **kwargs)

    def set_keys(self, change: Callable[..., Any], store: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        self._keys.extend(_keys_in(args))
        return change(store, *args, **kwargs)

    def held(self) -> tuple[Resource, ...]:
        held = [Resource("key", key) for key in list(self._keys)]
        for descriptor in list(self._locked):
            with suppress(OSError):  # It has been closed.
                if "\nlock:" in Path(f"/proc/self/fdinfo/{descriptor}").read_text():
                    held.append(_lock_on(f"/proc/self/fd/{descriptor}"))
        return tuple(held)


def polled_lock(frame: FrameType) -> Awaited | None:
    """The filelock library never blocks on a lock: it tries, sleeps and tries again."""
    for each in frames_of(frame):
        if each.f_code.co_name == "acquire" and "/filelock/" in each.f_code.co_filename:
            lock, timeout = each.f_locals.get("self"), each.f_locals.get("timeout")
            timeout = getattr(lock, "timeout", 0) if timeout is None else timeout
            if lock is not None and timeout < 0:
                return Awaited(resource=_lock_on(lock.lock_file))
    return None


def _lock_on(path: str) -> Resource:
    """A lock outlasts its file's name, and one rank may look before an unlink, another after."""
    return Resource("lock", os.path.realpath(path).removesuffix(" (deleted)"))


def _keys_in(args: tuple[Any, ...]) -> list[str]:
    keys = args[0] if args and isinstance(args[0], list) else args[:1]
    return [key for key in keys if isinstance(key, str)]


def _is_the_worlds(store: Any) -> bool:
    """Whether only ranks can be expected to write to it. Another server may have other clients."""
    if not dist.is_initialized():
        return False
    store, default = _underlying(store), _underlying(private.default_store())
    if isinstance(store, dist.TCPStore) and isinstance(default, dist.TCPStore):
        return store.host in (default.host, "localhost", "127.0.0.1")
    return store is default or isinstance(store, dist.FileStore)


def _underlying(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store
