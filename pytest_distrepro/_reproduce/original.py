"""How a file from `--dist-emit` gets at the test that it reproduces."""

from __future__ import annotations

import dataclasses
import inspect
import random
import re
import sys
import unittest
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import pytest
from _pytest.compat import getfuncargnames
from _pytest.fixtures import FixtureFunctionDefinition
from _pytest.mark.structures import get_unpacked_marks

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
    An absolute one is the last resort, after the folders above the reproducer and the current one.
    """

    mark = pytest.MarkGenerator(_ispytest=True)
    """As `pytest.mark`, for marks that are registered only in the test's own project."""

    def __init__(
        self,
        namespace: dict[str, Any],
        test: str,
        *,
        roots: Sequence[str],
        python_path: Sequence[str] = (),
    ) -> None:
        path, *classes, self._name = test.split("::")
        self._file, self._id = Path(namespace["__file__"]).resolve(), test
        root = self._root(path, roots)
        for folder in reversed(python_path):
            _put_first(root / folder)
        conftests = (root / folder / "conftest.py" for folder in reversed(Path(path).parents))
        with _marks_of(root):
            modules = [_imported(file) for file in (*conftests, root / path) if file.is_file()]
        self.module = owner = modules[-1]
        holders: list[Any] = [*modules]
        marked: list[Any] = [owner]
        for name in (*classes, self._name):
            if not hasattr(owner, name):
                self._ask_for_edit(
                    f"{root / path} has no {name}", "name the test as it now is", test
                )
            marked.append(owner := getattr(owner, name))
        for owner in marked[1:-1]:
            is_unittest = issubclass(owner, unittest.TestCase)
            holders.append(owner(*[self._name] * is_unittest))
        self._owner = holders[-1]
        self._test = getattr(self._owner, self._name)
        is_unittest = isinstance(self._owner, unittest.TestCase)
        self._arguments = () if is_unittest else getfuncargnames(self._test, name=self._name)
        marks = (mark for each in reversed(marked) for mark in get_unpacked_marks(each))
        used = [name for mark in marks if mark.name == "usefixtures" for name in mark.args]
        self.fixtures = (*used, *self._arguments)
        """The names that the test now asks pytest for."""
        self._random_states: list[tuple[Callable[[Any], None], Any]] = []

        namespace["pytest_plugins"] = [name for module in modules for name in _plugins(module)]
        namespace["pytest_generate_tests"] = self._drop_stale_parameters
        namespace.update({n: v for n, v in vars(self.module).items() if n in _MODULE_HOOKS})
        # pytest reads a module's names in sorted order, and a later fixture overrides an earlier.
        namespace["_0_start"] = pytest.fixture(self._start, autouse=True, name="_original_start")
        for level, holder in enumerate(holders, 1):
            namespace.update({f"_{level:03}_{each.name}": each for each in _fixtures(holder)})

    def _root(self, path: str, roots: Sequence[str]) -> Path:
        """Another checkout may have the fix that this one lacks, so none is taken unannounced."""

        def holding(*places: Path) -> list[Path]:
            return [place.resolve() for place in places if (place / path).is_file()]

        above, current = holding(*self._file.parents), holding(Path.cwd(), *Path.cwd().parents)
        relative = holding(*(self._file.parent / r for r in roots if not Path(r).is_absolute()))
        if checkout := next((place for place in above if (place / ".git").exists()), None):
            relative = [place for place in relative if place.is_relative_to(checkout)]
        near = [*relative, *above, *current]
        if not (found := near or holding(*(Path(r) for r in roots if Path(r).is_absolute()))):
            problem = f"{path} is not in {' or '.join(roots)}, nor above this file"
            self._ask_for_edit(problem, "correct the test's path, or `roots` below it", self._id)
        root = found[0]
        if not near or (current and root not in (*above, *current)):
            text = (
                f"{self._file.name} tests the code in {root}, which is neither above it nor the"
                " current project. If that is the wrong checkout, correct `roots`"
            )
            line = self._line_of("roots=")
            warnings.warn_explicit(text, pytest.PytestWarning, str(self._file), line)
        return root

    def _line_of(self, text: str) -> int:
        """The last one that has the text, since the docstring may have it too."""
        lines = enumerate(self._file.read_text("utf-8", "replace").split("\n"), 1)
        return max(
            (n for n, line in lines if re.search(rf"(?<!\w){re.escape(text)}", line)), default=1
        )

    def _ask_for_edit(self, problem: str, remedy: str, at: str) -> NoReturn:
        where = f"line {self._line_of(at)} of {self._file}"
        pytest.fail(f"{problem}. Edit {where}: {remedy}.", pytrace=False)

    def _drop_stale_parameters(self, metafunc: pytest.Metafunc) -> None:
        """A fixture that is no longer used needs no parameter."""
        marks = metafunc.definition.own_markers
        for mark in [each for each in marks if each.name == "parametrize" and each.args]:
            name = str(mark.args[0])
            if name.isidentifier() and name not in metafunc.fixturenames:
                if not mark.kwargs.get("indirect"):
                    self._refuse_stale(name, f'"{name}",')
                marks[:] = [each for each in marks if each is not mark]

    def _refuse_stale(self, name: str, at: str) -> NoReturn:
        self._ask_for_edit(f"{self._id} no longer takes {name!r}", "rename or remove it", at)

    def _check_provided(self, name: str) -> None:
        request = self._request
        known = request._arg2fixturedefs.get(name) or name == "request"
        if not (known or request._fixturemanager.getfixturedefs(name, request.node)):
            self._ask_for_edit(
                f"{self._id} now takes {name!r}, which is no fixture",
                f'put @pytest.mark.parametrize("{name}", [VALUE]) above it',
                f"def {request.node.originalname}(",
            )

    def _start(self, request: pytest.FixtureRequest) -> Iterator[None]:
        """Note the random state that the seed gave, and run a class's own set-up methods."""
        import numpy

        self._request: pytest.FixtureRequest = request.node._request
        for name in self._arguments:
            if name in request.fixturenames:
                self._check_provided(name)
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
            holder, subject = self._owner, self._test
        if hook := getattr(holder, name, None):
            hook(*[subject][: len(inspect.signature(hook).parameters)])

    def _completed(self, pinned: dict[str, Any]) -> dict[str, Any]:
        """The arguments that the test now takes: those pinned, and fixtures for the rest."""
        drawn = self._test.hypothesis._given_kwargs if hasattr(self._test, "hypothesis") else ()
        taken = {*drawn, *inspect.signature(self._test).parameters}
        for name in sorted(pinned.keys() - taken - {*self._request.fixturenames}):
            self._refuse_stale(name, f"{name}=")
        for name in sorted({*drawn} - pinned.keys()):
            self._ask_for_edit(f"{self._id} now draws {name!r}", f"add {name}=VALUE", "run(")
        arguments = {name: value for name, value in pinned.items() if name in taken}
        for name in self._arguments:
            if name not in arguments:
                self._check_provided(name)
                arguments[name] = self._request.getfixturevalue(name)
        return arguments

    def run(self, /, **arguments: Any) -> None:
        """Call the test once. Under `@given`, the arguments take the place of what it draws."""
        __tracebackhide__ = True
        test, arguments = self._test, self._completed(arguments)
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


@contextmanager
def _marks_of(root: Path) -> Iterator[None]:
    """Only a project's own session knows its marks, so another must not call them typos."""
    config = pytest.mark._config
    with pytest.MonkeyPatch.context() as patch:
        if config and config.rootpath.resolve() != root:
            patch.setattr(pytest.mark, "_config", None)
        yield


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
