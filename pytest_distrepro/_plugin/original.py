"""How a reproducer finds and calls the test or the script that it stands for.

A reproducer holds no copy of the user's code. It runs that code as it now stands, so that it passes
once the bug is fixed. When the code has moved or changed its arguments, the reproducer says which
of its own lines to edit.
"""

from __future__ import annotations

import inspect
import random
import re
import sys
import unittest
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import wraps
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import numpy
import pytest

from .._rank.bodies import InFolder, Module, Script
from . import compat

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


class _ProjectCode:
    """What `Original` and `OriginalScript` share: finding the project, and asking for an edit.

    `namespace` is the reproducer's `globals()`, and `name` is what it calls the thing that it runs.
    """

    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self._file = Path(namespace["__file__"]).resolve()
        self._id = name

    def _root(self, path: str, roots: Sequence[str]) -> Path:
        """Return the project's root, which is the first candidate folder that holds `path`.

        The candidates are the relative `roots`, the folders above the reproducer, the current
        folder and those above it, and last the absolute `roots`. Another checkout may have the fix
        that this one lacks, so taking a folder that may be one gives a warning.
        """
        above = _holding(path, self._file.parents)
        current = _holding(path, [Path.cwd(), *Path.cwd().parents])
        absolute: list[Path] = []
        beside: list[Path] = []
        for candidate in map(Path, roots):
            if candidate.is_absolute():
                absolute.append(candidate)
            else:
                beside.append(self._file.parent / candidate)
        relative = _holding(path, beside)
        if checkouts := _holding(".git", above):
            relative = [place for place in relative if place.is_relative_to(checkouts[0])]

        near = [*relative, *above, *current]
        found = near or _holding(path, absolute)
        if not found:
            problem = f"{path} is not in {' or '.join(roots)}, nor above this file"
            self._ask_for_edit(problem, "correct the path, or `roots` below it", self._id)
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
        """Return the reproducer's last line with this text, since its docstring may have it too."""
        source = self._file.read_text("utf-8", "replace")
        places = [found.start() for found in re.finditer(rf"(?<!\w){re.escape(text)}", source)]
        return source.count("\n", 0, max(places, default=0)) + 1

    def _ask_for_edit(self, problem: str, remedy: str, at: str) -> NoReturn:
        where = f"line {self._line_of(at)} of {self._file}"
        pytest.fail(f"{problem}. Edit {where}: {remedy}.", pytrace=False)


class OriginalScript(_ProjectCode):
    """A script as its code now stands, for `dist_run(script, *arguments, ranks=2)`.

    `script` is a path within the project's root or, with `module`, a name for `python -m`. The root
    is found as `Original` finds it. The script runs in the folder `cwd` within it, and can import
    from the folders of `python_path`.
    """

    def __init__(
        self,
        namespace: dict[str, Any],
        script: str,
        *,
        roots: Sequence[str],
        cwd: str = ".",
        module: bool = False,
        python_path: Sequence[str] = (),
    ) -> None:
        super().__init__(namespace, script)
        self._is_module = module
        self.root = self._module_root(roots) if module else self._root(script, roots)
        sys.path[:0] = [str((self.root / folder).resolve()) for folder in python_path]
        self._cwd = self.root / cwd
        if not self._cwd.is_dir():  # A folder outside the project may not have moved with it.
            self._cwd = self.root

    def _module_root(self, roots: Sequence[str]) -> Path:
        """Return the folder from which `python -m` finds the module."""
        stem = self._id.replace(".", "/")
        places = [self._file.parent / root for root in roots]
        for place in (*places, *self._file.parents, Path.cwd()):
            for path in (f"{stem}.py", f"{stem}/__main__.py"):
                if (place / path).is_file():
                    return self._root(path, roots)
        # The module is installed, so any folder will do.
        for place in places:
            if place.is_dir():
                return place
        return Path.cwd()

    def body(self, arguments: Sequence[object]) -> InFolder:
        """Return the body that `dist_run` gives to each rank."""
        words = tuple(map(str, arguments))
        if self._is_module:
            return InFolder(self._cwd, Module(self._id, words))
        return InFolder(self._cwd, Script(self.root / self._id, words))


class Original(_ProjectCode):
    """A test elsewhere, as its code now stands, with the fixtures that it can see.

    The fixtures of its class, its module and its conftest files are put into `namespace`, the
    reproducer's `globals()`. `test` is a node id within the project's root. `roots` are the places
    to look for that root, and `python_path` is within it. A relative root starts at the reproducer.
    An absolute one is the last resort, after the folders above the reproducer and the current one.
    """

    mark = compat.UNCHECKED_MARKS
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
        super().__init__(namespace, test)
        self.root = root = self._root(path, roots)
        sys.path[:0] = [str((root / folder).resolve()) for folder in python_path]
        modules = _imported_with_conftests(path, root)
        self.module = modules[-1]
        nesting = self._look_up([*classes, self._name], root / path)
        instances = [_instance(cls, self._name) for cls in nesting[1:-1]]
        holders = [*modules, *instances]
        self._owner: Any = holders[-1]
        self._test = getattr(self._owner, self._name)
        self._arguments: tuple[str, ...] = ()
        if not isinstance(self._owner, unittest.TestCase):
            self._arguments = compat.getfuncargnames(self._test, name=self._name)
        self.fixtures = (*_used_fixtures(nesting), *self._arguments)
        """The names that the test now asks pytest for."""
        self._lend_fixtures(namespace, modules, holders)

    def _look_up(self, names: list[str], file: Path) -> list[Any]:
        """Return the module, then each class around the test, and last the test."""
        nesting: list[Any] = [self.module]
        for name in names:
            if not hasattr(nesting[-1], name):
                self._ask_for_edit(f"{file} has no {name}", "name the test as it now is", self._id)
            nesting.append(getattr(nesting[-1], name))
        return nesting

    def _lend_fixtures(
        self, namespace: dict[str, Any], modules: list[ModuleType], holders: list[Any]
    ) -> None:
        """Put the plugins, hooks and fixtures that the test can see into the reproducer."""
        plugins: list[str] = []
        for module in modules:
            plugins.extend(_plugins(module))
        namespace["pytest_plugins"] = plugins
        namespace["pytest_generate_tests"] = self._drop_stale_parameters
        for name in _MODULE_HOOKS & vars(self.module).keys():
            namespace[name] = vars(self.module)[name]
        # pytest reads a module's names in sorted order, and a later fixture overrides an earlier.
        namespace["_0_start"] = pytest.fixture(self._start, autouse=True, name="_original_start")
        for level, holder in enumerate(holders, 1):
            for fixture in compat.fixtures_in(holder):
                namespace[f"_{level:03}_{fixture.name}"] = fixture

    def _drop_stale_parameters(self, metafunc: pytest.Metafunc) -> None:
        """Drop a pinned parameter of a fixture that the test no longer uses.

        A pinned argument that the test no longer takes may only have been renamed. So that is not
        dropped, and the user is asked for an edit.
        """
        marks = metafunc.definition.own_markers
        for mark in list(marks):
            if mark.name != "parametrize" or not mark.args:
                continue
            name = str(mark.args[0])
            if name.isidentifier() and name not in metafunc.fixturenames:
                if not mark.kwargs.get("indirect"):
                    self._refuse_stale(name, f'"{name}",')
                marks[:] = [each for each in marks if each is not mark]

    def _refuse_stale(self, name: str, at: str) -> NoReturn:
        self._ask_for_edit(f"{self._id} no longer takes {name!r}", "rename or remove it", at)

    def _check_provided(self, name: str) -> None:
        if not compat.is_provided(self._request, name):
            self._ask_for_edit(
                f"{self._id} now takes {name!r}, which is no fixture",
                f'put @pytest.mark.parametrize("{name}", [VALUE]) above it',
                f"def {self._request.node.originalname}(",
            )

    def _start(self, request: pytest.FixtureRequest) -> Iterator[None]:
        """Note the random state that the seed gave, and run a class's own set-up methods."""
        self._request: pytest.FixtureRequest = compat.request_of(request.node)
        for name in self._arguments:
            if name in request.fixturenames:
                self._check_provided(name)
        self._random_states = random.getstate(), numpy.random.get_state()
        with ExitStack() as stack:
            if isinstance(self._owner, unittest.TestCase):
                stack.callback(self._owner.doCleanups)
            if self._owner is not self.module:
                for setup, teardown in _CLASS_HOOKS:
                    self._call_hook(setup)
                    stack.callback(self._call_hook, teardown)
            yield

    def _call_hook(self, name: str) -> None:
        """Call one of a test class's set-up or tear-down methods, if the class has it."""
        if name.endswith("_class"):  # With or without @classmethod.
            holder = subject = type(self._owner)
        else:
            holder, subject = self._owner, self._test
        hook = getattr(holder, name, None)
        if hook and inspect.signature(hook).parameters:
            hook(subject)
        elif hook:
            hook()

    def _completed(self, pinned: dict[str, Any]) -> dict[str, Any]:
        """Return the test's present arguments: the pinned ones, and fixtures for the rest."""
        drawn = compat.drawn_names(self._test) if hasattr(self._test, "hypothesis") else ()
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
        arguments = self._completed(arguments)
        if hasattr(self._test, "hypothesis"):
            self._run_as_example(arguments)
        else:
            self._test(**arguments)

    def _run_as_example(self, arguments: dict[str, Any]) -> None:
        """Let the test's own `@given` call its body once, with these arguments."""
        __tracebackhide__ = True
        import hypothesis

        test = self._test
        handle = test.hypothesis
        body = handle.inner_test

        @wraps(body)
        def run_once(*args: Any, **drawn: Any) -> None:
            __tracebackhide__ = True
            random.setstate(self._random_states[0])  # Hypothesis has seeded all ranks alike.
            numpy.random.set_state(self._random_states[1])
            try:
                body(*args, **drawn | arguments)
            except BaseException as error:
                raise _Done(error) from None
            raise _Done(None)

        # Within the test's own `@given`, `note`, `assume` and the like find their context.
        handle.inner_test = run_once
        try:
            undrawn = arguments.keys() - compat.drawn_names(test)
            test(**{name: arguments[name] for name in undrawn})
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
    """Carries a test's outcome past Hypothesis, which would go on to other examples."""


def _holding(path: str, folders: Iterable[Path]) -> list[Path]:
    return [folder.resolve() for folder in folders if (folder / path).exists()]


def _imported_with_conftests(path: str, root: Path) -> list[ModuleType]:
    """Import the conftest files above a test module, outermost first, and then the module."""
    files = [root / folder / "conftest.py" for folder in reversed(Path(path).parents)]
    files.append(root / path)
    modules = []
    for file in files:
        if file.is_file():
            modules.append(_imported(file, root))
    return modules


def _imported(file: Path, root: Path) -> ModuleType:
    """Import a file of the project, even if another folder's file of that name is imported."""
    loaded = getattr(sys.modules.get(file.stem), "__file__", None)
    in_package = file.with_name("__init__.py").is_file()
    if loaded and not in_package and Path(loaded).resolve() != file.resolve():
        del sys.modules[file.stem]  # Another folder's conftest.py.
    return compat.import_from_project(file.resolve(), root)


def _instance(cls: type, test_name: str) -> Any:
    return cls(test_name) if issubclass(cls, unittest.TestCase) else cls()


def _used_fixtures(nesting: list[Any]) -> Iterator[str]:
    """Yield the names in the `usefixtures` marks of a test and of what is around it."""
    for holder in reversed(nesting):
        for mark in compat.get_unpacked_marks(holder):
            if mark.name == "usefixtures":
                yield from mark.args


def _plugins(module: ModuleType) -> list[str]:
    named = getattr(module, "pytest_plugins", ())
    return named.split(",") if isinstance(named, str) else list(named)
