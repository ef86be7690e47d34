"""Tells whether a test has changed state that a later test on the same ranks could see.

`reuse.py` restores what is cheap to restore. This module only detects the rest, and ranks in which
any of it has changed are retired.
"""

from __future__ import annotations

import functools
import gc
import itertools
import multiprocessing
import random
import signal
import sys
from collections import deque
from collections.abc import Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy
import torch

from .._model.frames import is_library, is_machinery
from .._torch_private import reuse as private

_MOST_OBJECTS = 200_000  # More would take longer to compare than fresh ranks take to start.
_PLAIN = (type(None), bool, int, str, bytes)
_WITH_ATTRIBUTES = (torch.nn.Module, torch.optim.Optimizer, SimpleNamespace)
# Frameworks keep the world that they have joined in these modules.
_FRAMEWORK_STATE = (
    "accelerate.state",
    "deepspeed.comm.comm",
    "deepspeed.utils.groups",
    "megatron.core.parallel_state",
)
# Tests patch the functions and classes of these modules.
_OFTEN_PATCHED = (
    *("builtins", "os", "random", "time", "torch", "torch.autograd", "torch.cuda", "torch.nn"),
    *("torch.nn.functional", "torch.nn.parallel", "torch.optim", "torch.utils.data"),
    *("torch.distributed", "torch.distributed.distributed_c10d", "torch.distributed.fsdp"),
    "torch.distributed.tensor",
)


class ProcessSnapshot:
    """The settings, imports, module globals and patchable functions of this process."""

    def __init__(self) -> None:
        self._settings = _settings()
        self._packages = _packages()
        self._alive: list[object] = []  # So that a new object cannot take the id of an old one.
        self._modules = {
            name: _contents(module, self._alive) for name, module in _stateful_modules()
        }
        self._patchable = [(owner, dict(vars(owner))) for owner in _patchable()]

    def first_change(self) -> str | None:
        """Return what a test has changed since, in words that follow "a test that"."""
        for name, value in _settings().items():
            if value != self._settings[name]:
                return f"changed {name}"
        if imported := _packages() - self._packages:  # It may have read this test's variables.
            return f"imported {min(imported)}"
        for name, module in _stateful_modules():
            if name not in self._modules:
                return f"imported {name}"
            before, now = self._modules[name], _contents(module, [])
            if before is None or now is None:
                return f"could reach over {_MOST_OBJECTS:,} objects from {name}"
            if before != now:
                return f"changed the globals of {name}"
        for owner, before_test in self._patchable:
            for name, value in vars(owner).items():
                if value is not before_test.get(name) and _is_a_patch(value):
                    return f"patched {owner.__name__}.{name}"
        return None


def _settings() -> dict[str, object]:
    """Return the global settings of torch, numpy and Python, under the names that notices use."""
    return {
        "anomaly detection": (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        "deterministic algorithms": torch.get_deterministic_debug_mode(),
        "the number of threads": torch.get_num_threads(),
        "autocast": [
            (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
            for device in ("cpu", "cuda")
        ],
        "inference mode": torch.is_inference_mode_enabled(),
        "cuDNN's settings": (
            torch.backends.cudnn.enabled,
            torch.backends.cudnn.benchmark,
            torch.backends.cudnn.deterministic,
        ),
        "the attention backends": (
            torch.backends.cuda.flash_sdp_enabled(),
            torch.backends.cuda.mem_efficient_sdp_enabled(),
            torch.backends.cuda.math_sdp_enabled(),
            torch.backends.cuda.cudnn_sdp_enabled(),
        ),
        **private.settings(),
        "a signal handler": [signal.getsignal(number) for number in signal.Signals],
        "multiprocessing's start method": multiprocessing.get_start_method(allow_none=True),
        "the garbage collector's settings": (gc.isenabled(), gc.get_threshold()),
        "the recursion limit": sys.getrecursionlimit(),
        "numpy's handling of errors": numpy.geterr(),
    }


def _packages() -> set[str]:
    """Return the imported top-level packages, less the standard library's."""
    names = {name for name in list(sys.modules) if "." not in name and name[:1] != "_"}
    return names - sys.stdlib_module_names


def _is_users_file(file: object) -> bool:
    return isinstance(file, str) and not is_library(file) and not is_machinery(file)


def _is_stateful(name: str) -> bool:
    """Return whether a module is the user's, or one in which a framework keeps its world."""
    module = sys.modules.get(name)
    if not isinstance(module, ModuleType) or name.partition(".")[0] == "pytest_distrepro":
        return False
    return name in _FRAMEWORK_STATE or _is_users_file(vars(module).get("__file__"))


_was_stateful = functools.cache(_is_stateful)  # There are thousands of modules.


def _stateful_modules() -> Iterator[tuple[str, ModuleType]]:
    for name, module in list(sys.modules.items()):
        if _was_stateful(name):
            yield name, module


def _contents(module: ModuleType, visited: list[object]) -> list[object] | None:
    """Return a list that changes whenever anything changes that the module's globals lead to.

    Plain values are listed as they are, and other objects by id. Those objects are added to
    `visited`, by which the caller can keep their ids from being used again. The result is None if
    there are too many.
    """
    contents: list[object] = []
    seen: set[int] = set()
    queue = deque(_attributes(module))
    while queue:
        value = queue.popleft()
        if type(value) in _PLAIN:
            contents.append(value)
        elif type(value) is float:
            contents.append(value.hex())  # NaN does not equal itself.
        else:
            contents.append(id(value))
            if id(value) not in seen:
                seen.add(id(value))
                visited.append(value)
                queue.extend(_parts(value))
        if len(contents) + len(queue) > _MOST_OBJECTS:
            return None
    return contents


def _attributes(owner: object) -> Iterator[object]:
    """Yield each name and its value, less those that Python and Hypothesis keep for themselves."""
    for name, value in list(getattr(owner, "__dict__", {}).items()):
        if not str(name).startswith(("__", "_hypothesis", "hypothesis")):
            yield from (name, value)


def _parts(value: Any) -> Iterator[object]:
    """Yield what stands for an object's state, such as a list's items or a tensor's version.

    An object of a kind that is not known here yields nothing, so a change within it is not seen.
    """
    kind = type(value)
    if issubclass(kind, dict):
        yield from itertools.chain.from_iterable(dict.items(value))
    elif issubclass(kind, list | tuple | set | frozenset | deque | bytearray):
        yield from value
    elif issubclass(kind, torch.Tensor):
        yield from (private.version_of(value), value.requires_grad, value.is_leaf and value.grad)
    elif kind is numpy.ndarray:
        yield hash(value.tobytes())
    elif issubclass(kind, random.Random):
        yield hash(value.getstate())
    elif kind is torch.Generator:
        yield value.get_state().numpy().tobytes()
    elif kind is numpy.random.Generator:
        yield repr(value.bit_generator.state)
    elif kind is itertools.count:
        yield repr(value)
    elif kind is type(_was_stateful) and _was_stateful(value.__module__):
        yield value.cache_info().currsize
    elif kind is FunctionType and _is_users_file(value.__code__.co_filename):
        yield from (value.__defaults__, value.__kwdefaults__)
        yield from gc.get_referents(*value.__closure__ or ())
        yield from _attributes(value)
    elif issubclass(kind, _WITH_ATTRIBUTES) or _is_of_a_stateful_module(value):
        yield from _attributes(value)


def _is_of_a_stateful_module(value: Any) -> bool:
    """Return whether it is a class that such a module defines, or an instance of one."""
    owner = value if issubclass(type(value), type) else type(value)
    return _was_stateful(str(owner.__module__))


def _patchable() -> Iterator[Any]:
    """Yield the modules and classes whose attributes tests are likely to replace."""
    for name in _OFTEN_PATCHED:
        if module := sys.modules.get(name):
            yield module
    yield from (torch.Tensor, torch.distributed.ProcessGroup, torch.optim.Optimizer)
    for module in (torch.nn, torch.nn.parallel, torch.optim):
        for value in vars(module).values():
            if isinstance(value, type):
                yield value


def _is_a_patch(value: object) -> bool:
    """Return whether a replacement is the user's or a mock.

    Libraries patch each other as they are imported, and fresh ranks would see that as well.
    """
    if isinstance(value, FunctionType):
        return _is_users_file(value.__code__.co_filename)
    module = type(value).__module__
    return module in ("functools", "unittest.mock") or _was_stateful(module)
