"""Tells whether a session needs ranks, so that one that does not pays nothing for the plugin."""

from __future__ import annotations

import ast

import pytest

from ..marker import is_marked

# With any of these options, a test that a file defines may never run.
_NARROWING_OPTIONS = (
    "collectonly",
    "deselect",
    "keyword",
    "lf",
    "markexpr",
    "setuponly",
    "setupplan",
    "show_fixtures_per_test",
    "showfixtures",
    "stepwise",
)


def needs_world(item: pytest.Item) -> bool:
    return is_marked(item) or "dist_run" in getattr(item, "fixturenames", ())


def will_need_world(collector: pytest.Collector) -> bool:
    """Return whether a module that is not yet imported plainly holds a `dist` test that will run.

    A yes lets the templates import torch while pytest imports the module, which saves seconds.
    Any doubt gives a no, and the templates then start with the first world.
    """
    if type(collector) is not pytest.Module or not _runs_every_test(collector.config):
        return False
    try:
        source = collector.path.read_bytes()
        if b"pytest.mark.dist" not in source:
            return False
        module = ast.parse(source)
    except (OSError, SyntaxError, ValueError):
        return False  # pytest is about to report it.
    for statement in module.body:
        if isinstance(statement, ast.FunctionDef) and collector.funcnamefilter(statement.name):
            marks = set(map(_decorator_name, statement.decorator_list))
            may_be_skipped = marks & {"pytest.mark.skip", "pytest.mark.skipif"}
            if "pytest.mark.dist" in marks and not may_be_skipped:
                return True
    return False


def _runs_every_test(config: pytest.Config) -> bool:
    if hasattr(config, "workerinput"):  # An xdist worker may never be given a `dist` test.
        return False
    if any("::" in argument for argument in config.args):
        return False
    return not any(config.getoption(name, None) for name in _NARROWING_OPTIONS)


def _decorator_name(decorator: ast.expr) -> str:
    if isinstance(decorator, ast.Call):
        decorator = decorator.func
    return ast.unparse(decorator)
