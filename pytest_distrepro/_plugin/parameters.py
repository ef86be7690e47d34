"""Tells whether a test's parameters are the same in two processes that each collected it.

The controller names a test to the ranks only by its id. If a parameter depends on chance, the ranks
would silently run another test than the one that is reported.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from pathlib import PurePath

import pytest

from .marker import parameters

_DEEPEST = 8  # Below this, values are taken to be equal.
ADVICE = (
    "Each process collects the test for itself, so its parameters must not depend on chance, time,"
    " the process id or the order of a set. Sort or seed them, or make them in a fixture"
)


def fingerprints(item: pytest.Item) -> dict[str, bytes]:
    """Return a digest of each of the item's parameters, by name."""
    digests = {}
    for name, value in parameters(item).items():
        text = "\0".join(_words(value, 0))
        digests[name] = hashlib.sha256(text.encode(errors="replace")).digest()
    return digests


def _words(value: object, depth: int) -> Iterator[str]:
    """Yield text that is the same in every process for an equal value.

    Plain data is described by its value. Anything else is described by its type alone, since its
    `repr` may hold an address.
    """
    yield type(value).__name__
    if depth > _DEEPEST:
        return
    if isinstance(value, str | bytes | int | float | complex | range | PurePath | enum.Enum):
        yield repr(value)
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _words(part, depth + 1)
    elif isinstance(value, set | frozenset | Mapping):
        parts = value.items() if isinstance(value, Mapping) else value
        yield from sorted("\0".join(_words(part, depth + 1)) for part in parts)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in filter(lambda field: field.compare, dataclasses.fields(value)):
            yield from _words(getattr(value, field.name, None), depth + 1)
    elif inspect.isclass(value) or inspect.isroutine(value):
        yield getattr(value, "__qualname__", "")
    elif _is_array_or_dtype(value):
        yield str(value)  # A large one shows only its edges.


def _is_array_or_dtype(value: object) -> bool:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and type(value) in (torch.Tensor, torch.dtype):
        return True
    return numpy is not None and type(value) is numpy.ndarray
