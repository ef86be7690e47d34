"""Stands in for a `dist` item in the controller, where neither fixtures nor body may run."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import pytest

from ..._launch.outcome import Outcome
from ..._rank.bodies import pickled
from ..marker import marker_arguments, parameters, plain_errors, sizes_of, world_spec
from ..parameters import fingerprints
from ..worker.jobs import ItemBody
from . import given, xfails
from .subtests import report_subtests
from .worlds import Attempt, Worlds


class Proxy:
    """Replaces a `dist` item's setup, call and teardown with a run of its worlds."""

    def __init__(self, item: pytest.Function, worlds: Worlds) -> None:
        self._item, self._worlds = item, worlds
        self._seen: set[object] = set()

    def shadow(self) -> None:
        """Put our methods in front of the item's own.

        pytest's protocol stays in charge, so every plugin that wraps it still works.
        """
        vars(self._item).update(setup=self._setup, runtest=self._runtest, teardown=lambda: None)

    def _setup(self) -> None:
        given.allow_for_worlds(self._item)

    def _runtest(self) -> None:
        __tracebackhide__ = True
        with plain_errors():
            arguments = marker_arguments(self._item)
            sizes = sizes_of(self._item, arguments)
        for size in sizes:
            run = partial(self._run, arguments, size)
            if given.is_given(self._item):
                given.search(self._item, run, lambda: self._worlds.timed_out)
            else:
                run(None)

    def _run(self, arguments: dict[str, Any], size: Any, example: Mapping[str, Any] | None) -> None:
        """Run the item on one world. `example` is what Hypothesis has drawn, if anything."""
        __tracebackhide__ = True
        item, worlds = self._item, self._worlds
        with plain_errors():
            values = {**parameters(item), **(example or {})}
            spec = world_spec(arguments, size, values, worlds.settings)
            drawn = None if example is None else pickled(dict(example), "the drawn example")
            outcome = worlds.run(spec, ItemBody(item.path, item.nodeid, fingerprints(item), drawn))
        given.pass_on(outcome)
        self._adopt(outcome, with_logs=example is None)
        worlds.conclude(Attempt(outcome, example or {}))
        if example is None:
            _warn_of_idle_faults(outcome)

    def _adopt(self, outcome: Outcome, *, with_logs: bool) -> None:
        """Give the item the warnings, properties, marks, logs and subtests from its ranks."""
        item = self._item
        for when, warning in self._fresh(outcome, "warning"):
            message, category, file, line = warning
            recorded = warnings.WarningMessage(message, _loaded(category, Warning), file, line)
            record_warning(item, recorded, when)
        for pair in self._fresh(outcome, "property"):
            item.user_properties.append(_loaded(pair, ("unreadable", "")))
        for mark in self._fresh(outcome, "xfail mark"):
            if (loaded := _loaded(mark, None)) and xfails.added_marks_apply(outcome):
                item.add_marker(pytest.mark.xfail(*loaded.args, **loaded.kwargs))
        if with_logs:
            lines = []
            for rank, text in outcome.noted("log"):
                lines += [f"[rank {rank}] {line}" for line in text.splitlines()]
            item.add_report_section("call", "log", "\n".join(lines))
        report_subtests(item, outcome)

    def _fresh(self, outcome: Outcome, topic: str) -> list[Any]:
        """Return the distinct notes on a topic that no earlier world of this item has sent."""
        contents = dict.fromkeys(content for _, content in outcome.noted(topic))
        fresh = [content for content in contents if content not in self._seen]
        self._seen.update(fresh)
        return fresh


def record_warning(item: pytest.Item, warning: warnings.WarningMessage, when: str) -> None:
    """Put a warning in pytest's summary, whatever the filters say."""
    arguments = {"warning_message": warning, "when": when, "nodeid": item.nodeid, "location": None}
    item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments)


def _loaded(data: bytes, default: Any) -> Any:
    with suppress(Exception):
        return pickle.loads(data)
    return default


def _warn_of_idle_faults(outcome: Outcome) -> None:
    """Warn of each injected fault that never struck, since the test has then shown nothing."""
    struck: set[str] = set()
    for log in outcome.run.ranks:
        struck.update(log.injected)
    for fault in outcome.spec.faults:
        if repr(fault) not in struck and not fault.when_env:
            warnings.warn(pytest.PytestWarning(f"{fault!r} matched no collective"), stacklevel=1)
