"""How a file from `--dist-emit` gets at the test that it reproduces."""

from __future__ import annotations

import dataclasses
import inspect
import random
import sys
import unittest
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import wraps
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
from _pytest.fixtures import FixtureFunctionDefinition

_MODULE_HOOKS = (
    *("setup_module", "teardown_module", "setUpModule", "tearDownModule"),
    *("setup_function", "teardown_function"),
)
_CLASS_HOOKS = (
    ("setup_class", "teardown_class"),
    ("setUpClass", "tearDownClass"),
    ("setup_method", "teardown_method"),
    ("setUp", "tearDown"),
)


class Original:
    """A test elsewhere, as its code now stands, with the fixtures that it can see.

    The fixtures of its class, its module and its conftest files are put into `namespace`, the
    reproducer's `globals()`. `test` is a node id within the project's root. `roots` are the places
    to look for that root, and `python_path` is within it. A relative root starts at the reproducer.
    """

    def __init__(
        self,
        namespace: dict[str, Any],
        test: str,
        *,
        roots: Sequence[str],
        python_path: Sequence[str] = (),
    ) -> None:
        path, *classes, self._name = test.split("::")
        here = Path(namespace["__file__"]).parent
        places = [(here / root).resolve() for root in roots]
        root = next((place for place in places if (place / path).is_file()), None)
        if root is None:
            searched = " or ".join(map(str, places))
            raise FileNotFoundError(f"{path} is not in {searched}: correct `roots` in this file")
        for folder in reversed(python_path):
            _put_first(root / folder)
        conftests = (root / folder / "conftest.py" for folder in reversed(Path(path).parents))
        modules = [_imported(file) for file in (*conftests, root / path) if file.is_file()]
        self.module = owner = modules[-1]
        holders: list[Any] = [*modules]
        for name in classes:
            owner = getattr(owner, name)
            is_unittest = issubclass(owner, unittest.TestCase)
            holders.append(owner(*[self._name] * is_unittest))
        self._owner = holders[-1]
        self._random_states: list[tuple[Callable[[Any], None], Any]] = []

        namespace["pytest_plugins"] = [name for module in modules for name in _plugins(module)]
        namespace.update({n: v for n, v in vars(self.module).items() if n in _MODULE_HOOKS})
        # pytest reads a module's names in sorted order, and a later fixture overrides an earlier.
        namespace["_0_start"] = pytest.fixture(self._start, autouse=True, name="_original_start")
        for level, holder in enumerate(holders, 1):
            namespace.update({f"_{level:03}_{each.name}": each for each in _fixtures(holder)})

    def _start(self, request: pytest.FixtureRequest) -> Iterator[None]:
        """Note the random state that the seed gave, and run a class's own set-up methods."""
        import numpy

        self._random_states = [
            (random.setstate, random.getstate()),
            (numpy.random.set_state, numpy.random.get_state()),
        ]
        with ExitStack() as stack:
            if isinstance(self._owner, unittest.TestCase):
                stack.callback(self._owner.doCleanups)
            for setup, teardown in () if self._owner is self.module else _CLASS_HOOKS:
                self._call_hook(setup)
                stack.callback(self._call_hook, teardown)
            yield

    def _call_hook(self, name: str) -> None:
        if name.endswith("_class"):  # With or without @classmethod.
            holder = subject = type(self._owner)
        else:
            holder, subject = self._owner, getattr(self._owner, self._name)
        if hook := getattr(holder, name, None):
            hook(*[subject][: len(inspect.signature(hook).parameters)])

    def run(self, /, **arguments: Any) -> None:
        """Call the test once. Under `@given`, the arguments take the place of what it draws."""
        __tracebackhide__ = True
        test = getattr(self._owner, self._name)
        if not hasattr(test, "hypothesis"):
            test(**arguments)
            return
        import hypothesis

        handle = test.hypothesis
        body = handle.inner_test

        @wraps(body)
        def run_once(*args: Any, **drawn: Any) -> None:
            __tracebackhide__ = True
            for restore, state in self._random_states:  # Hypothesis has seeded all ranks alike.
                restore(state)
            try:
                body(*args, **drawn | arguments)
            except BaseException as error:
                raise _Done(error) from None
            raise _Done(None)

        # Within the test's own `@given`, `note`, `assume` and the like find their context.
        handle.inner_test = run_once
        try:
            test(**{name: v for name, v in arguments.items() if name not in handle._given_kwargs})
        except _Done as done:
            error = done.args[0]
        else:
            pytest.fail(f"Hypothesis's settings let {self._name} run no example", pytrace=False)
        finally:
            handle.inner_test = body
        if isinstance(error, hypothesis.errors.UnsatisfiedAssumption):
            pytest.skip(f"{self._name} now rejects this example")
        if error is not None:
            raise error


class _Done(BaseException):
    """Gets past Hypothesis, which would go on to other examples."""


def _put_first(folder: Path) -> None:
    name = str(folder.resolve())
    sys.path[:] = [name, *(entry for entry in sys.path if entry != name)]


def _imported(file: Path) -> ModuleType:
    """As pytest imports it by default, so its assertions are rewritten and its siblings found."""
    folder, parts = file.resolve().parent, [file.stem]
    while (folder / "__init__.py").is_file() and folder.name.isidentifier():
        folder, parts = folder.parent, [folder.name, *parts]
    _put_first(folder)
    name = ".".join(parts)
    loaded = getattr(sys.modules.get(name), "__file__", None)
    if loaded and Path(loaded).resolve() != file.resolve():
        del sys.modules[name]  # Another folder's conftest.py.
    return import_module(name)


def _plugins(module: ModuleType) -> list[str]:
    named = getattr(module, "pytest_plugins", ())
    return named.split(",") if isinstance(named, str) else list(named)


def _fixtures(holder: object) -> Iterator[FixtureFunctionDefinition]:
    """Copies that carry their names with them, and are bound to `holder` if it is an instance."""
    for name in dir(holder):
        if type(inspect.getattr_static(holder, name, None)) is FixtureFunctionDefinition:
            fixture = getattr(holder, name)
            marker = fixture._fixture_function_marker
            named = dataclasses.replace(marker, name=marker.name or name, _ispytest=True)
            yield named(fixture._get_wrapped_function())
