"""The private names of pytest and Hypothesis that we use, so that an upgrade breaks one file."""

from __future__ import annotations

import dataclasses
import inspect
import io
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import pytest
from _pytest._code.code import ReprExceptionInfo, ReprFileLocation, ReprTracebackNative
from _pytest._io import TerminalWriter
from _pytest.compat import getfuncargnames as getfuncargnames
from _pytest.fixtures import FixtureFunctionDefinition
from _pytest.mark.structures import get_unpacked_marks as get_unpacked_marks
from _pytest.pathlib import import_path
from _pytest.python import pytest_pyfunc_call
from _pytest.runner import call_and_report
from _pytest.skipping import xfailed_key

TEST_CALLER = pytest_pyfunc_call.__code__  # The frames above it are the same for every test.
UNCHECKED_MARKS = pytest.MarkGenerator(_ispytest=True)  # They need no registering.


def run_phases(item: pytest.Item) -> None:
    """Run an item's setup, call and teardown. Their reports are made, and not logged."""
    if call_and_report(item, "setup", log=False).passed:
        call_and_report(item, "call", log=False)
    call_and_report(item, "teardown", log=False, nextitem=None)
    # A reused rank may run the item again, and its fixtures' values must not outlive it.
    item._report_sections.clear()
    if isinstance(item, pytest.Function):
        item._initrequest()


def skip_at_item(reason: str) -> None:
    """Skip the test, with a report that names the test's line and not ours."""
    raise pytest.skip.Exception(reason, _use_item_location=True)


def xfail_covers(item: pytest.Item, error: BaseException) -> bool:
    """Return whether the xfail mark that is in force, if any, expects such an exception."""
    mark = item.stash.get(xfailed_key, None)
    if mark is None or mark.raises is None:
        return True
    if isinstance(mark.raises, type | tuple):
        return isinstance(error, mark.raises)
    return bool(mark.raises.matches(error))


def plain_failure(text: str, file: str, line: int) -> ReprExceptionInfo:
    """Return a `longrepr` for a report, which shows the text and no traceback."""
    return ReprExceptionInfo(
        reprtraceback=ReprTracebackNative([f"{text}\n"]),
        reprcrash=ReprFileLocation(file, line, text.partition("\n")[0]),
    )


def report_text(report: pytest.TestReport) -> str:
    """Return a report's failure as a terminal would show it."""
    written = io.StringIO()
    report.toterminal(TerminalWriter(written))
    return written.getvalue().strip("\n")


def redirect_terminal(config: pytest.Config, file: IO[str]) -> None:
    if terminal := config.pluginmanager.get_plugin("terminalreporter"):
        terminal._tw._file = file


def temporary_paths(config: Any) -> pytest.TempPathFactory:
    factory: pytest.TempPathFactory = config._tmp_path_factory
    return factory


def move_temporary_paths(config: pytest.Config, folder: Path) -> None:
    if config.pluginmanager.has_plugin("tmpdir"):
        temporary_paths(config)._basetemp = folder


def raw_ini(config: pytest.Config, name: str) -> object:
    """Return a setting as the ini file has it, whatever type was declared for it."""
    return config._inicfg[name].value


def argument_names(item: pytest.Function) -> Sequence[str]:
    return item._fixtureinfo.argnames


def is_indirect(item: pytest.Function, name: str) -> bool:
    """Return whether a parameter goes to a fixture of the user's.

    A direct parameter has a fixture too, which pytest makes up.
    """
    definitions = item._fixtureinfo.name2fixturedefs.get(name, ())
    return bool(definitions) and not definitions[-1].func.__module__.startswith("_pytest.")


def is_provided(request: Any, name: str) -> bool:
    """Return whether a fixture or a parameter of this name serves the request's test."""
    if name == "request" or request._arg2fixturedefs.get(name):
        return True
    return bool(request._fixturemanager.getfixturedefs(name, request.node))


def request_of(item: Any) -> Any:
    """Return what the test itself gets as `request`."""
    return item._request


def fixtures_in(holder: object) -> Iterator[FixtureFunctionDefinition]:
    """Yield a copy of each fixture in a module or an instance.

    A copy keeps its name wherever it is stored, and is bound to `holder` if that is an instance.
    """
    for name in dir(holder):
        if type(inspect.getattr_static(holder, name, None)) is FixtureFunctionDefinition:
            fixture = getattr(holder, name)
            marker = fixture._fixture_function_marker
            named = dataclasses.replace(marker, name=marker.name or name, _ispytest=True)
            yield named(fixture._get_wrapped_function())


def import_from_project(file: Path, root: Path) -> ModuleType:
    """Import a test or conftest file as pytest does by default.

    The marks of another project are not registered in this session, so they are not checked.
    """
    config = pytest.mark._config
    with pytest.MonkeyPatch.context() as patch:
        if config and config.rootpath.resolve() != root:
            patch.setattr(pytest.mark, "_config", None)
        return import_path(file, root=root, consider_namespace_packages=False)


# Hypothesis. Each `test` is a function that `@given` made.


def given_layers(item: Any) -> list[Any]:
    """Return the item's function, and those that it wraps down to the one that `@given` made."""
    layers = [getattr(item.obj, "__func__", item.obj)]
    while hasattr(getattr(layers[-1], "__wrapped__", None), "hypothesis"):
        layers.append(layers[-1].__wrapped__)
    return layers


def drawn_names(test: Any) -> Collection[str]:
    return tuple(test.hypothesis._given_kwargs)


def settings_of(test: Any) -> Any:
    return test._hypothesis_internal_use_settings


def use_settings(test: Any, settings: Any) -> None:
    test._hypothesis_internal_use_settings = settings


def forget_examples(test: Any) -> None:
    """Drop the examples that `@example` and `@reproduce_failure` have added."""
    test.hypothesis_explicit_examples = []
    test._hypothesis_internal_use_reproduce_failure = None


def extend_database_key(inner_test: Any, key: str) -> None:
    inner_test._hypothesis_internal_add_digest = key.encode()


def draws_later(value: object) -> bool:
    """Return whether a value is what `st.data()` gives, or the source of draws within one."""
    return type(value).__name__ in ("ConjectureData", "DataObject")
