"""Lets the recorder know of DTensor and FSDP without importing them, which is slow.

A program can hold an instance of a class only once it has imported the class's module. And a hook
on such a class is needed only from then on.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeGuard

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

DTENSOR = "torch.distributed.tensor"
FSDP = "torch.distributed.fsdp"


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    return isinstance(value, getattr(sys.modules.get(DTENSOR), "DTensor", ()))


def is_fsdp1(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get(FSDP), "FullyShardedDataParallel", ()))


def after_import(name: str, callback: Callable[[], None]) -> None:
    """Call `callback` as soon as the module of this name, which is not yet imported, has run."""
    sys.meta_path.insert(0, _Finder(name, callback))


class _Finder:
    """Finds one module as Python would, and adds a call to the end of its import."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name, self._callback = name, callback

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            self._name = ""  # A reload must not put the hooks in twice.
            self._callback()

        loader.exec_module = exec_module
        return spec
