"""Writes values, imports and docstrings as Python source, laid out as ruff's formatter would."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import math
import sys
import textwrap
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import pairwise
from types import ModuleType
from typing import Any, NamedTuple

from .._model.faults import Fault
from .._model.frames import is_library

WIDTH = 88  # Ruff's default. What is split ends in a comma, and so stays split at any width.
_PACKAGE = "pytest_distrepro"
_MOST_VALUES = 20_000
_DEEPEST = 40


class UnwritableError(ValueError):
    """A value has no source that would make it again."""


class Brackets(NamedTuple):
    opening: str
    items: tuple[Code, ...]
    closing: str


Code = str | Brackets


def prefixed(prefix: str, code: Code) -> Code:
    return prefix + code if isinstance(code, str) else code._replace(opening=prefix + code.opening)


def call(function: str, /, *args: Code, **keywords: Code) -> Brackets:
    named = (prefixed(f"{name}=", code) for name, code in keywords.items())
    return Brackets(f"{function}(", (*args, *named), ")")


def flat(code: Code) -> str:
    if isinstance(code, str):
        return code
    comma = "," if code.opening.endswith("(") and code.closing == ",)" else ""
    return f"{code.opening}{', '.join(map(flat, code.items))}{comma}{code.closing.lstrip(',')}"


def laid_out(code: Code, indent: str = "", suffix: str = "") -> str:
    line = f"{indent}{flat(code)}{suffix}"
    if len(line) <= WIDTH or isinstance(code, str) or not code.items:
        return line
    items = (laid_out(item, f"{indent}    ", ",") for item in code.items)
    closing = f"{indent}{code.closing.lstrip(',')}{suffix}"
    return "\n".join([indent + code.opening, *items, closing])


def quoted(text: str) -> str:
    quote = "'" if text.count('"') > text.count("'") else '"'
    characters = (f"\\{c}" if c == quote else ascii(c)[1:-1] for c in text)
    return f"{quote}{''.join(characters)}{quote}"


def docstring(*paragraphs: str) -> str:
    lines: list[str] = []
    for line in _unwrapped("\n\n".join(filter(None, paragraphs)).expandtabs().splitlines()):
        safe = "".join(c if c.isprintable() and c != "\\" else ascii(c)[1:-1] for c in line)
        indent = " " * min(len(safe) - len(safe.lstrip()), WIDTH // 2)
        lines += textwrap.wrap(
            safe.replace('"""', r"\"\"\""),
            WIDTH if lines else WIDTH - 3,
            subsequent_indent=indent + "    " * _is_row(safe),
            break_long_words=False,
            break_on_hyphens=False,
        ) or [""]
    return "\n".join([f'"""{lines[0]}', *lines[1:], '"""'])


def _is_row(line: str) -> bool:
    return "  " in line.strip()


def _unwrapped(lines: list[str]) -> list[str]:
    """Prose that was wrapped for a wider terminal, joined again."""
    joined: list[str] = []
    for before, line in pairwise(["", *lines]):
        if len(before) > WIDTH and line.strip() and not _is_row(before) and not _is_row(line):
            joined[-1] += f" {line.strip()}"
        else:
            joined.append(line)
    return joined


class Source:
    """Turns values into code, and keeps track of the imports that the code needs.

    What the module `home` holds is reached through the expression `home_name`, since the user's
    own modules may not be importable where the file's imports stand.
    """

    def __init__(self, home: ModuleType | None = None, home_name: str = "") -> None:
        self._imports: dict[str, set[str]] = {}  # An empty name stands for the module itself.
        self._at_home = {
            id(value): f"{home_name}.{name}"
            for name, value in (vars(home).items() if home else ())
            if name.isidentifier() and not name.startswith("__")
        }
        self._written = 0

    def use(self, module: str, name: str = "") -> str:
        self._imports.setdefault(module, set()).add(name)
        return name or module

    def imports(self) -> str:
        sections: dict[bool, list[str]] = {True: [], False: []}
        for whole in (True, False):
            for module, names in sorted(self._imports.items(), key=lambda pair: pair[0].lower()):
                section = sections[module.partition(".")[0] in sys.stdlib_module_names]
                if whole and "" in names:
                    section.append(f"import {module}")
                elif not whole and (members := sorted(names - {""})):
                    section.append(f"from {module} import {', '.join(members)}")
        return "\n\n".join("\n".join(lines) for lines in sections.values() if lines)

    def named_value(self, name: str, value: object) -> Code:
        try:
            return self.value(value)
        except UnwritableError as error:
            raise UnwritableError(f"{name} cannot be written as source: {error}") from None

    def value(self, value: Any, depth: int = 0) -> Code:
        self._written += 1
        _check_size(self._written, depth)
        if (literal := _literal(value)) is not None:
            return literal
        try:
            return self._compound(value, depth + 1)
        except UnwritableError:
            if id(value) not in self._at_home:
                raise
            return self._at_home[id(value)]

    def _compound(self, value: Any, depth: int) -> Code:
        def each(parts: Iterable[Any]) -> tuple[Code, ...]:
            return tuple(self.value(part, depth) for part in parts)

        def made_by(maker: Any, args: Iterable[Any], keywords: Mapping[str, Any]) -> Code:
            name = maker if isinstance(maker, str) else self._reference(maker)
            named = dict(zip(keywords, each(keywords.values()), strict=True))
            return call(name, *each(args), **named)

        kind = type(value)
        if kind is list:
            return Brackets("[", each(value), "]")
        if kind is tuple:
            return Brackets("(", each(value), ",)" if len(value) == 1 else ")")
        if kind is set:
            return Brackets("{", tuple(sorted(each(value), key=flat)), "}") if value else "set()"
        if kind is dict:
            pairs = zip(each(value), each(value.values()), strict=True)
            return Brackets("{", tuple(prefixed(f"{flat(k)}: ", v) for k, v in pairs), "}")
        if isinstance(value, enum.Enum) and value.name in kind.__members__:
            return f"{self._reference(kind)}.{value.name}"
        if inspect.isclass(value) or inspect.isroutine(value):
            return self._reference(value)
        if kind is Fault:
            selectors = _set_fields(value) | {"when_env": dict(value.when_env or ())}
            maker = f"{self.use(_PACKAGE, 'faults')}.{selectors.pop('action')}"
            return made_by(maker, (), {k: v for k, v in selectors.items() if v != {}})
        if (kind.__module__, kind.__name__) == ("torch", "dtype"):
            return f"{self.use('torch')}.{str(value).rpartition('.')[2]}"
        if recipe := _recipe(value):
            return made_by(*recipe)
        raise UnwritableError(
            f"it is or holds an instance of {kind.__qualname__}. Use plain data, or a dataclass or"
            " function that is defined at the top of a module, and build the rest in the test"
        )

    def _reference(self, thing: Any) -> str:
        module_name = getattr(thing, "__module__", None) or ""
        path = thing.__qualname__
        # A package exposes what its private modules define, so the outermost name is the best.
        parts = module_name.split(".")
        for name in (".".join(parts[:count]) for count in range(1, len(parts) + 1)):
            module = sys.modules.get(name)
            for member in (thing.__name__, path):
                if module and _lookup(module, member) == thing:
                    return self._member(module, member, thing)
        raise UnwritableError(
            f"{path} cannot be imported. Define it at the top of a module, with a name of its own"
        )

    def _member(self, module: ModuleType, member: str, thing: Any) -> str:
        name, file = module.__name__, getattr(module, "__file__", None)
        if name == "builtins":
            return member
        if name.startswith(f"{_PACKAGE}."):
            return f"{self.use(*name.rsplit('.', 1))}.{member}"
        if file is None or is_library(file):
            return f"{self.use(name)}.{member}"
        outer, dot, inner = member.partition(".")
        if at_home := self._at_home.get(id(getattr(module, outer))):
            return f"{at_home}{dot}{inner}"
        return f"{self.use('importlib', 'import_module')}({quoted(name)}).{member}"


def _check_size(parts: int, depth: int = 0) -> None:
    if parts > _MOST_VALUES or depth > _DEEPEST:
        raise UnwritableError(f"it has over {_MOST_VALUES} parts, or {_DEEPEST} levels")


def _lookup(module: ModuleType, path: str) -> Any:
    first, *rest = path.split(".")
    found = vars(module).get(first)
    for name in rest:
        found = getattr(found, name, None)
    return found if callable(found) else None


def _literal(value: Any) -> str | None:
    kind = type(value)
    if value is None or value is Ellipsis or kind in (bool, int):
        return repr(value)
    if kind is float:
        return repr(value).replace("e+", "e") if math.isfinite(value) else f'float("{value}")'
    if kind is str:
        return quoted(value)
    if kind is bytes:
        return "b" + quoted(value.decode("latin-1"))
    return repr(value) if kind is range else None


def _set_fields(value: Any) -> dict[str, Any]:
    """A dataclass's arguments, less the plain ones that are at their defaults."""
    given = {field: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    return {
        field.name: part
        for field, part in given.items()
        if part is not field.default and not _same_literal(part, field.default)
    }


def _same_literal(one: Any, other: Any) -> bool:
    return _literal(one) is not None and _literal(one) == _literal(other)


def _recipe(value: Any) -> tuple[Any, Iterable[Any], Mapping[str, Any]] | None:
    """A function, and the arguments with which it makes this value."""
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
        options = {"dtype": value.dtype} | ({"requires_grad": True} if value.requires_grad else {})
        if value.device.type != "cpu":
            options["device"] = str(value.device)
        if not value.numel():
            return torch.empty, (tuple(value.shape),), options
        return torch.tensor, (value.tolist(),), options
    if numpy and kind is numpy.ndarray:
        _check_size(value.size)
        maker, first = (numpy.array, value.tolist()) if value.size else (numpy.empty, value.shape)
        return maker, (first,), {"dtype": str(value.dtype)}
    if numpy and isinstance(value, numpy.generic):
        return kind, (value.item(),), {}
    try:
        attributes = getattr(value, "__dict__", None)
        if attributes and attributes.keys() == inspect.signature(kind).parameters.keys():
            return kind, (), attributes
        maker, args, *state = value.__reduce__()
    except Exception:  # Each class refuses in a way of its own.
        return None
    if maker is kind and isinstance(value, Mapping) and not any(state[:-1]):
        return kind, (*args, dict(value)), {}
    return (maker, args, {}) if maker is kind and not any(state) else None
