"""Reads pickles of our data classes, also after those classes have changed.

A pickle names its classes, and lists most of their fields by position. So a
file is stored with its *layouts*: the names of each class's fields at the
time of writing. Say that a release wrote `Frame("a.py", 3)` with the layout

    {"Frame": ["file", "line"]}

and that `Frame` has since gained a field and moved to another module. The
reader first makes `{"file": "a.py", "line": 3}` of it, and then passes that to
today's `Frame` by keyword. A new field gets its default, and a class is found
by its name alone. Only a name that has changed must be declared.

A schema is every class that the annotations of its root types lead to, so a
new field or class is stored without a change here. Nothing else is ever
loaded: a file may come from anyone, and must not run their code.
"""

from __future__ import annotations

import dataclasses
import io
import pickle
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from enum import Enum, EnumType
from functools import partial
from typing import Any, ClassVar, Self, get_args, get_type_hints

Layouts = dict[str, list[str]]  # The names of each class's fields, in order.
# From a stored "Class" or "Class.field" to its name today. None means that it has been removed.
Renames = Mapping[str, str | None]
Loader = Callable[[bytes], Any]

_OUR_MODULES = "pytest_distrepro."
_STANDARD = {
    (kind.__module__, kind.__name__): kind for kind in (defaultdict, deque, dict, int, list, set)
}


class Schema:
    """The data classes, named tuples and enums that values of the `roots` types can hold."""

    def __init__(self, *roots: object) -> None:
        self.classes: dict[str, Any] = {}
        self.layouts: Layouts = {}
        for root in roots:
            self._add(root)

    def _add(self, annotation: Any) -> None:
        for argument in get_args(annotation):
            self._add(argument)
        if not isinstance(annotation, type) or not annotation.__module__.startswith(_OUR_MODULES):
            return
        name = annotation.__name__
        if self.classes.setdefault(name, annotation) is not annotation:
            raise TypeError(f"two stored classes are called {name}")
        if name in self.layouts or issubclass(annotation, Enum):
            return
        self.layouts[name] = _field_names(annotation)
        hints = get_type_hints(annotation)
        for field in self.layouts[name]:
            self._add(hints[field])

    def load(self, data: bytes) -> Any:
        """Load a pickle that was written with today's layouts."""
        return _Unpickler(data, self.classes).load()

    def loader(self, layouts: Layouts, renames: Renames) -> Loader:
        """Return a function that loads pickles which were written with these `layouts`."""
        classes = dict(self.classes)
        for old, new in renames.items():
            if new in self.classes and "." not in old:
                classes[old] = self.classes[new]  # An enum has no layout, and needs no stand-in.
        for name, fields in layouts.items():
            renamed = [renames.get(f"{name}.{field}", field) for field in fields]
            new = renames.get(name, name)
            attributes = {
                "successor": self.classes[new] if new else None,
                "new_names": dict(zip(fields, renamed, strict=True)),
            }
            classes[name] = type(name, (_StandIn,), attributes)
        return partial(_load_through_stand_ins, classes)


def _field_names(kind: Any) -> list[str]:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if issubclass(kind, tuple):
        return list(kind._fields)
    raise TypeError(f"{kind.__name__} is stored, so it must be a data class or a named tuple")


class _Unpickler(pickle.Unpickler):
    """Loads only the given classes, and a few standard containers.

    A pickle may name any function to call. Refusing all other names keeps a file from running code.
    """

    def __init__(self, data: bytes, classes: Mapping[str, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._classes = classes

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith(_OUR_MODULES) and name in self._classes:
            return self._classes[name]
        if (module, name) in _STANDARD:
            return _STANDARD[module, name]
        if (module, name) == ("builtins", "getattr"):
            return _enum_member  # That is how Python 3.11.0 to 3.11.4 pickle one.
        raise pickle.UnpicklingError(f"{module}.{name} is not one of distrepro's records")


def _enum_member(enum: EnumType, name: str) -> Any:
    return enum[name]


class _StandIn:
    """Takes the place of a stored class while it is unpickled, and collects its fields by name."""

    successor: ClassVar[Any]  # Today's class, or None.
    new_names: ClassVar[dict[str, str | None]]  # By the stored names, in the stored order.
    values: dict[str, Any]  # By the stored names.

    def __new__(cls, *items: Any) -> Self:
        """Take a named tuple's items, which pickle passes to `__new__`."""
        self = super().__new__(cls)
        self.values = dict(zip(cls.new_names, items, strict=False))
        return self

    def __setstate__(self, state: Any) -> None:
        """Take a data class's fields, which pickle passes in one of three forms."""
        if isinstance(state, list):  # It is frozen, and has slots.
            self.values = dict(zip(self.new_names, state, strict=True))
        elif isinstance(state, tuple):  # It has slots.
            self.values = state[1]
        else:
            self.values = state


def _load_through_stand_ins(classes: Mapping[str, Any], data: bytes) -> Any:
    return _Rebuilder().rebuild(_Unpickler(data, classes).load())


class _Rebuilder:
    """Replaces stand-ins by today's classes. Objects that were shared stay shared."""

    def __init__(self) -> None:
        self._done: dict[int, Any] = {}

    def rebuild(self, value: Any) -> Any:
        if id(value) not in self._done:
            self._done[id(value)] = self._rebuilt(value)
        return self._done[id(value)]

    def _rebuilt(self, value: Any) -> Any:
        if isinstance(value, _StandIn):
            return self._instance(value)
        if isinstance(value, dict):
            mapping = value.copy()  # Of the same kind.
            mapping.clear()
            for key, item in value.items():
                mapping[self.rebuild(key)] = self.rebuild(item)
            return mapping
        if isinstance(value, deque):
            return deque(map(self.rebuild, value), value.maxlen)
        if isinstance(value, list | tuple | set | frozenset):
            return type(value)(map(self.rebuild, value))
        return value

    def _instance(self, stored: _StandIn) -> Any:
        """Make today's class from a stand-in's fields, or return None if it has been removed."""
        kind = stored.successor
        if kind is None:
            return None
        values = {}
        for old, new in stored.new_names.items():
            if new and old in stored.values:
                values[new] = self.rebuild(stored.values[old])

        derived = {}  # The fields that `__init__` does not take.
        if dataclasses.is_dataclass(kind):
            for field in dataclasses.fields(kind):
                if not field.init and field.name in values:
                    derived[field.name] = values.pop(field.name)
        instance = stored.successor(**values)
        for name, value in derived.items():
            object.__setattr__(instance, name, value)
        return instance
