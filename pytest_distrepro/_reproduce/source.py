"""Writes values as the Python expressions that make them again."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import math
import os
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from keyword import iskeyword
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from .._model.faults import Fault
from .._model.frames import is_library

_PACKAGE = "pytest_distrepro"
_MOST_VALUES = 20_000
_DEEPEST = 40
_LITERALS = (type(None), type(...), bool, int, float, str, bytes, range)


class UnwritableError(ValueError):
    """A value has no source that would make it again."""


class Project(NamedTuple):
    """The user's project, within which paths are written relative to the root."""

    root: Path
    root_name: str  # The expression that gives the root in the written file.

    def code_for(self, value: object) -> str | None:
        """Return the expression for a path within the project, and None for any other value."""
        if not isinstance(value, Path) and (type(value) is not str or os.pathsep in value):
            return None
        path = Path(value)
        if self.root == self.root.parent or not path.is_relative_to(self.root):
            return None
        code = f"{self.root_name} / {path.relative_to(self.root).as_posix()!a}"
        if isinstance(value, Path):
            return code
        if value.endswith("/"):  # A `Path` drops the slash.
            return f'str({code}) + "/"'
        return f"str({code})"


class SourceWriter:
    """Turns values into code, and keeps track of the imports that the code needs.

    What the module `home` holds is reached through the expression `home_name`, since the user's
    own modules may not be importable where the file's imports stand. A path within the `project`
    is written from its root, so that it holds in another checkout.
    """

    def __init__(
        self, home: ModuleType | None = None, home_name: str = "", project: Project | None = None
    ) -> None:
        self._project = project
        self.imports: set[str] = set()  # Each is a whole import statement.
        self._at_home: dict[int, str] = {}  # The expression for each of home's values, by its id.
        for name, value in getattr(home, "__dict__", {}).items():
            if name.isidentifier() and not name.startswith("__"):
                self._at_home[id(value)] = f"{home_name}.{name}"
        self._written = 0

    def named_value(self, name: str, value: object) -> str:
        """Return the code for a value, and name it in the error if there is none."""
        try:
            return self.value(value)
        except UnwritableError as error:
            raise UnwritableError(f"{name} cannot be written as source: {error}") from None

    def value(self, value: Any, depth: int = 0) -> str:
        """Return an expression that makes the value again, or raise `UnwritableError`."""
        self._written += 1
        _check_size(self._written, depth)
        if type(value) is float and not math.isfinite(value):
            return f'float("{value}")'
        if self._project and (code := self._project.code_for(value)):
            return code
        if type(value) in _LITERALS:
            return ascii(value)
        try:
            return self._compound(value, depth + 1)
        except UnwritableError:
            if id(value) not in self._at_home:
                raise
            return self._at_home[id(value)]

    def keywords(self, values: Mapping[str, Any], depth: int = 0) -> list[str]:
        return [f"{python_name(name)}={self.value(each, depth)}" for name, each in values.items()]

    def _compound(self, value: Any, depth: int) -> str:
        def each(parts: Iterable[Any]) -> list[str]:
            return [self.value(part, depth) for part in parts]

        kind = type(value)
        if kind is list:
            return f"[{', '.join(each(value))}]"
        if kind is tuple and len(value) == 1:
            return f"({self.value(value[0], depth)},)"
        if kind is tuple:
            return f"({', '.join(each(value))})"
        if kind is set and value:
            return f"{{{', '.join(sorted(each(value)))}}}"
        if kind is dict:
            pairs = map("{}: {}".format, each(value), each(value.values()))
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, enum.Enum) and value.name in kind.__members__:
            return f"{self._reference(kind)}.{value.name}"
        if inspect.isclass(value) or inspect.isroutine(value):
            return self._reference(value)
        if kind is Fault:
            self.imports.add(f"from {_PACKAGE} import faults")
            return repr(value)
        if (kind.__module__, kind.__name__) == ("torch", "dtype"):
            self.imports.add("import torch")
            return repr(value)
        if recipe := _recipe(value):
            maker, args, keywords = recipe
            arguments = [*each(args), *self.keywords(keywords, depth)]
            return f"{self._reference(maker)}({', '.join(arguments)})"
        raise UnwritableError(
            f"it is or holds an instance of {kind.__qualname__}. Use plain data, or a dataclass or"
            " function that is defined at the top of a module, and build the rest in the test"
        )

    def _reference(self, thing: Any) -> str:
        """Return the name by which a class or function can be imported."""
        # A package exposes what its private modules define, so the outermost name is the best.
        parts = (getattr(thing, "__module__", None) or "").split(".")
        for count in range(1, len(parts) + 1):
            module = sys.modules.get(".".join(parts[:count]))
            for member in (thing.__name__, thing.__qualname__):
                if module and _lookup(module, member) == thing:
                    return self._member(module, member)
        raise UnwritableError(
            f"{thing.__qualname__} cannot be imported."
            " Define it at the top of a module, with a name of its own"
        )

    def _member(self, module: ModuleType, member: str) -> str:
        """Return the expression for a module's member, and note the import that it needs."""
        name, file = module.__name__, getattr(module, "__file__", None)
        if name == "builtins":
            return member
        if name.startswith(f"{_PACKAGE}."):
            package, _, last = name.rpartition(".")
            self.imports.add(f"from {package} import {last}")
            return f"{last}.{member}"
        if file is None or is_library(file):
            self.imports.add(f"import {name}")
            return f"{name}.{member}"
        outer, dot, inner = member.partition(".")
        if at_home := self._at_home.get(id(getattr(module, outer))):
            return f"{at_home}{dot}{inner}"
        self.imports.add("from importlib import import_module")
        return f"import_module({name!r}).{member}"


def python_name(name: str) -> str:
    if not name.isidentifier() or iskeyword(name):
        raise UnwritableError(f"{name!r} is no Python name")
    return name


def _check_size(parts: int, depth: int = 0) -> None:
    if parts > _MOST_VALUES or depth > _DEEPEST:
        raise UnwritableError(f"it has over {_MOST_VALUES} parts, or {_DEEPEST} levels")


def _lookup(module: ModuleType, path: str) -> Any:
    first, *rest = path.split(".")
    found = vars(module).get(first)
    for name in rest:
        found = getattr(found, name, None)
    return found if callable(found) else None


def _set_fields(value: Any) -> dict[str, Any]:
    """Return a dataclass's arguments, without those that are at their defaults."""
    given = {}
    for field in dataclasses.fields(value):
        if field.init:
            part = getattr(value, field.name)
            # True equals 1, and is not its default.
            spelled_alike = type(part) in _LITERALS and repr(part) == repr(field.default)
            if part is not field.default and not spelled_alike:
                given[field.name] = part
    return given


def _recipe(value: Any) -> tuple[Any, Iterable[Any], Mapping[str, Any]] | None:
    """Return a function and the arguments with which it makes this value, if any are known.

    torch and numpy are not imported for this: if a value is theirs, they are loaded already. An
    object of an unknown class has a recipe if its attributes are just its constructor's
    parameters, or if pickle would make it by calling its class.
    """
    kind = type(value)
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if dataclasses.is_dataclass(value):
        return kind, (), _set_fields(value)
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return kind, (), value._asdict()
    if kind is complex:
        return kind, (value.real, value.imag), {}
    if kind is partial:
        return partial, (value.func, *value.args), value.keywords
    if torch and kind is torch.Tensor:
        _check_size(value.numel())
        options = {"dtype": value.dtype}
        if value.requires_grad:
            options["requires_grad"] = True
        if not value.is_cpu:
            options["device"] = str(value.device)
        if not value.numel():
            return torch.empty, (tuple(value.shape),), options
        return torch.tensor, (value.tolist(),), options
    if numpy and kind is numpy.ndarray:
        _check_size(value.size)
        if not value.size:
            return numpy.empty, (value.shape,), {"dtype": str(value.dtype)}
        return numpy.array, (value.tolist(),), {"dtype": str(value.dtype)}
    if numpy and isinstance(value, numpy.generic):
        return kind, (value.item(),), {}
    try:
        attributes = getattr(value, "__dict__", None)
        if attributes and attributes.keys() == inspect.signature(kind).parameters.keys():
            return kind, (), attributes
        maker, args, *state = value.__reduce__()
    except Exception:  # Each class refuses in a way of its own.
        return None
    if maker is kind and not any(state):
        return kind, args, {}
    if maker is kind and isinstance(value, Mapping) and not any(state[:-1]):
        return kind, (*args, dict(value)), {}
    return None
