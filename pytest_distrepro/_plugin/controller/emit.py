"""`--dist-emit`: a test file for each distinct failure, which calls the user's own test."""

from __future__ import annotations

import dataclasses
import inspect
import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from keyword import iskeyword
from pathlib import Path
from typing import Any

import pytest

from ..._reproduce.files import (
    Diagnosis,
    confirm_tests,
    is_reproducer,
    pinned_world,
    unpinned_text,
    versions_text,
    write_source,
)
from ..._reproduce.source import (
    Brackets,
    Code,
    Source,
    UnwritableError,
    call,
    docstring,
    laid_out,
    prefixed,
    quoted,
)
from ..marker import SIZE_FIXTURE, parameters
from .given import is_given
from .worlds import Attempt, Worlds

_INDENT = "    "
_DROPPED_MARKS = (
    *("dist", "parametrize", "usefixtures"),  # Written in another form.
    *("skip", "skipif", "xfail"),  # They would hide the failure.
    *("flaky", "repeat"),
    *("hypothesis", "only", "order", "dependency", "depends"),  # They choose among a suite's tests.
)
# The others come only from the test's own call, which may be one of several that differ.
_PINNED_FOR_DIST_RUN = ("ranks", "backend", "timeout", "seed", "jitter", "env")


def emit_reproducers(worlds: Worlds, failures: Sequence[tuple[BaseException, Attempt]]) -> str:
    """Write and confirm the files, and say what came of that. It never raises."""
    item, folder = worlds.item, worlds.settings.emit
    assert folder is not None
    if not isinstance(item, pytest.Function) or inspect.iscoroutinefunction(item.obj):
        return "None written: a reproducer can call only a plain test function or method."
    lines, expected = [], {}
    try:
        if is_reproducer(item.path):
            return "None written: this test is a reproducer already."
        for error, attempt in failures:
            root_cause = attempt.outcome.errors[0]
            diagnosis = Diagnosis(root_cause.kind.value, root_cause.message)
            try:
                expected[_write(item, folder.resolve(), error, attempt, diagnosis)] = diagnosis
            except UnwritableError as problem:
                lines.append(f"None written for {diagnosis.kind}: {problem}.")
        if expected:
            spec, config = failures[0][1].outcome.spec, item.config
            with worlds.timeouts.taken_over(item):  # It is not the test's time.
                lines += map(str, confirm_tests(expected, spec, config.invocation_params.dir))
    except Exception as problem:  # The report of the failure itself matters more.
        lines += [f"{path}  NOT confirmed" for path in expected]
        lines.append(f"Could not finish the reproducers: {type(problem).__name__}: {problem}")
    return "\n".join(lines)


def _write(
    item: pytest.Function,
    folder: Path,
    error: BaseException,
    attempt: Attempt,
    diagnosis: Diagnosis,
) -> Path:
    file = _File(item, attempt, f"{item.originalname}_{diagnosis.kind}")
    if attempt.call is None:
        test = file.marked_test()
    else:
        try:
            test = file.dist_run_test(error)
        except UnwritableError as problem:
            file = _File(item, attempt, file.name)
            try:
                test = file.direct_call(*attempt.call)
            except UnwritableError:
                raise problem from None
    original = file.original(folder)
    environment = attempt.outcome.run.ranks[0].environment
    title = f"Reproduces a failure of {item.nodeid}."
    head = docstring(
        title, diagnosis.excerpt, unpinned_text(attempt.outcome.spec), versions_text(environment)
    )
    text = f"{head}\n\n{file.source.imports()}\n\n{original}\n\n\n{test}\n"
    name = f"test_{item.path.stem.removeprefix('test_')}_{file.name.removeprefix('test')}"
    # The seed differs from run to run, and would otherwise leave a file for each.
    subject = item.nodeid + test.replace(f"seed={attempt.outcome.spec.seed}", "")
    return write_source(folder, name, text, "".join(subject.split()).replace(",", ""))


class _File:
    def __init__(self, item: pytest.Function, attempt: Attempt, name: str) -> None:
        self.name = name if name.startswith("test") else f"test_{name}"
        self.source = Source(item.module, "ORIGINAL.module")
        self._item, self._attempt = item, attempt
        self._world = pinned_world(attempt.outcome.spec, self.source)

    def original(self, folder: Path) -> str:
        item, config, source = self._item, self._item.config, self.source
        root = config.rootpath if item.path.is_relative_to(config.rootpath) else item.path.parent
        classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
        test = "::".join([item.path.relative_to(root).as_posix(), *classes, item.originalname])
        # The first goes on working in another checkout, the second if the file is moved.
        places = {"roots": [os.path.relpath(root.resolve(), folder), str(root)]}
        entries = [*config.getini("pythonpath")]
        if {"", str(config.invocation_params.dir)} & {*sys.path}:  # As after `python -m pytest`.
            entries.append(config.invocation_params.dir)
        if python_path := [os.path.relpath(entry, root) for entry in dict.fromkeys(entries)]:
            places["python_path"] = python_path
        named = {name: source.value(value) for name, value in places.items()}
        made = call(source.use("pytest_distrepro", "Original"), "globals()", quoted(test), **named)
        return laid_out(prefixed("ORIGINAL = ", made))

    def marked_test(self) -> str:
        marker = call(f"@{self.source.use('pytest')}.mark.dist", **self._world)
        return f"{laid_out(marker)}\n{self._test(self._attempt.example)}"

    def dist_run_test(self, error: BaseException) -> str:
        """The whole test runs, since its function may be local and the bug in its arguments."""
        source = self.source = Source(self._item.module, "ORIGINAL.module")
        spec = self._attempt.outcome.spec
        world = pinned_world(dataclasses.replace(spec, faults=()), source)
        pinned = {name: code for name, code in world.items() if name in _PINNED_FOR_DIST_RUN}
        wrapped = call(source.use("functools", "partial"), "dist_run", **pinned)
        fixture = [
            f'@{source.use("pytest")}.fixture(scope="session")',
            "def dist_run(dist_run):",
            laid_out(prefixed("return ", wrapped), _INDENT),
        ]
        return "\n".join([*fixture, "", "", self._test(_drawn(self._item, error))])

    def direct_call(self, function: Any, args: Sequence[Any]) -> str:
        values = [self.source.named_value("dist_run's call", each) for each in (function, *args)]
        body = laid_out(call("dist_run", *values, **self._world), _INDENT)
        return f"{laid_out(call(f'def {self.name}', 'dist_run'), suffix=':')}\n{body}"

    def _test(self, example: Mapping[str, Any]) -> str:
        source = self.source
        values = {name: source.named_value(repr(name), v) for name, v in example.items()}
        body = call("ORIGINAL.run", **values)
        lines = [
            *map(laid_out, self._marks()),
            f"def {self.name}():",
            laid_out(body, _INDENT),
        ]
        return "\n".join(lines)

    def _marks(self) -> list[Code]:
        item, source = self._item, self.source
        mark = f"@{source.use('pytest')}.mark"
        # The closest mark comes first, and is the lowest of a function's decorators.
        carried = [each for each in item.iter_markers() if each.name not in _DROPPED_MARKS]
        marks: list[Code] = [*map(self._carried, reversed(carried))]
        marks.append(f"{mark}.usefixtures(*ORIGINAL.fixtures)")
        for name, value in parameters(item).items():
            if name == SIZE_FIXTURE:
                continue
            definitions = item._fixtureinfo.name2fixturedefs.get(name, ())
            # A direct parameter is served by a fixture that pytest makes up.
            indirect = any(not d.func.__module__.startswith("_pytest.") for d in definitions[-1:])
            listed = Brackets("[", (source.named_value(repr(name), value),), "]")
            options = {"indirect": "True"} if indirect else {}
            marks.append(call(f"{mark}.parametrize", quoted(name), listed, **options))
        return marks

    def _carried(self, mark: pytest.Mark) -> Code:
        written = partial(self.source.named_value, f"the mark {mark.name!r}")
        if not all(
            name.isidentifier() and not iskeyword(name) for name in (mark.name, *mark.kwargs)
        ):
            raise UnwritableError(f"the mark {mark.name!r} has a name that is no Python name")
        maker = f"@ORIGINAL.mark.{mark.name}"
        if any(map(callable, mark.args)):  # Or the mark would decorate its argument.
            maker += ".with_args"
        keywords = {name: written(value) for name, value in mark.kwargs.items()}
        return call(maker, *map(written, mark.args), **keywords) if mark.args or keywords else maker


def _drawn(item: pytest.Function, error: BaseException) -> Mapping[str, Any]:
    """Hypothesis's example, from the frame in which the test's body failed."""
    if not is_given(item):
        return {}
    handle = item.obj.hypothesis
    code = inspect.unwrap(handle.inner_test).__code__
    for frame, _ in traceback.walk_tb(error.__traceback__):
        with suppress(KeyError):
            if frame.f_code is code:
                return {name: frame.f_locals[name] for name in handle._given_kwargs}
    raise UnwritableError("the example that Hypothesis drew is no longer to be had")
