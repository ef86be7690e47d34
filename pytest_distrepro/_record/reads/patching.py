"""Puts a hook around a function, under whatever name the program has it."""

from __future__ import annotations

import ctypes
import functools
import gc
import inspect
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from ..._model.frames import is_machinery
from .log import ReadLog

Hook = Callable[..., Any]  # Called with the original, then the original's arguments.


def around(owner: type, name: str, hook: Hook) -> None:
    """Send every call of a method through a hook, whoever makes it."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return hook(original, *args, **kwargs)

    setattr(owner, name, call)


class Patches:
    """Hooks functions for the calls that the program and its libraries make.

    Calls from Python's standard library, torch, pytest and this package go straight through. So a
    clock that a rerun has set forward trips none of their timeouts.
    """

    def __init__(self, log: ReadLog) -> None:
        self._log = log
        self._replaced: dict[int, _Function] = {}  # By the id of the original.

    def add(self, owner: Any, names: str, hook: Hook, *, through: str = "") -> None:
        """Hook those of a module's or class's functions that exist. `names` has spaces between.

        A call from the file `through` counts as made by that file's caller.
        """
        for name in names.split():
            original = getattr(owner, name, None)
            if original is None:
                continue
            call = self._hooked(original, hook, through)
            if not isinstance(owner, type):
                function = self._replaced[id(original)] = _Function(call, original)
                setattr(owner, name, function)
            elif inspect.ismethod(original) or inspect.isbuiltin(original):  # A class method.
                _set_on_class(owner, name, staticmethod(call))
            else:
                _set_on_class(owner, name, call)

    def _hooked(self, original: Callable[..., Any], hook: Hook, through: str) -> Hook:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            frame: FrameType | None = sys._getframe().f_back
            while frame and frame.f_code.co_filename in (through, __file__):
                frame = frame.f_back
            if self._log.is_on and frame and not is_machinery(frame.f_code.co_filename):
                return hook(original, *args, **kwargs)
            return original(*args, **kwargs)

        return call

    def rebind_imported_names(self) -> None:
        """Reach the modules that have already said `from time import time`."""
        for module in list(sys.modules.values()):
            names = vars(module) if type(module) is ModuleType else {}
            file = names.get("__file__")
            if isinstance(file, str) and not is_machinery(file):
                for name, value in list(names.items()):
                    if id(value) in self._replaced:
                        names[name] = self._replaced[id(value)]


class _Function:
    """Stands in for a module's function. Like a builtin, it binds no `self` in a class's body."""

    __name__: str
    __wrapped__: Callable[..., Any]

    def __init__(self, call: Hook, original: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._call = call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return self._call(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        """Equal the original, so that a set such as `os.supports_dir_fd` still has it."""
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> str:
        return self.__name__


def _set_on_class(owner: type, name: str, value: object) -> None:
    """Set an attribute even on a class that is written in C, such as `datetime`."""
    try:
        setattr(owner, name, value)
    except TypeError:
        (attributes,) = gc.get_referents(vars(owner))
        attributes[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
