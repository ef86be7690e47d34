"""`--dist-emit`: a test file for each distinct failure, which calls the user's own test."""

from __future__ import annotations

import inspect
import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from ..._model.spec import WorldSpec
from ..._report.prose import text_of
from ..._reproduce import files
from ..._reproduce.confirm import Symptom, confirm_tests
from ..._reproduce.source import Project, SourceWriter, UnwritableError, python_name
from ..._reproduce.variables import python_path_within, with_inherited
from .. import compat
from ..marker import SIZE_FIXTURE, parameters
from .given import is_given
from .worlds import Attempt, Worlds

_DROPPED_MARKS = (
    *("dist", "parametrize", "usefixtures"),  # Written in another form.
    *("skip", "skipif", "xfail"),  # They would hide the failure.
    *("flaky", "repeat"),
    *("hypothesis", "only", "order", "dependency", "depends"),  # They choose among a suite's tests.
)
# The others come only from the test's own call, which may be one of several that differ.
_PINNED_FOR_DIST_RUN = (
    "ranks",
    "backend",
    "timeout",
    "seed",
    "jitter",
    "strict",
    "env",
    "explore",
    "parity",
)


def emit_reproducers(worlds: Worlds, failures: Sequence[tuple[BaseException, Attempt]]) -> str:
    """Write a file for each failure, run it once, and return a text on what came of that.

    This never raises, because the report of the failure itself matters more.
    """
    item = worlds.item
    folder = worlds.settings.emit
    assert folder is not None
    if not isinstance(item, pytest.Function) or inspect.iscoroutinefunction(item.obj):
        return "None written: a reproducer can call only a plain test function or method."
    lines: list[str] = []
    expected: dict[Path, Symptom] = {}
    try:
        if files.is_reproducer(item.path):
            return "None written: this test is a reproducer already."
        for error, attempt in failures:
            symptom = Symptom.of(attempt.outcome)
            try:
                expected[_write(item, folder.resolve(), error, attempt, symptom)] = symptom
            except UnwritableError as problem:
                lines.append(f"None written for {symptom.kind}: {problem}.")
        if expected:
            _, first = failures[0]
            cwd = item.config.invocation_params.dir
            with worlds.timeouts.taken_over(item):  # It is not the test's time.
                lines += map(str, confirm_tests(expected, first.outcome.spec, cwd))
    except Exception as problem:
        lines += [f"{path}  NOT confirmed" for path in expected]
        lines.append(f"Could not finish the reproducers: {type(problem).__name__}: {problem}")
    return "\n".join(lines)


def _write(
    item: pytest.Function, folder: Path, error: BaseException, attempt: Attempt, symptom: Symptom
) -> Path:
    """Write the reproducer of one failure, and return its path.

    It calls the whole test if it can. Otherwise it repeats only the failing call of `dist_run`.
    """
    name = f"{item.originalname}_{symptom.kind}"
    if not name.startswith("test"):
        name = f"test_{name}"
    spec = with_inherited(attempt.outcome.spec, [item.path])
    spec = files.failing_on(symptom, spec)
    project = Project(_root_of(item), "ORIGINAL.root")
    source = SourceWriter(item.module, "ORIGINAL.module", project)
    try:
        test = _whole_test(name, item, error, attempt, spec, source)
    except UnwritableError as problem:
        if attempt.call is None:
            raise
        source = SourceWriter(item.module, "ORIGINAL.module", project)
        try:
            test = _failing_call(name, attempt.call, spec, source)
        except UnwritableError:
            raise problem from None
    environment = attempt.outcome.run.ranks[0].environment
    title = f"Reproduces a failure of {item.nodeid}."
    location = _project_roots(item, folder)
    code = text_of("python/emitted.py.jinja", spec=spec, source=source, test=test, **location)
    text = files.file_text(files.description(title, spec, symptom, environment), source, code)
    # The seed differs from run to run, and would otherwise leave a file for each.
    subject = item.nodeid + files.formatted(test).replace(f"seed={spec.seed}", "")
    stem = f"test_{item.path.stem.removeprefix('test_')}_{name.removeprefix('test')}"
    return files.write_source(folder, stem, text, "".join(subject.split()).replace(",", ""))


def _root_of(item: pytest.Function) -> Path:
    root = item.config.rootpath
    return root if item.path.is_relative_to(root) else item.path.parent


def _project_roots(item: pytest.Function, folder: Path) -> dict[str, Any]:
    """Return the arguments by which `Original` finds the test."""
    config = item.config
    root = _root_of(item)
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    test_id = "::".join([item.path.relative_to(root).as_posix(), *classes, item.originalname])
    places = {"roots": [os.path.relpath(root.resolve(), folder)]}
    entries = [*config.getini("pythonpath"), *python_path_within(config.invocation_params.dir)]
    if {"", str(config.invocation_params.dir)} & {*sys.path}:  # As after `python -m pytest`.
        entries.append(config.invocation_params.dir)
    if entries:
        places["python_path"] = [os.path.relpath(entry, root) for entry in dict.fromkeys(entries)]
    return {"test_id": test_id, "places": places}


def _whole_test(
    name: str,
    item: pytest.Function,
    error: BaseException,
    attempt: Attempt,
    spec: WorldSpec,
    source: SourceWriter,
) -> str:
    """Return the source of a test that calls the original with everything pinned.

    This is preferred with `dist_run` too, since its function may be local and the bug in its
    arguments.
    """
    world = files.pinned_world(spec)
    example = attempt.example
    if attempt.call:
        world = {key: value for key, value in world.items() if key in _PINNED_FOR_DIST_RUN}
        example = _drawn(item, error)
    # The closest mark comes first, and is the lowest of a function's decorators.
    carried = [mark for mark in item.iter_markers() if mark.name not in _DROPPED_MARKS]
    pinned = {key: value for key, value in parameters(item).items() if key != SIZE_FIXTURE}
    return text_of(
        "python/emitted_test.py.jinja",
        name=name,
        source=source,
        world=world,
        uses_dist_run=bool(attempt.call),
        marks=[_mark_code(mark, source) for mark in reversed(carried)],
        parameters=pinned,
        indirect=[key for key in pinned if compat.is_indirect(item, key)],
        example=example,
    )


def _failing_call(name: str, call: tuple[Any, Any], spec: WorldSpec, source: SourceWriter) -> str:
    """Return the source of a test that makes only this call of `dist_run`."""
    function, args = call
    arguments = [source.value(each) for each in (function, *args)]
    arguments += source.keywords(files.pinned_world(spec))
    return f"def {name}(dist_run): dist_run({', '.join(arguments)})"


def _mark_code(mark: pytest.Mark, source: SourceWriter) -> str:
    written = partial(source.named_value, f"the mark {mark.name!r}")
    arguments = [written(value) for value in mark.args]
    for key, value in mark.kwargs.items():
        arguments.append(f"{python_name(key)}={written(value)}")
    maker = python_name(mark.name)
    if any(map(callable, mark.args)):  # Or the mark would decorate its argument.
        maker += ".with_args"
    if not arguments:
        return maker
    return f"{maker}({', '.join(arguments)})"


def _drawn(item: pytest.Function, error: BaseException) -> Mapping[str, Any]:
    """Return Hypothesis's example, from the frame in which the test's body failed."""
    if not is_given(item):
        return {}
    code = inspect.unwrap(item.obj.hypothesis.inner_test).__code__
    for frame, _ in traceback.walk_tb(error.__traceback__):
        with suppress(KeyError):
            if frame.f_code is code:
                return {name: frame.f_locals[name] for name in compat.drawn_names(item.obj)}
    raise UnwritableError("the example that Hypothesis drew is no longer to be had")
